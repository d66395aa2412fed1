import pytest
from sample_briefs import (
    ADA,
    ATTENTION,
    CPU,
    GEMV,
    GPU,
    MATMUL,
    RATES,
    RELU,
    TASK,
    brief,
    convolution,
    missing,
    operator,
    profile,
    text,
    texts,
    tried,
)
from trials import task

from kernelagent.prompts.notes import notes_for
from kernelagent.prompts.prompt import Brief
from kernelagent.prompts.traits import traits_of
from kernelagent.sandbox.languages.inline import CUDA
from kernelagent.schema.preparation import ClassSource, ListedSize, Span, Value
from kernelagent.schema.profile import Kernel, Trace
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task


def trace(name):
    return Trace(kernels=[Kernel(name=name, calls=2, ms=2.5)], launches=3, busy_ms=3)


def test_the_first_prompt_gives_the_profile_the_device_and_the_floor():
    times = {"eager": 5, "compile": 3.5, "compile+graph": 3.2, "eager+tf32": 1.5}
    kernels = trace("sgemm").model_copy(update={"baseline": "compile"})
    prompt = text(brief(MATMUL, RELU, known={"baselines_ms": times}, trace=kernels))
    assert "goes to Python" not in prompt
    assert "The other 1 ms goes to Python" in text(brief(MATMUL, RELU, known={"baselines_ms": {"eager": 5}}))
    assert not missing(
        prompt,
        "The time to beat is 3.2 ms, that of torch.compile in a CUDA graph.",
        "eager PyTorch 5 ms, torch.compile 3.5 ms, eager PyTorch with TF32 1.5 ms (less accurate",
        "torch.compile launches 3 kernels",
        "or pay for a copy",
        "slower on signed inputs",
        "75%, 3 ms: `addmm` on float32[512], float32[1024, 4096], float32[4096, 512] (50 TFLOP/s, 333 GB/s)",
        "The floor is 0.5 ms, set by arithmetic",
        "300 MB, or 0.1 ms",
        "2.5 ms: `sgemm`, 2 times",
        "compute capability 9.0, 132 multiprocessors",
        "a copy moves 3 TB/s",
        "700 TFLOP/s in half types",
        "227 KiB",
    )


def test_every_prompt_settles_the_terms_and_holds_the_task():
    for prompt in texts(brief(MATMUL, RELU)):
        assert not missing(prompt, TASK.source, "eval mode", "Precision is strict", "state_dict", "cuBLAS", "[64, 64]")


def test_a_real_profile_reaches_the_prompt_and_chooses_the_notes(evaluator):
    real = task("return self.fc(x).softmax(1)", "torch.rand(256, 512)", "self.fc = nn.Linear(512, 512)")
    preparation = evaluator.prepare(real)
    evaluator.release(real)
    facts = {"settings": JudgeSettings(), "machine": evaluator.machine, "earlier": [], "parent": None}
    made = Brief(task=real, preparation=preparation, **facts)
    assert traits_of(made).shares.keys() == {"matmul", "reduction"}
    assert not missing(
        text(made), "`addmm` on float32[512], float32[256, 512]", "The floor is", "a few outliers", "before squaring"
    )
    assert [512, 512] in preparation.profile.operators[0].shapes + preparation.profile.operators[1].shapes


def test_a_cpu_hears_nothing_of_gpus():
    made = brief(MATMUL, convolution(8, 8), operator("bmm", 1, calls=2), machine=CPU, settings={"mode": "train"})
    assert not missing(text(made), "train mode", "C++", "AVX2", "on a CPU", "## Attention")
    for direction in range(9):
        prompt = text(made.model_copy(update={"direction": direction})).lower()
        assert not [word for word in ("cuda", "cudnn", "tensor core", "warp") if word in prompt]


TURING, BLACKWELL = (GPU.model_copy(update={"capability": capability}) for capability in ("7.5", "10.0"))
CONSUMER = RATES.model_copy(update={"flops": {"float32": 6e13, "half": 1.6e14}})
EXPERTS = Task(filename="task.py", source="self.experts(x, logits.topk(2))")
TRANSPOSED = Task(filename="task.py", source="self.up = nn.ConvTranspose3d(8, 8, 3)")


