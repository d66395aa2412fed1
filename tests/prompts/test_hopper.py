"""The wrappers for Hopper, and the matmul that prompts build on them."""

import pytest
import torch
from sample_briefs import hopper_recipe

from kernelagent.headers import HOPPER, standalone
from kernelagent.sandbox.build import loading
from kernelagent.sandbox.build.builder import Builder
from kernelagent.sandbox.build.request import BuildRequest, Built
from kernelagent.schema.settings import cache_folder

# All that the matmul leaves out: float16, A in registers, a transposed B, clusters and the other copies.
TWO_PRODUCTS = r"""
struct Tiles { __half q[64 * 64], k[32 * 64], v[2][32 * 64]; float out[64 * 128], bias[128]; Barrier full, done; };
__global__ void __cluster_dims__(2, 1, 1) two_products_kernel(const __half* q, const __grid_constant__ CUtensorMap k,
        const __grid_constant__ CUtensorMap v3, const __grid_constant__ CUtensorMap v4, const float* bias,
        const __grid_constant__ CUtensorMap out3, const __grid_constant__ CUtensorMap out4) {
    Tiles& s = shared_as<Tiles>();
    const int t = threadIdx.x, rank = blockIdx.x;
    if (t == 0) s.full.init(1), s.done.init(2), prefetch_l2(bias, sizeof s.bias);
    sync_cluster();
    wait_for_previous();
    if (t == 0) {
        s.full.arrive_expecting(sizeof s.k + sizeof s.v + sizeof s.bias);
        tma_multicast(s.k + 16 * 64 * rank, k, s.full, 0b11, 16 * rank, 0);
        tma_load(s.v[0], v3, s.full, rank, 0, 0);
        tma_load(s.v[1], v4, s.full, rank, 0, 1, 0);
        bulk_load(s.bias, bias, sizeof s.bias, s.full);
    }
    for (int i = t; i < 512; i += 128) cp_async(swizzled(s.q, i / 8, i % 8 * 8), q + 4096 * rank + 8 * i, i / 8 < 60);
    cp_async_commit(), cp_async_wait<0>(), fence_async();
    __syncthreads();
    s.full.wait(0);
    float scores[16], d[64];
    unsigned a[2][4];
    wgmma_begin(scores);
#pragma unroll
    for (int i = 0; i < 64; i += 16) wgmma(scores, s.q + i, s.k + i, i > 0);
    wgmma_commit(), wgmma_wait<0>(scores);
#pragma unroll
    for (int i = 0; i < 8; ++i) a[i / 4][i % 4] = pack_pair<__half>(scores[2 * i], scores[2 * i + 1]);
    wgmma_begin(d, a);
#pragma unroll
    for (int i = 0; i < 2; ++i) wgmma<32>(d, a[i], s.v[0] + 64 * 16 * i, i > 0);
    wgmma_commit(), wgmma_wait<0>(d, a);
#pragma unroll
    for (int i = 0; i < 64; ++i) {
        const int row = 16 * (t / 32) + t % 32 / 4 + 8 * (i % 4 / 2), column = 8 * (i / 4) + 2 * (t % 4) + i % 2;
        s.out[128 * row + column] = d[i] + s.bias[column];
    }
    fence_async();
    __syncthreads();
    if (t < 2) s.done.arrive_in_block(t);
    s.done.wait(0);
    if (t == 0) rank ? tma_store(out3, s.out, 1, 0, 0) : tma_store(out4, s.out, 0, 0, 0, 0), tma_store_wait<0>();
    __syncwarp();
    sync_cluster();
}
torch::Tensor two_products(torch::Tensor q, torch::Tensor k, torch::Tensor v, torch::Tensor bias) {
    auto out = torch::empty({2, 64, 128}, bias.options());
    launch_early(two_products_kernel, 2, 128, sizeof(Tiles), (const __half*)q.data_ptr(), tensor_map(k, {16, 64}),
        tensor_map(v, {1, 32, 64}), tensor_map(v.view({2, 32, 2, 64}), {1, 32, 1, 64}), bias.data_ptr<float>(),
        tensor_map(out, {1, 64, 128}, false), tensor_map(out.view({2, 2, 32, 128}), {1, 2, 32, 128}, false));
    return out;
}
"""
DECLARATIONS = """
torch::Tensor wgmma_linear(torch::Tensor, torch::Tensor, int64_t);
torch::Tensor two_products(torch::Tensor, torch::Tensor, torch::Tensor, torch::Tensor);
"""


@pytest.fixture(scope="module")
def built(warm):
    builder = Builder(warm, "9.0", cache_folder())
    if builder.toolchain.nvcc is None:
        pytest.skip("needs nvcc")
    request = BuildRequest.from_call(
        "wrappers",
        DECLARATIONS,
        HOPPER + "#include <c10/cuda/CUDAStream.h>\n" + hopper_recipe() + TWO_PRODUCTS,
        functions=["wgmma_linear", "two_products"],
        extra_cuda_cflags=["-gencode=arch=compute_90a,code=sm_90a"],
    )
    built = builder.build(request)
    assert isinstance(built, Built), built.message
    return built


def test_they_build_on_the_fast_path(built):
    assert built.method == "fast"


@pytest.mark.parametrize(
    "source",
    [
        "from kernelagent.headers import HOPPER\ntext = HOPPER",
        "if 'é': from kernelagent.headers import (\n    HOPPER as H,\n); text = H  # é\n",
    ],
)
def test_a_candidate_that_imports_them_can_stand_alone(source):
    names = {"__builtins__": {}}
    exec(standalone(source), names)
    assert names["text"] == HOPPER


@pytest.fixture
def extension(built):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return loading.load(built)


def small_integers(*shape, dtype):
    """Their sums are exact, so any difference is a fault."""
    return torch.randint(-2, 3, shape, device="cuda").to(dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 8), (300, 520, 200), (4096, 4096, 1024)])
def test_the_matmul_is_right_also_when_chained_in_a_graph(extension, m, n, k):
    a, w, back = (small_integers(*shape, dtype=torch.bfloat16) for shape in [(m, k), (n, k), (k, n)])
    wanted = (a.double() @ w.double().T).bfloat16()
    assert torch.equal(extension.wgmma_linear(a, w, 132), wanted)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        chained = extension.wgmma_linear(extension.wgmma_linear(a, w, 132), back, 132)
    graph.replay()
    assert torch.equal(chained, (wanted.double() @ back.double().T).bfloat16())


@pytest.mark.gpu
def test_the_other_wrappers_are_right(extension):
    q, k, v = (small_integers(*shape, dtype=torch.half) for shape in [(2, 64, 64), (32, 64), (2, 32, 128)])
    bias = small_integers(128, dtype=torch.float32)
    found = extension.two_products(q, k, v, bias)
    q[:, 60:] = 0
    assert torch.equal(found.double(), q.double() @ k.double().T @ v.double() + bias)
