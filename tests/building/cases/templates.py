"""Template kernels, static and in namespaces, with a functor, a struct argument and large shared memory."""

from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA = r"""
#include <c10/cuda/CUDAStream.h>

enum class Step { Add, Clamp };

template <typename T>
struct Matrix {
    T* data;
    int rows, columns;
    __device__ T& at(int row, int column) const { return data[row * columns + column]; }
};

struct Relu {
    float floor;
    __device__ __forceinline__ float operator()(float x) const { return x > floor ? x : floor; }
};

namespace {
template <int BLOCK, Step STEP, typename Function>
__global__ void __launch_bounds__(BLOCK) apply(
    const __grid_constant__ Matrix<float> y, const float* __restrict__ bias, Function function) {
    extern __shared__ float row[];
    for (int c = threadIdx.x; c < y.columns; c += BLOCK) {
        row[c] = y.at(blockIdx.x, c);
        y.at(blockIdx.x, c) = STEP == Step::Add ? row[c] + bias[c] : function(row[c]);
    }
}
}  // namespace

namespace passes {
template <typename T, bool NEGATE>
static __global__ void flip(T* y, unsigned n) {
    const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n && NEGATE) y[i] = -y[i];
}
}  // namespace passes

template <Step STEP>
void launch(Matrix<float> y, const float* bias, cudaStream_t stream) {
    constexpr int bytes = 60 * 1024;
    auto kernel = apply<32, STEP, Relu>;
    TORCH_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes) == cudaSuccess);
    kernel<<<y.rows, 32, bytes, stream>>>(y, bias, Relu{0.f});
}

torch::Tensor bias_relu(torch::Tensor y, torch::Tensor bias) {
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    const Matrix<float> matrix{y.data_ptr<float>(), int(y.size(0)), int(y.size(1))};
    launch<Step::Add>(matrix, bias.data_ptr<float>(), stream);
    for (int twice = 0; twice < 2; ++twice)
        passes::flip<float, (1 > 0)><<<(y.numel() + 255) / 256, 256, 0, stream>>>(matrix.data, y.numel());
    launch<Step::Clamp>(matrix, bias.data_ptr<float>(), stream);
    TORCH_CHECK(cudaGetLastError() == cudaSuccess);
    return y;
}
"""
DECLARATION = "torch::Tensor bias_relu(torch::Tensor y, torch::Tensor bias);"
extension = load_inline("templates", DECLARATION, CUDA, functions=["bias_relu"])


class ModelNew(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear = nn.Linear(features, features)

    def forward(self, x):
        return extension.bias_relu(x @ self.linear.weight.t(), self.linear.bias)
