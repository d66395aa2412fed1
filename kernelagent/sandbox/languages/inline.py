"""CUDA and C++, in the strings of a call to `load_inline`."""

from kernelagent.sandbox.build.builder import Builder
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


def _inline(kind: str, source: str, arguments: str) -> Language:
    return Language(
        kind=kind,
        kernel_pattern=r"\bload_inline[ \t]*+\(",
        known_good=_CANDIDATE.format(source=source, arguments=arguments),
        builder=Builder,
        probe="kernelagent.sandbox.worker.build_probe:serve",
        watcher="kernelagent.sandbox.worker.extensions:Extensions",
    )


# The flags are those of the prompt's examples, so the precompiled headers are those that candidates will need.
CPP = _inline("cpu", _CPP, 'source, extra_cflags=["-O3", "-fopenmp"]')
CUDA = _inline("cuda", _CUDA, '"torch::Tensor twice(torch::Tensor x);", source, extra_cuda_cflags=["-O3"]')
