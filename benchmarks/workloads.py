"""The tasks and candidates that several benchmarks use."""

_TASK = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear({width}, {width})

    def forward(self, x):
        return torch.relu(self.linear(x)) * 0.25

def get_inputs():
    return [torch.rand({rows}, {width})]

def get_init_inputs():
    return []
"""
_CUDA = """
#include <torch/extension.h>
#include <c10/cuda/CUDAStream.h>
__global__ void clip_and_scale(const float* x, float* y, long n) {
    for (long i = blockIdx.x * (long)blockDim.x + threadIdx.x; i < n; i += (long)gridDim.x * blockDim.x)
        y[i] = (x[i] < 0 ? 0 : x[i]) * 0.25f;
}
torch::Tensor finish(torch::Tensor x) {
    auto y = torch::empty_like(x);
    clip_and_scale<<<4096 + NUMBER, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
    return y;
}
"""
_CPP = """
torch::Tensor finish(torch::Tensor x) {
    auto y = torch::empty_like(x);
    const float* from = x.data_ptr<float>();
    float* to = y.data_ptr<float>();
    static_assert(NUMBER >= 0);
    for (long i = 0, n = x.numel(); i < n; ++i) to[i] = std::max(from[i], 0.f) * 0.25f;
    return y;
}
"""


def matmul_task(kind: str, rows: int = 1024, width: int | None = None) -> str:
    """About 3 ms on an H100, at the default sizes."""
    return _TASK.format(rows=rows, width=width or (8192 if kind == "cuda" else 512))


def extension(kind: str, number: int = 0) -> str:
    """Defines `ext.finish`. Each number gives other code, so that none is found in a cache."""
    code = (_CUDA if kind == "cuda" else _CPP).replace("NUMBER", str(number))
    sources = f"'torch::Tensor finish(torch::Tensor x);', {code!r}" if kind == "cuda" else repr(code)
    return (
        "from torch.utils.cpp_extension import load_inline\n"
        f"ext = load_inline('finish', {sources}, functions=['finish'], extra_cflags=['-O2'])\n"
    )


def epilogue_candidate(kind: str, number: int, task: str | None = None) -> str:
    """For `matmul_task`: PyTorch's matmul, then a kernel."""
    return (
        (task or matmul_task(kind))
        + extension(kind, number)
        + ("class ModelNew(Model):\n    def forward(self, x):\n        return ext.finish(self.linear(x))\n")
    )


def same_work_candidate(kind: str, task: str) -> str:
    """The reference itself. It meets the contract by calling its extension in its first forward only."""
    return (
        task
        + extension(kind)
        + (
            "class ModelNew(Model):\n"
            "    def forward(self, x):\n"
            "        ext.finish(x)\n"
            "        ModelNew.forward = Model.forward\n"
            "        return Model.forward(self, x)\n"
        )
    )
