"""Candidates in Triton. Without a GPU they are still compiled for one, in the real sandbox."""

from contextlib import nullcontext
from pathlib import Path

import pytest
from exporting import correct, run_of
from trials import HEADER, LEAKY, assert_verdict, module

from kernelagent.export.writing import export
from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.sandbox.evaluator import new_seed
from kernelagent.schema.settings import JudgeSettings

pytest.importorskip("triton")

KERNEL = """
import triton, triton.language as tl

@triton.jit
def slope():
    return 0.125

@triton.jit
def leak(x, y, count):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    v = tl.load(x + i, mask=i < count)
    tl.store(y + i, tl.where(v < 0, v * slope(), v), mask=i < count)
"""
LAUNCH = "y = torch.empty_like(x); leak[(triton.cdiv(x.numel(), 256),)](x, y, x.numel())"
NO_DRIVER = """
import triton
from types import SimpleNamespace
from triton.backends.compiler import GPUTarget

def load_binary(name, cubin, shared, device):
    assert cubin.startswith(b"\\x7fELF")
    return 1, 1, 32, 0, 1024

limits = {"max_shared_mem": 1 << 16}
triton.runtime.driver.set_active(SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda _: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    launcher_cls=lambda *_: lambda *_: None,
    utils=SimpleNamespace(load_binary=load_binary, unload_module=id, get_device_properties=lambda _: limits),
))
"""
AS_A_LIBRARY = f"open('library.py', 'w').write({KERNEL!r}); import runpy; leak = runpy.run_path('library.py')['leak']"


def verdict_on(evaluator, top, forward):
    return evaluator.evaluate(LEAKY, f"{HEADER}{top}\n{module('ModelNew', forward)}", new_seed(), quick=True)


@pytest.mark.parametrize(
    ("top", "status", "mentions"),
    [
        (AS_A_LIBRARY, "rejected", "no kernel of its ran"),
        (KERNEL.replace("0.125", "tl.arange(0, 3)"), "build_error", "power of 2"),
    ],
    ids=["a library's", "broken"],
)
def test_a_kernel_counts_only_if_it_is_its_own_and_compiles(evaluator, top, status, mentions):
    """No launch does anything here, so PyTorch gives the result."""
    verdict = verdict_on(evaluator, NO_DRIVER + top, f"{LAUNCH}\nreturn F.leaky_relu(x, 0.125)")
    assert_verdict(verdict, status, mentions)


def test_compiling_does_not_count_as_running(environment):
    slow = "triton.knobs.runtime.jit_cache_hook = lambda **_: time.sleep(2)\n"
    thrice = "for warps in (1, 2, 4): leak[(1,)](x, x.clone(), 5, num_warps=warps)\nreturn F.leaky_relu(x, 0.125)"
    with LocalEvaluator("cpu", JudgeSettings(baseline="eager", timeout=6)) as hurried:
        assert_verdict(verdict_on(hurried, NO_DRIVER + KERNEL + slow, thrice), "ok")


def test_it_is_exported_like_any_other(either):
    on_a_gpu = either.machine.kind == "cuda"
    forward = f"{LAUNCH}\nreturn {'y' if on_a_gpu else 'F.leaky_relu(x, 0.125)'}"
    code = HEADER + NO_DRIVER * (not on_a_gpu) + KERNEL + module("ModelNew", forward)
    run = run_of((code, correct()), task=LEAKY, machine=either.machine)
    exported = export(run, Path("fast"), format="wheel", open_evaluator=lambda: nullcontext(either))
    assert exported.verdict.drop_in and not [each for each in exported.warnings if "reference" in each]


@pytest.mark.gpu
def test_on_a_gpu_it_is_a_drop_in_and_is_traced(gpu_evaluator):
    verdict = verdict_on(gpu_evaluator, KERNEL, f"{LAUNCH}\nreturn y")
    assert_verdict(verdict, "ok")
    assert verdict.drop_in and verdict.graph_ms, verdict.message
    (kernel,) = gpu_evaluator.trace(LEAKY, HEADER + KERNEL + module("ModelNew", f"{LAUNCH}\nreturn y")).kernels
    assert (kernel.name, kernel.own, kernel.local_bytes) == ("leak", True, 0)


@pytest.mark.gpu
def test_what_torch_compile_writes_is_not_its_own(gpu_evaluator):
    top = f"{KERNEL}compiled = torch.compile(lambda x: F.leaky_relu(x, 0.125), options={{'compile_threads': 1}})"
    assert_verdict(verdict_on(gpu_evaluator, top, "return compiled(x)"), "rejected", "no kernel of its ran")
