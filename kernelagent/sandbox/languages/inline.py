"""CUDA and C++, in the strings of a call to `load_inline`."""

from dataclasses import replace

from kernelagent.sandbox.languages.language import Language

_CANDIDATE = """\
import torch
from torch.utils.cpp_extension import load_inline

source = r'''// {{mark}}{source}'''
extension = load_inline("known_good", {arguments}, functions=["twice"])


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.twice(x.contiguous())
"""
_CPP = """
torch::Tensor twice(torch::Tensor x) {
    auto y = torch::empty_like(x);
    const float* from = x.data_ptr<float>();
    float* to = y.data_ptr<float>();
    const int64_t count = x.numel();
#pragma omp parallel for
    for (int64_t i = 0; i < count; ++i) to[i] = from[i] + from[i];
    return y;
}
"""
_CUDA = """
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

__global__ void twice_kernel(const float* from, float* to, int64_t count) {
    const int64_t i = blockIdx.x * (int64_t)blockDim.x + threadIdx.x;
    if (i < count) to[i] = from[i] + from[i];
}

torch::Tensor twice(torch::Tensor x) {
    auto y = torch::empty_like(x);
    twice_kernel<<<(x.numel() + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return y;
}
"""

# The flags of the known-good kernels are those of the examples, so they precompile the headers that candidates need.
CPP = Language(
    name="cpp",
    kind="cpu",
    title="C++ for CPUs",
    how_to_build="builds its C++ code with `torch.utils.cpp_extension.load_inline`",
    what_may_run="`forward` must call your extension. PyTorch operators may do the rest. Use no other library.",
    conventions="List your functions in `functions=[...]`, and write no `PYBIND11_MODULE`. "
    "`torch/extension.h` is included for you.",
    pitfalls=(),
    notes={},
    compilers="ninja and a C++ compiler",
    kernel_pattern=r"\bload_inline[ \t]*+\(",
    known_good=_CANDIDATE.format(source=_CPP, arguments='source, extra_cflags=["-O3", "-fopenmp"]'),
)
CUDA = replace(
    CPP,
    name="cuda",
    kind="cuda",
    title="CUDA",
    how_to_build="builds its CUDA kernels with `torch.utils.cpp_extension.load_inline`",
    what_may_run="`forward` must call your extension. PyTorch operators, cuBLAS, cuBLASLt and cuDNN may do the rest. "
    "Use no Triton, CUTLASS or `torch.compile`.",
    conventions=f"{CPP.conventions} Launch on the current stream. Give no `-std` flag.",
    pitfalls=(
        "The build targets the device, so name an architecture only where an instruction needs its `a` variant: "
        "`wgmma` needs `-gencode=arch=compute_90a,code=sm_90a` in `extra_cuda_cflags`.",
        "Declare each exported function in `cpp_sources`. Give kernels raw pointers: Thrust, `torch::nn` and "
        "`PackedTensorAccessor` make the build many times slower.",
        "Include `<cuda_fp16.h>` or `<cuda_bf16.h>` for half types. Their implicit conversions and float16's "
        "operators are turned off, so use intrinsics such as `__half2float` and `__floats2half2_rn`, and get pointers"
        " as `(__half*)tensor.data_ptr()`.",
        "Give global names and macros distinctive spellings. The headers have taken `gamma`, `y1`, `index` and "
        "`half`, and a macro `N` or `T` breaks those that follow it.",
    ),
    compilers="ninja and nvcc",
    known_good=_CANDIDATE.format(
        source=_CUDA, arguments='"torch::Tensor twice(torch::Tensor x);", source, extra_cuda_cflags=["-O3"]'
    ),
)
