"""The code that prompts hand to a model, taken from the rendered prompts: it builds, and on a GPU it is right."""

from pathlib import Path

import pytest
from sample_briefs import ADA, CPU, GPU, MATMUL, brief, convolution, hopper_recipe, operator, text
from trials import HEADER, assert_verdict, module, task

from kernelagent.prompts.markup import fenced_blocks
from kernelagent.prompts.prompt import prompts_for
from kernelagent.sandbox.build.builder import Builder
from kernelagent.sandbox.build.request import BuildRequest, Built
from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.sandbox.evaluator import new_seed
from kernelagent.schema.settings import JudgeSettings, cache_folder
from kernelagent.schema.task import Task

NORMALIZE = Task(
    filename="task.py",
    source=f"""{HEADER}
class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.log_gain = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return F.normalize(x * self.log_gain.exp(), dim=1)

def get_inputs():
    return [torch.randn(5, 4096)]

def get_init_inputs():
    return [4096]
""",
)

CALLERS = r"""
__global__ void split_kernel(const float4* x, __nv_bfloat16* parts, int k) {
    for (int i = threadIdx.x; i < k / 4; i += blockDim.x)
        store_split(x[blockIdx.x * (k / 4) + i], parts + blockIdx.x * 3 * k + 4 * i, k);
}
torch::Tensor split_rows(torch::Tensor x) {
    auto parts = torch::empty({x.size(0), 3 * x.size(1)}, x.options().dtype(at::kBFloat16));
    split_kernel<<<x.size(0), 128, 0, at::cuda::getCurrentCUDAStream()>>>(
        (const float4*)x.data_ptr(), (__nv_bfloat16*)parts.data_ptr(), x.size(1));
    return parts;
}
#include <cuda_fp16.h>
__global__ void tile_kernel(const __half* left, const __half* right, float* out) {
    __shared__ __align__(16) __half A[16][24], Bt[16][24];
    const int lane = threadIdx.x, g = lane / 4, t = 2 * (lane % 4);
    for (int i = lane; i < 256; i += 32) A[i / 16][i % 16] = left[i], Bt[i / 16][i % 16] = right[i];
    __syncthreads();
    unsigned a[4], b[4];
    load_fragments(a, &A[lane % 16][8 * (lane / 16)]);
    load_fragments(b, &Bt[lane % 8 + 8 * (lane / 16)][8 * (lane / 8 % 2)]);
    const bool as_told = a[1] == *(unsigned*)&A[g + 8][t] && a[2] == *(unsigned*)&A[g][t + 8]
        && b[0] == *(unsigned*)&Bt[g][t] && b[1] == *(unsigned*)&Bt[g][t + 8];
    for (int side = 0; side < 2; ++side) {
        float d[4] = {};
        mma_16x8x16(d, a, b[2 * side], b[2 * side + 1]);
        for (int i = 0; i < 4; ++i) out[(g + 8 * (i / 2)) * 16 + 8 * side + t + i % 2] = as_told ? d[i] : 0;
    }
}
torch::Tensor tile(torch::Tensor a, torch::Tensor bt) {
    auto out = torch::empty({16, 16}, a.options().dtype(at::kFloat));
    tile_kernel<<<1, 32, 0, at::cuda::getCurrentCUDAStream()>>>(
        (const __half*)a.data_ptr(), (const __half*)bt.data_ptr(), out.data_ptr<float>());
    return out;
}
"""
DECLARATIONS = """
torch::Tensor split_rows(torch::Tensor);
torch::Tensor tile(torch::Tensor, torch::Tensor);
torch::Tensor lt_linear(torch::Tensor, torch::Tensor, torch::Tensor, bool, int64_t);
"""


def example(machine, **more):
    return fenced_blocks(prompts_for(brief(machine=machine, **more))[0].system)[-1].code


def recipes(language, machine=ADA):
    """From a prompt for a task that calls for every note with code in it."""
    transposed = Task(filename="task.py", source="nn.ConvTranspose2d")
    prompt = text(brief(MATMUL, convolution(64, 64), operator("relu", 1, calls=99), task=transposed, machine=machine))
    blocks = fenced_blocks(prompt.partition("# Notes on")[2])
    return [block.code for block in blocks if block.language == language]


def build_arguments():
    return {
        "name": "recipes",
        "cpp_sources": DECLARATIONS,
        "cuda_sources": "".join(recipes("cuda")) + CALLERS,
        "functions": ["split_rows", "tile", "lt_linear"],
        "extra_ldflags": ["-lcublasLt"],
    }


def test_no_recipe_is_left_out_of_these_tests():
    notes = Path(__file__).parents[2] / "kernelagent/prompts/templates/notes"
    written = "".join(path.read_text() for path in notes.iterdir())
    assert written.count("```") == 2 * (len(recipes("cuda", GPU)) + len(recipes("python"))) > 0
    assert set(recipes("cuda", GPU)) - set(recipes("cuda")) == {hopper_recipe()}
    for code in recipes("python"):
        compile(code, "a note", "exec")


