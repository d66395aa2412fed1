"""Two extensions that share their name, their function's and their kernel's."""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA = r"""
__global__ void kernel(float* y, const float* bias, int n, int columns) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = RESULT;
}

torch::Tensor bias_relu(torch::Tensor y, torch::Tensor bias) {
    kernel<<<(y.numel() + 255) / 256, 256>>>(y.data_ptr<float>(), bias.data_ptr<float>(), y.numel(), y.size(1));
    return y;
}
"""
DECLARATION = "torch::Tensor bias_relu(torch::Tensor y, torch::Tensor bias);"
adding = load_inline("twin", DECLARATION, CUDA.replace("RESULT", "y[i] + bias[i % columns]"), functions="bias_relu")
clamping = load_inline("twin", DECLARATION, CUDA.replace("RESULT", "fmaxf(y[i], 0.f)"), functions="bias_relu")


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear = nn.Linear(features, features)

    def forward(self, x):
        return clamping.bias_relu(adding.bias_relu(x @ self.linear.weight.t(), self.linear.bias), self.linear.bias)
