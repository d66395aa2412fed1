"""Streams, CUDA graphs and several GPUs. The candidate keeps a workspace, which it replaces when the size changes."""

import copy

import pytest
import torch
from exporting import CANDIDATE, CPU, SIZED, Stack, imported, kernel_calls, rendered

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error:ModelNew falls back"),
    pytest.mark.usefixtures("no_gradients"),
]

KERNEL = """
__global__ void clamp_kernel(float* y, long n, float scale) {
    if (threadIdx.x < n) y[threadIdx.x] = y[threadIdx.x] * scale < 0 ? 0 : y[threadIdx.x] * scale;
}
static long calls"""
ON_GPU = (
    CANDIDATE.replace("\nstatic long calls", KERNEL)
    .replace("long address, n;", "long address, n, stream;")
    .replace('"llf", &address, &n, &scale', '"llfl", &address, &n, &scale, &stream')
    .replace(
        "for (long i = 0; i < n; i++) y[i] = y[i] * scale < 0 ? 0 : y[i] * scale;",
        "clamp_kernel<<<1, 1024, 0, (cudaStream_t)stream>>>(y, n, scale);",
    )
    .replace('"finish", SOURCE', '"finish", "", SOURCE')
    .replace("y.numel(), scale)", "y.numel(), scale, torch.cuda.current_stream().cuda_stream)")
    .replace("if self.scratch is None:", "if self.scratch is None or self.scratch.shape[1] != len(x):")
    .replace("x.new_empty(16, 4)", "x.new_empty(16, len(x))\n            self.one = x.new_ones(len(x))")
    .replace("+ bias", "* self.one + bias")
)
DELAY_CYCLES = 100_000_000


def patched(device="cuda", lacks=(), capability=None, code=ON_GPU, **options):
    capability = capability or "{}.{}".format(*torch.cuda.get_device_capability(device))
    machine = CPU.model_copy(update={"kind": "cuda", "capability": capability})
    fast = imported(rendered(code, lacks=lacks, machine=machine, **SIZED))
    plain = Stack(fast.EXPORT.reference.task.Model(16) for _ in range(2)).to(device).eval()
    fast.patch(model := copy.deepcopy(plain), **options)
    return model, plain


def draw(rows=4):
    return torch.randn(rows, 16, device="cuda")


def captured(model, x):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = model(x)
    return lambda new: (x.copy_(new), graph.replay(), output.clone())[-1]


def spoil_free_memory():
    return [torch.full((n,), torch.nan, device="cuda") for n in (4, 64, 128, 640) * 200]


@pytest.mark.parametrize("busy", ["caller", "default"])
def test_on_a_side_stream(busy):
    (model, plain), side = patched(raise_on_fallback=True), torch.cuda.Stream()
    for _ in range(3):
        values = draw()
        torch.cuda.synchronize()
        with torch.cuda.stream(side if busy == "caller" else torch.cuda.default_stream()):
            torch.cuda._sleep(DELAY_CYCLES)
        with torch.cuda.stream(side):
            output = model(values.clone()).clone()
        torch.cuda.synchronize()
        torch.testing.assert_close(output, plain(values))


@pytest.mark.parametrize("frozen", [False, True])
def test_graphs_keep_their_workspaces_while_other_sizes_are_called(frozen):
    model, plain = patched(lacks=["weights"] * frozen, frozen=frozen, raise_on_fallback=True)
    replays = {}
    for rows in (4, 9):
        model(draw(rows))
        before = kernel_calls()
        replays[rows] = captured(model, draw(rows))
        assert kernel_calls() == before + len(model)
    for rows in range(2, 20):
        torch.testing.assert_close(model(x := draw(rows)), plain(x))
    kept = spoil_free_memory()
    for rows, replay in replays.items():
        torch.testing.assert_close(replay(x := draw(rows)), plain(x))
    assert all(tensor.isnan().all() for tensor in kept)


def test_sizes_may_be_warmed_first_and_captured_later_and_a_graph_reads_new_weights():
    model, plain = patched(raise_on_fallback=True)
    for rows in (2, 3, 4):
        model(draw(rows))
    replays = [(rows, captured(model, draw(rows))) for rows in (2, 3, 4, 4)]
    for each in (model, plain):
        each[0].linear.weight.data.add_(0.1)
    for rows, replay in replays:
        torch.testing.assert_close(replay(x := draw(rows)), plain(x))


def test_a_candidate_with_no_workspace_is_captured_on_weights_that_it_has_not_met():
    code = ON_GPU.replace("self.scratch = x.new", "_ = x.new").replace("self.one = ", "_ = ")
    code = code.replace("self.scratch.copy_(weight @ x.t()) * self.one", "weight @ x.t()")
    model, plain = patched(code=code, raise_on_fallback=True)
    model(draw()), plain(draw())
    model.load_state_dict(copy.deepcopy(plain.state_dict()), assign=True)
    torch.testing.assert_close(captured(model, draw(7))(x := draw(7)), plain(x))


@pytest.mark.parametrize("lacks", [["stream"], ["capture"], ["nan"], None])
def test_a_graph_holds_the_reference_if_it_must(lacks):
    model, plain = patched(lacks=lacks or [])
    (model if lacks else plain)(draw())
    with pytest.warns(match="stream|CUDA graph"):
        replay = captured(model, draw())
    torch.testing.assert_close(replay(x := draw()), plain(x))


@pytest.mark.parametrize("lacks", [[], ["capture"]])
def test_reduce_overhead(lacks):
    torch.compiler.reset()
    model, plain = patched(lacks=lacks, raise_on_fallback=True)
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for rows in (4, 9) * 4:
        before = kernel_calls()
        torch.testing.assert_close(compiled(x := draw(rows)).clone(), plain(x))
    assert kernel_calls() - before == (len(model) if lacks else 0)  # A replay makes no call from Python.


def test_the_gpus_generator_is_left_alone():
    (model, _), x = patched(), draw()
    before = torch.cuda.get_rng_state()
    model(x)
    assert torch.equal(torch.cuda.get_rng_state(), before)


def test_another_kind_of_gpu_or_the_cpu_falls_back():
    with pytest.warns(match="compute capability"):
        patched(capability="1.0")[0](draw())
    with pytest.warns(match="cpu"):
        patched()[0].cpu()(torch.randn(4, 16))


def test_on_another_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    model, plain = patched("cuda:1", raise_on_fallback=True)
    torch.testing.assert_close(model(x := draw().to("cuda:1")), plain(x))
    assert torch.cuda.current_device() == 0
