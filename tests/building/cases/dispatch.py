"""AT_DISPATCH over float, double and half, with the kernel's type both named and deduced."""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA = r"""
#include <torch/extension.h>

template <typename scalar_t>
__global__ void add(scalar_t* y, const scalar_t* bias, int64_t n, int columns) {
    const int64_t i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = y[i] + bias[i % columns];
}

template <typename scalar_t>
__global__ void clamp(const scalar_t* y, scalar_t* out, int64_t n) {
    const int64_t i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = y[i] > scalar_t(0) ? y[i] : scalar_t(0);
}

torch::Tensor bias_relu(torch::Tensor y, torch::Tensor bias) {
    auto out = torch::empty_like(y);
    const int blocks = (y.numel() + 127) / 128;
    AT_DISPATCH_FLOATING_TYPES_AND_HALF(y.scalar_type(), "bias_relu", ([&] {
        add<scalar_t><<<blocks, 128>>>(y.data_ptr<scalar_t>(), bias.data_ptr<scalar_t>(), y.numel(), y.size(1));
        clamp<<<blocks, 128>>>(y.data_ptr<scalar_t>(), out.data_ptr<scalar_t>(), y.numel());
    }));
    return out;
}
"""
DECLARATION = "torch::Tensor bias_relu(torch::Tensor y, torch::Tensor bias);"
extension = load_inline("dispatch", DECLARATION, CUDA, functions=["bias_relu"])


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear = nn.Linear(features, features)

    def forward(self, x):
        return extension.bias_relu(x @ self.linear.weight.t(), self.linear.bias)
