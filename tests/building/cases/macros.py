"""Qualifiers and launches in macros, a definition from the flags, and brackets in comments and strings."""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA = r"""
#define DEVICE __device__ __forceinline__
#define KERNEL __global__ __launch_bounds__(THREADS)
#define REQUIRE(x) TORCH_CHECK(x.is_contiguous(), #x " must be contiguous }<<<")
#define LAUNCH(name, n, ...)                                              \
    do {                                                                  \
        name##_kernel<<<((n) + THREADS - 1) / THREADS, THREADS>>>(__VA_ARGS__); \
    } while (0)

DEVICE float relu(float x) {  // not a launch: k<<<1, 1>>>( {
#if __CUDA_ARCH__ >= 800
    return fmaxf(x, 0.f);
#else
    return x > 0.f ? x : 0.f;
#endif
}

KERNEL void bias_relu_kernel(float* y, const float* bias, int n, int columns) {
    const int i = blockIdx.x * THREADS + threadIdx.x;
    if (i < n) y[i] = relu(y[i] + bias[i % columns]);
}

torch::Tensor bias_relu(torch::Tensor y, torch::Tensor bias) {
    REQUIRE(y);
    LAUNCH(bias_relu, y.numel(), y.data_ptr<float>(), bias.data_ptr<float>(), y.numel(), y.size(1));
    return y;
}
"""
DECLARATION = "torch::Tensor bias_relu(torch::Tensor y, torch::Tensor bias);"
FLAGS = ["-DTHREADS=128", "--use_fast_math", "-Xptxas", "-O3"]
extension = load_inline("macros", DECLARATION, CUDA, functions=["bias_relu"], extra_cuda_cflags=FLAGS)


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear = nn.Linear(features, features)

    def forward(self, x):
        return extension.bias_relu(x @ self.linear.weight.t(), self.linear.bias)
