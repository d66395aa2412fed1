"""cuBLAS through torch's handle, beside a kernel."""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA = r"""
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <cublasLt.h>
#include <cublas_v2.h>

__global__ void epilogue(float* y, const float* bias, int n, int columns) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = fmaxf(y[i] + bias[i % columns], 0.f);
}

torch::Tensor linear_relu(torch::Tensor x, torch::Tensor weight, torch::Tensor bias) {
    const c10::cuda::OptionalCUDAGuard guard(device_of(x));
    const int m = x.size(0), n = weight.size(0), k = x.size(1);
    auto y = torch::empty({m, n}, x.options());
    const float one = 1.f, zero = 0.f;
    TORCH_CHECK(cublasLtGetVersion() > 0);
    TORCH_CHECK(cublasSgemm(at::cuda::getCurrentCUDABlasHandle(), CUBLAS_OP_T, CUBLAS_OP_N, n, m, k, &one,
                            weight.data_ptr<float>(), k, x.data_ptr<float>(), k, &zero, y.data_ptr<float>(), n) == 0);
    epilogue<<<(m * n + 255) / 256, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
        y.data_ptr<float>(), bias.data_ptr<float>(), m * n, n);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
    return y;
}
"""
DECLARATION = "torch::Tensor linear_relu(torch::Tensor x, torch::Tensor weight, torch::Tensor bias);"
extension = load_inline("with_cublas", DECLARATION, CUDA, functions=["linear_relu"], extra_ldflags=["-lcublas"])


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear = nn.Linear(features, features)

    def forward(self, x):
        return extension.linear_relu(x, self.linear.weight, self.linear.bias)