def test_the_recipes_build_on_the_fast_path(warm):
    builder = Builder(warm, "9.0", cache_folder())
    if builder.toolchain.nvcc is None:
        pytest.skip("needs nvcc")
    built = builder.build(BuildRequest.from_call(**build_arguments()))
    assert isinstance(built, Built), built.message
    assert built.method == "fast"


def assert_right(evaluator, task, source):
    assert evaluator.prepare(task).refusal is None
    try:
        assert_verdict(evaluator.evaluate(task, source, new_seed(), quick=True), "ok")
    finally:
        evaluator.release(task)


def test_the_cpu_example_is_right(evaluator):
    assert_right(evaluator, NORMALIZE, example(CPU))


ON_A_GPU = [pytest.param(GPU, language, marks=pytest.mark.gpu) for language in ("cuda", "triton")]


@pytest.mark.parametrize(("machine", "language"), [(CPU, None), *ON_A_GPU], ids=["cpp", "cuda", "triton"])
def test_the_example_of_a_backward_pass_is_a_drop_in(environment, machine, language):
    source = NORMALIZE.source.replace("F.normalize(x * self.log_gain.exp(), dim=1)", "F.silu(x) * self.gain")
    source = source.replace("log_gain", "gain").replace("zeros", "ones").replace("(5, ", "(37, ")
    code = example(machine, language=language, settings={"backward": True})
    with LocalEvaluator(machine.kind, JudgeSettings(baseline="eager", backward=True)) as evaluator:
        verdict = evaluator.evaluate(Task(filename="task.py", source=source), code, new_seed(), quick=True)
    assert verdict.drop_in, verdict.message


@pytest.fixture(scope="module")
def gpu(environment):
    with LocalEvaluator("cuda", JudgeSettings(baseline="eager")) as evaluator:
        yield evaluator


def assert_recipes_right(gpu, init, inputs, arguments, reference, forward):
    if int(gpu.machine.capability.partition(".")[0]) < 8:
        pytest.skip("these recipes are not given to GPUs before Ampere")
    source = f"{HEADER}from torch.utils.cpp_extension import load_inline\next = load_inline(**{build_arguments()!r})\n"
    source += "".join(recipes("python")) + module("ModelNew", forward, init, arguments)
    assert_right(gpu, task(reference, inputs, init, arguments), source)


@pytest.mark.gpu
@pytest.mark.parametrize("language", ["cuda", "triton"])
def test_the_gpu_example_is_right(gpu, language):
    assert_right(gpu, NORMALIZE, example(GPU, language=language))


@pytest.mark.gpu
def test_the_matmul_recipes_meet_strict(gpu):
    assert_recipes_right(
        gpu,
        init="self.fc, self.packed = nn.Linear(8192, 520), None",
        inputs="torch.rand(264, 8192), torch.randint(-9, 9, (2, 16, 16))",
        arguments="x, tiles",
        reference="""
            y, (a, bt) = self.fc(x), tiles.to(x.dtype)
            return {"mm": y, "softmax": y.softmax(1), "lt": y.relu(), "mma": a @ bt.T}
        """,
        forward="""
            if self.packed is None:
                self.packed = pack_split(self.fc.weight)
            y = split_linear(ext.split_rows(x), self.packed) + self.fc.bias
            lt = ext.lt_linear(ext.split_rows(x), self.packed, self.fc.bias, True, 1)
            return {"mm": y, "softmax": y.softmax(1), "lt": lt, "mma": ext.tile(*tiles.half())}
        """,
    )


@pytest.mark.gpu
def test_the_convolution_recipes_meet_strict_in_float16(gpu):
    assert_recipes_right(
        gpu,
        init="self.flat, self.deep = nn.Conv2d(64, 128, 3), nn.ConvTranspose3d(32, 64, 3, 2, 1, 1)",
        inputs="torch.rand(16, 64, 64, 64), torch.rand(4, 32, 16, 16, 16)",
        arguments="x, v",
        reference="return self.flat(x), self.deep(v)",
        forward="""
            ext.split_rows(x[0, 0])
            x, w = (t.to(torch.half, memory_format=torch.channels_last) for t in (x, self.flat.weight))
            v, u = (t.to(torch.half, memory_format=torch.channels_last_3d) for t in (v, self.deep.weight))
            y, z = convolve(x, w, [0, 0], [1, 1], [1, 1]), convolve_transposed(v, u, [1] * 3, [1] * 3, [2] * 3, [1] * 3)
            assert y.stride(1) == z.stride(1) == 1
            return y.float() + self.flat.bias.view(-1, 1, 1), z.float() + self.deep.bias.view(-1, 1, 1, 1)
        """,
    )
