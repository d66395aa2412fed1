"""Briefs with made-up profiles, for the prompts' tests."""

from kernelagent.prompts.markup import fenced_blocks
from kernelagent.prompts.prompt import Brief, Tried, prompts_for
from kernelagent.schema.preparation import Machine, Preparation, Value
from kernelagent.schema.profile import Floor, Operator, Profile, Rates
from kernelagent.schema.settings import JudgeSettings
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import Speedup, Timing, Verdict

GPU = Machine(
    kind="cuda", name="A GPU", memory_bytes=80 << 30, cores=132, capability="9.0", torch="2.11", cuda="13.0", python="3"
)
ADA = GPU.model_copy(update={"capability": "8.9"})
CPU = Machine(kind="cpu", name="A CPU", memory_bytes=8 << 30, cores=2, torch="2.11", python="3")
RATES = Rates(
    bytes_per_second=3e12,
    flops={"float32": 5e13, "tf32": 3.5e14, "half": 7e14},
    call_ms=0.01,
    cache_bytes=50 << 20,
    shared_bytes=227 << 10,
    registers=65536,
    threads=2048,
)
CPU_RATES = Rates(bytes_per_second=2e10, flops={"float32": 1e11}, call_ms=0, cache_bytes=32 << 20, vectors="AVX2")
TASK = Task(filename="task.py", source="class Model: ...\n")


def operator(name, ms, shapes=([64, 64],), calls=1, flops=0, bytes=10**9):
    arguments = ", ".join(f"float32{shape}" for shape in shapes)
    return Operator(name=name, arguments=arguments, shapes=shapes, calls=calls, ms=ms, flops=flops, bytes=bytes)


def convolution(channels, per_group):
    return operator("convolution", 1, ([8, channels, 64, 64], [64, per_group, 3, 3]), flops=10**10)


MATMUL = operator("addmm", 3, ([512], [1024, 4096], [4096, 512]), flops=15 * 10**10)
RELU = operator("relu", 1)
GEMV = operator("mm", 3, flops=10**9)
ATTENTION = operator("_scaled_dot_product_cudnn_attention", 1)


def profile(*operators, memory_ms=0.1, compute_ms=0.49, rates=RATES):
    floor = Floor(bytes=3 * 10**8, flops=15 * 10**10, memory_ms=memory_ms, compute_ms=compute_ms, call_ms=rates.call_ms)
    calls, busy_ms = sum(each.calls for each in operators), sum(each.ms for each in operators)
    return Profile(operators=list(operators), calls=calls, busy_ms=busy_ms, floor=floor, rates=rates)


def brief(*operators, machine=GPU, settings=None, dtype="float32", known=None, **more):
    """`known` adds to the preparation, and `more` to the brief."""
    preparation = {
        "outputs": [Value(name="output", dtype=dtype, shape=[64, 64])],
        "variants": ["own", "outliers", "large", "signed_small"],
        "baselines_ms": {"eager": 4, "compile": 3.5},
        "profile": profile(*operators, rates=CPU_RATES if machine is CPU else RATES) if operators else None,
    }
    return Brief(
        **{"task": TASK, "earlier": [], "parent": None} | more,
        settings=JudgeSettings(**settings or {}),
        machine=machine,
        preparation=Preparation(**preparation | (known or {})),
    )


def timing(speedup):
    return Timing(baseline="eager", speedup=speedup, low=speedup, high=speedup, baselines_ms={"eager": 4}, rounds=20)


def tried(number, outcome, verdict=None, **more):
    """`outcome` is a time, or a status."""
    told = {"status": outcome, "message": f"Fault {number}."}
    if not isinstance(outcome, str):
        told = {"status": "ok", "message": "Correct.", "time_ms": outcome, "timing": timing(4 / outcome)}
        told["speedup"] = Speedup(eager=4 / outcome)
    code = None if outcome == "no_code" else f"# Idea: number {number}\n"
    return Tried(**{"id": f"{number:03}", "code": code} | more, verdict=Verdict(**told | (verdict or {})))


def texts(brief):
    return [f"{prompt.system}\n\n{prompt.user}" for prompt in prompts_for(brief)]


def text(brief):
    return texts(brief)[0]


def hopper_recipe():
    return fenced_blocks(text(brief(MATMUL, dtype="bfloat16")).partition("## wgmma")[2])[0].code


def missing(text, *facts):
    return [fact for fact in facts if fact not in text]
