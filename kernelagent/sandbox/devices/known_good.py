"""A task, and a kernel that is right for it. Any verdict on that but `ok` is the machine's fault."""

import secrets

from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task

SETTINGS = JudgeSettings(baseline="eager")
"""The user's type, time limit and baselines are for the user's own tasks."""
_TASK = """\
# kernelagent's check of the machine.
import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x + x


def get_inputs():
    return [torch.randn(64, 64)]
"""
_CANDIDATE = """\
import torch
from torch.utils.cpp_extension import load_inline

source = r'''// {mark}{source}'''
extension = load_inline("known_good", {arguments}, functions=["twice"])


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.twice(x.contiguous())
"""
_CPU = """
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
# The flags are those of the prompt's examples, so the precompiled headers are those that candidates will need.
_KERNELS = {
    "cpu": (_CPU, 'source, extra_cflags=["-O3", "-fopenmp"]'),
    "cuda": (_CUDA, '"torch::Tensor twice(torch::Tensor x);", source, extra_cuda_cflags=["-O3"]'),
}
_MARK = secrets.token_hex(8)
"""Keeps an earlier command's build from standing in for a compiler that has broken since."""


def task(number: int) -> Task:
    return Task(filename=f"known_good_{number}.py", source=_TASK)


def candidate(kind: str) -> str:
    source, arguments = _KERNELS[kind]
    return _CANDIDATE.format(mark=_MARK, source=source, arguments=arguments)


def is_its_task(task: Task) -> bool:
    return task.source == _TASK