@pytest.mark.parametrize(
    ("made", "first", "also", "never"),
    [
        (brief(MATMUL, RELU), "split", "matmul rewrites", "convolution attention launches half"),
        (brief(MATMUL, settings={"precision": "reduced"}), "matmul", "half", "split"),
        (brief(MATMUL, dtype="bfloat16"), "layers", "matmul half hopper wgmma", "split few_rows rewrites"),
        (brief(MATMUL, machine=BLACKWELL, dtype="bfloat16"), "layers", "dependent_launch", "hopper wgmma"),
        (
            brief(GEMV, ATTENTION, dtype="bfloat16"),
            "few_rows",
            "dependent_launch hopper",
            "layers matmul attention wgmma",
        ),
        (brief(GEMV, machine=ADA, dtype="bfloat16"), "few_rows", "half", "dependent_launch"),
        (brief(MATMUL, task=EXPERTS, dtype="bfloat16"), "experts", "dependent_launch", "layers matmul"),
        (brief(MATMUL, machine=TURING), "matmul", "", "split mma"),
        (brief(machine=ADA, known={"profile": profile(MATMUL, rates=CONSUMER)}), "matmul", "", "split"),
        (brief(operator("mm", 1, calls=40, flops=10**9, bytes=10**7)), "matmul", "launches", "split"),
        (brief(convolution(64, 64), RELU), "convolution", "mma memory", "direct depthwise transposed"),
        (brief(convolution(64, 64), task=TRANSPOSED), "convolution", "transposed", "direct"),
        (brief(convolution(1, 1)), "direct", "convolution", "depthwise"),
        (brief(convolution(64, 1)), "depthwise", "memory", "convolution mma"),
        (brief(operator("cumsum", 1)), "scans", "memory", "reductions"),
        (brief(operator("mean", 1), operator("clamp_min", 1)), "reductions", "memory", "matmul"),
        (brief(MATMUL, operator("bmm", 1, calls=2)), "split", "attention mma", "convolution"),
        (brief(operator("_cudnn_rnn", 1)), "recurrent", "launches", "split"),
        (brief(task=Task(filename="old.py", source="self.fc = nn.Linear(8, 8)")), "split", "matmul", "convolution"),
    ],
)
def test_notes_follow_the_profile_the_precision_and_the_gpu(made, first, also, never):
    notes = notes_for(traits_of(made), CUDA)
    assert notes[0] == first and set(also.split()) <= set(notes) and set(never.split()).isdisjoint(notes)
    assert text(made).count("\n## ") == len(notes)


@pytest.mark.parametrize(
    ("capability", "words"),
    [("7.5", "float16 only"), ("8.9", "float8"), ("9.0", "cluster"), ("10.0", "takes `tcgen05`"), ("12.0", "neither")],
)
def test_each_generation_has_its_note(capability, words):
    assert words in text(brief(RELU, machine=GPU.model_copy(update={"capability": capability})))


@pytest.mark.parametrize(
    ("more", "words", "in_float16"),
    [
        ({"known": {"uses_tf32": True}}, "Here PyTorch itself rounds operands to TF32", True),
        ({"known": {"uses_tf32": False}, "trace": trace("fprop_tf32f32")}, "Here PyTorch itself rounds", True),
        ({"known": {"uses_tf32": False}}, "show no TF32 error here", False),
        ({}, "The exception is where PyTorch itself uses TF32", True),
        ({"settings": {"precision": "reduced"}}, "Precision is reduced", True),
        ({"dtype": "float64"}, "1e-10", False),
        ({"dtype": "float16"}, "may be 2e-3", True),
        ({"settings": {"dtype": "bfloat16"}}, "cast to bfloat16", False),
    ],
)
def test_the_precision_is_settled_and_the_notes_agree(more, words, in_float16):
    prompt = text(brief(convolution(64, 64), **more))
    assert words in prompt
    assert ("input to float16 channels-last" in prompt) == in_float16


@pytest.mark.parametrize("uses_tf32", [True, False])
def test_the_convolution_recipe_allows_tf32_only_where_the_rules_do(uses_tf32):
    assert f"groups, True, False, {uses_tf32})" in text(brief(convolution(64, 64), known={"uses_tf32": uses_tf32}))


def test_only_the_variants_that_are_checked_are_named():
    prompt = text(brief(RELU, known={"advice": {"its own": "", "zeros": "Mind 0 / 0.", "zero rows": "Mind 0 / 0."}}))
    assert "inputs: its own; zeros; zero rows. Use stable formulas. Mind 0 / 0. Each single" in prompt


@pytest.mark.parametrize(
    ("more", "title"),
    [
        ({"direction": 1}, "CUDA"),
        ({"language": "triton"}, "Triton"),
        ({"language": "triton", "machine": CPU}, "C++"),
        ({"language": "any"}, "CUDA"),
        ({"language": "any", "direction": 1}, "Triton"),
        ({"language": "any", "parent": tried(1, 2.0, code="@triton.jit")}, "Triton"),
        ({"language": "any", "parent": tried(1, 2.0, code="load_inline()"), "direction": 1}, "CUDA"),
    ],
)
def test_the_language_that_is_asked_for(more, title):
    prompt = text(brief(MATMUL, dtype="bfloat16", **more))
    assert prompt.startswith(f"You are an expert in {title}")
    assert ("```cuda" in prompt) == (title == "CUDA") and ("## Triton" in prompt) == (title == "Triton")


