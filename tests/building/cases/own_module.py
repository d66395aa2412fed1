"""Its own PYBIND11_MODULE, which exports a function under another name."""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA = r"""
__global__ void kernel(float* y, const float* bias, int n, int columns) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = fmaxf(y[i] + bias[i % columns], 0.f);
}

torch::Tensor bias_relu(torch::Tensor y, torch::Tensor bias) {
    kernel<<<(y.numel() + 255) / 256, 256>>>(y.data_ptr<float>(), bias.data_ptr<float>(), y.numel(), y.size(1));
    return y;
}
"""
CPP = """
torch::Tensor bias_relu(torch::Tensor y, torch::Tensor bias);

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
    m.def("forward", &bias_relu, "Adds the bias and clamps");
}
"""
extension = load_inline("own_module", CPP, CUDA)


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear = nn.Linear(features, features)

    def forward(self, x):
        return extension.forward(x @ self.linear.weight.t(), self.linear.bias)
