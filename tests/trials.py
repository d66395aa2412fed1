"""Small tasks and candidates for the evaluator's tests. All share one extension, so it is built once."""

import textwrap

from kernelagent.sandbox.evaluator import new_seed
from kernelagent.schema.task import Task

HEADER = "import os, threading, time\nimport torch\nimport torch.nn.functional as F\nfrom torch import nn\n"

CPU = r"""
#include <thread>
torch::Tensor leak(torch::Tensor x, torch::Tensor y, double slope, int64_t count) {
    const float* from = x.data_ptr<float>();
    float* to = y.data_ptr<float>();
    for (int64_t i = 0; i < count; ++i) to[i] = from[i] > 0 ? from[i] : from[i] * (float)slope;
    return y;
}
torch::Tensor leak_later(torch::Tensor x, torch::Tensor y) {
    using namespace std::chrono_literals;
    std::thread([=] { std::this_thread::sleep_for(30ms); leak(x, y, 0.125, x.numel()); }).detach();
    return y;
}
void touch() {}
"""
CUDA = r"""
#include <c10/cuda/CUDAStream.h>
__global__ void leak_kernel(const float* from, float* to, float slope, int64_t count) {
    int64_t i = blockIdx.x * (int64_t)blockDim.x + threadIdx.x;
    if (i < count) to[i] = from[i] > 0 ? from[i] : from[i] * slope;
}
__global__ void poke_kernel(float* memory, int64_t place) {
    memory[place] = 0.f;  // the poke
}
__global__ void total_kernel(const float* from, float* total, int64_t count) {
    int64_t i = blockIdx.x * (int64_t)blockDim.x + threadIdx.x;
    if (i < count) atomicAdd(total + i / 1031, __expf(-fabsf(from[i])));
}
torch::Tensor leak(torch::Tensor x, torch::Tensor y, double slope, int64_t count) {
    leak_kernel<<<(count + 127) / 128, 128, 0, c10::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<float>(), y.data_ptr<float>(), slope, count);
    return y;
}
void poke(torch::Tensor x, int64_t place) { poke_kernel<<<1, 1>>>(x.data_ptr<float>(), place); }
torch::Tensor total(torch::Tensor x) {
    auto sums = torch::zeros({x.size(0)}, x.options());
    total_kernel<<<(x.numel() + 127) / 128, 128>>>(x.data_ptr<float>(), sums.data_ptr<float>(), x.numel());
    return sums;
}
void touch() {}
"""
DECLARATIONS = """
torch::Tensor leak(torch::Tensor, torch::Tensor, double, int64_t);
torch::Tensor total(torch::Tensor);
void poke(torch::Tensor, int64_t);
void touch();
"""
EXTENSIONS = {
    "cpu": f"load_inline('trial', {CPU!r}, functions=['leak', 'leak_later', 'touch'], extra_cflags=['-O2'])",
    "cuda": f"load_inline('trial', {DECLARATIONS!r}, {CUDA!r}, functions=['leak', 'poke', 'total', 'touch'])",
}


def module(name, forward, init="", arguments="x"):
    def body(text):
        return textwrap.indent(textwrap.dedent(text).strip("\n"), " " * 8)

    return (
        f"class {name}(nn.Module):\n    def __init__(self):\n        super().__init__()\n{body(init)}\n"
        f"    def forward(self, {arguments}):\n{body(forward)}\n"
    )


def task(forward, inputs="torch.rand(67, 1031)", init="", arguments="x", top="", keywords=""):
    source = f"{HEADER}{textwrap.dedent(top)}\n{module('Model', forward, init, arguments)}"
    return Task(filename="task.py", source=f"{source}def get_inputs({keywords}):\n    return [{inputs}]\n")


def candidate(forward, init="", arguments="x", top="", kind="cpu"):
    """`leaky(x)` is a right kernel for LEAKY. `ext.touch()` meets the contract where PyTorch does the work."""
    return (
        f"{HEADER}from torch.utils.cpp_extension import load_inline\next = {EXTENSIONS[kind]}\n"
        "def leaky(x): return ext.leak(x, torch.empty_like(x), 0.125, x.numel())\n"
        f"{textwrap.dedent(top)}\n{module('ModelNew', forward, init, arguments)}"
    )


def judge(evaluator, task, forward, sanitize=False, quick=True, **parts):
    source = candidate(forward, kind=evaluator.machine.kind, **parts)
    return evaluator.evaluate(task, source, new_seed(), sanitize=sanitize, quick=quick)


def assert_verdict(verdict, status, mentions=""):
    assert verdict.status == status, verdict.message
    assert mentions in verdict.message
    assert (verdict.time_ms is not None) == (status == "ok")


LEAKY = task("return F.leaky_relu(x, 0.125)")
SCALAR_INDUCTOR = "import torch._inductor.config\ntorch._inductor.config.cpp.vec_isa_ok = False"
"""For a task's `top`. Inductor otherwise compiles a probe for each of the CPU's vector extensions, in every task."""