def test_a_training_step():
    known = {
        "gradients": ["inputs[0]", "fc.weight"],
        "upstream": ["output"],
        "saved": [Value(name="LogSoftmax", dtype="float32", shape=[64, 999])],
        "baselines_peak_bytes": {"eager": 3 * 10**9},
        "autocast": "bfloat16",
        "written": ["norm.running_mean"],
    }
    parent, loss = tried(1, 2.0, {"peak_bytes": 10**9}), Task(filename="t.py", source="F.cross_entropy(")
    prompt = text(brief(MATMUL, task=loss, settings={"backward": True}, known=known, earlier=[parent], parent=parent))
    assert "no_grad" not in prompt and "## Float32 matmuls" not in prompt
    assert not missing(
        prompt,
        "Give the gradients of inputs[0], fc.weight.",
        "- LogSoftmax: float32, shape [64, 999]",
        "peak memory: eager PyTorch 3 GB",
        "Its peak memory is 1 GB",
        "`ctx.save_for_backward` alone",
        "autocast to bfloat16",
        "writes to norm.running_mean",
        "never hold all the logits",
    )


def test_a_range_of_sizes():
    sizes = [
        ListedSize(size={"seq": 2048}, baselines_ms={"eager": 4}, profile=profile(MATMUL, RELU)),
        ListedSize(
            size={"seq": 8},
            baselines_ms={"eager": 0.05},
            profile=profile(operator("mv", 0.01), compute_ms=0, memory_ms=0),
        ),
    ]
    known = {"sizes": sizes, "spans": {"seq": Span(low=8, high=2048, step=8)}, "max_product": 5000}
    prompts = texts(brief(MATMUL, RELU, known=known))
    assert not missing(prompts[0], "operators at seq=2048:\n- 75%", "And at seq=8:\n- 100%", "## Launches")
    for prompt in prompts:
        assert not missing(prompt, "`seq` from 8 to 2048 in steps of 8, with a product of at most 5000", "not listed")
        assert "specialise to the task's shapes" not in prompt


def test_the_code_that_a_task_uses_is_shown_while_there_is_room():
    own = Task(filename="t.py", source=TASK.source, helpers={"parts.py": "def helper(): ...", "config.json": "{}"})
    sources = [ClassSource(name="package.Block", source="class Block: ...\n" + "#" * 30_000)]
    full, *_, least = texts(brief(RELU, task=own, known={"sources": sources}))
    assert not missing(full, "`package.Block`:\n\n```python\nclass Block", "def helper", "```json\n{}")
    assert "no room to show package.Block" in least and "class Block" not in least


@pytest.mark.parametrize("parent", [None, tried(1, 2.0), tried(1, "wrong")], ids=["first", "improve", "repair"])
@pytest.mark.parametrize("heavy", [MATMUL, convolution(3, 3), convolution(64, 64), RELU], ids=lambda each: each.name)
def test_directions_are_distinct_and_share_all_but_the_end(heavy, parent):
    prompts = [text(brief(heavy, parent=parent, direction=number)).partition("# Now") for number in range(12)]
    assert len({start for start, _, _ in prompts}) == 1 and len({end for _, _, end in prompts}) == 12


def test_a_run_has_a_stable_prefix_and_a_bounded_size():
    def later(count):
        earlier = [tried(number, "wrong", {"message": "long " * 4000}) for number in range(100, 100 + count)]
        return text(brief(MATMUL, hints=["Mind the cache."], earlier=earlier, parent=earlier[-1]))

    prefix = text(brief(MATMUL, hints=["Mind the cache."])).partition("# Now")[0]
    assert prefix.endswith("- Mind the cache.\n\n") and later(20).startswith(prefix)
    assert len(later(20)) == len(later(800))


def test_each_fallback_is_shorter_and_the_last_suits_a_small_context():
    parent = tried(1, "wrong", {"message": "long " * 2000})
    prompts = texts(brief(MATMUL, RELU, earlier=[parent], parent=parent))
    lengths = [len(prompt) for prompt in prompts]
    assert lengths == sorted(set(lengths), reverse=True) and len(lengths) == 5
    assert "## Float32 matmuls" in prompts[1] and "# Attempt 001" in prompts[2]
    assert lengths[-1] < 3000 and prompts[-1].endswith("Write `ModelNew`.")
