"""Built inside __init__, from a source that depends on its arguments."""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA = r"""
__global__ void kernel(float* y, const float* bias, int n, int columns) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = fmaxf(y[i] + bias[i % FEATURES], 0.f);
}

torch::Tensor bias_relu(torch::Tensor y, torch::Tensor bias) {
    kernel<<<(y.numel() + 255) / 256, 256>>>(y.data_ptr<float>(), bias.data_ptr<float>(), y.numel(), y.size(1));
    return y;
}
"""
DECLARATION = "torch::Tensor bias_relu(torch::Tensor y, torch::Tensor bias);"


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear = nn.Linear(features, features)
        sources = [f"constexpr int FEATURES = {features};", CUDA]
        self.extension = load_inline("built_in_init", [DECLARATION], sources, functions=["bias_relu"])

    def forward(self, x):
        return self.extension.bias_relu(x @ self.linear.weight.t(), self.linear.bias)
