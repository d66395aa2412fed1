"""Helpers for both sides, nvcc's own min and max on the host, and headers that only nvcc can read."""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA = r"""
#include <cooperative_groups.h>
#include <mma.h>

namespace cg = cooperative_groups;
using namespace nvcuda;

constexpr int kThreads = 64;
static int calls = 0;

__host__ __device__ int divide_up(int a, int b) { return (a + b - 1) / b; }
__host__ __device__ inline float relu(float x) { return x > 0.f ? x : 0.f; }
constexpr int twice(int x) { return 2 * x; }

static __global__ void bias_relu_kernel(float* y, const float* bias, int n, int columns, float zero) {
    const int first = blockIdx.x * kThreads + cg::this_thread_block().thread_rank();
    for (int step = 0; step < divide_up(n, gridDim.x * kThreads); ++step) {
        const int i = first + step * gridDim.x * kThreads;
        if (i < n) y[i] = relu(y[i] + bias[i % columns]) + zero + __half2float(__float2half(twice(0)));
    }
}

torch::Tensor bias_relu(torch::Tensor y, torch::Tensor bias) {
    ++calls;
    const dim3 grid(min(divide_up(y.numel(), kThreads), max(twice(4), 1)));
    bias_relu_kernel<<<grid,
                       kThreads>>>(y.data_ptr<float>(), bias.data_ptr<float>(), y.numel(), y.size(1), relu(-calls));
    return y;
}
"""
DECLARATION = "torch::Tensor bias_relu(torch::Tensor y, torch::Tensor bias);"
extension = load_inline("host_device", DECLARATION, CUDA, functions=["bias_relu"])


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear = nn.Linear(features, features)

    def forward(self, x):
        return extension.bias_relu(x @ self.linear.weight.t(), self.linear.bias)
