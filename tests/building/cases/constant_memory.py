"""An array, a struct and a pointer on the device, each written by the host through its symbol."""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA = r"""
struct Shape {
    int count, columns;
};

__constant__ float c_bias[64];
static __constant__ Shape c_shape;
__device__ float* d_target;
__constant__ float c_floor = 0.f, c_unused = 1.f;

__global__ void bias_relu_kernel() {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < c_shape.count) d_target[i] = fmaxf(d_target[i] + c_bias[i % c_shape.columns], c_floor);
}

torch::Tensor bias_relu(torch::Tensor y, torch::Tensor bias) {
    const Shape shape{int(y.numel()), int(y.size(1))};
    float* target = y.data_ptr<float>();
    cudaMemcpyToSymbolAsync(c_bias, bias.data_ptr<float>(), sizeof(c_bias), 0, cudaMemcpyDeviceToDevice);
    cudaMemcpyToSymbol(c_shape, &shape, sizeof(shape));
    cudaMemcpyToSymbol(d_target, &target, sizeof(target));
    bias_relu_kernel<<<(shape.count + 255) / 256, 256>>>();
    TORCH_CHECK(cudaGetLastError() == cudaSuccess);
    return y;
}
"""
DECLARATION = "torch::Tensor bias_relu(torch::Tensor y, torch::Tensor bias);"
extension = load_inline("constant_memory", DECLARATION, CUDA, functions=["bias_relu"])


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear = nn.Linear(features, features)

    def forward(self, x):
        return extension.bias_relu(x @ self.linear.weight.t(), self.linear.bias)
