"""What this machine has and lacks. It sends nothing anywhere."""

import os
import platform
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel

from kernelagent.agent.guard import try_known_good
from kernelagent.agent.llm.endpoint.settings import resolve
from kernelagent.agent.observer import Observer
from kernelagent.errors import KernelAgentError
from kernelagent.runs.exchange import EndpointSettings
from kernelagent.sandbox.devices import known_good, opening
from kernelagent.sandbox.devices.gpus import choose, counters_are_restricted, list_gpus
from kernelagent.sandbox.isolation.confinement.layers import probe, require_all
from kernelagent.sandbox.languages import languages_for
from kernelagent.sandbox.toolchain import find_toolchain, newer_runtime
from kernelagent.schema.settings import cache_folder


class Finding(BaseModel):
    subject: str
    state: Literal["ok", "note", "problem"]
    """`note`: something is missing, but candidates can be judged."""
    detail: str


class Diagnosis(BaseModel):
    ready: bool
    """Candidates can be built and judged here."""
    findings: list[Finding]


def diagnose(observer: Observer) -> Diagnosis:
    findings = [_ok("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")]
    for subject, examine in {"GPU": _gpus, "Tools": _tools, "Confinement": _confinement, "Cache": _cache}.items():
        findings += _caught(subject, examine())
    if _is_ready(findings):
        findings += _caught("Test kernel", _test_kernel(observer))
    return Diagnosis(ready=_is_ready(findings), findings=[*findings, _model()])


def _is_ready(findings: list[Finding]) -> bool:
    return all(each.state != "problem" for each in findings)


def _caught(subject: str, findings: Iterator[Finding]) -> Iterator[Finding]:
    try:
        yield from findings
    except KernelAgentError as error:
        yield Finding(subject=subject, state="problem", detail=str(error))


def _gpus() -> Iterator[Finding]:
    gpus = list_gpus()
    for gpu in gpus:
        about = f"{gpu.name}, {gpu.memory_bytes >> 30} GiB, compute capability {gpu.capability}, driver {gpu.driver}"
        yield _ok(f"cuda:{gpu.index}", about)
    if not choose("auto"):
        yield _note("GPU", "No NVIDIA GPU was found, so candidates are inline C++ on the CPU.")


def _tools() -> Iterator[Finding]:
    tools, has_gpu = find_toolchain(), bool(list_gpus())
    if has_gpu and tools.torch_version.endswith("+cpu"):
        yield Finding(
            subject="PyTorch", state="problem", detail=f"{tools.torch_version} has no CUDA. Install one that has."
        )
    else:
        yield _ok("PyTorch", tools.torch_version)
    if tools.cxx:
        yield _ok("C++", f"{tools.cxx_version} at {tools.cxx}")
    if runtime := newer_runtime():
        yield _note("libstdc++", f"The compiler's is newer than Python's. To use an export, set LD_PRELOAD={runtime}")
    if tools.nvcc:
        yield _ok("nvcc", f"{tools.nvcc_version} at {tools.nvcc}")
    if tools.ninja:
        yield _ok("ninja", str(tools.ninja))
    if has_gpu and tools.sanitizer:
        yield _ok("Sanitizer", str(tools.sanitizer))
    elif has_gpu:
        yield _note("Sanitizer", "compute-sanitizer (of the CUDA toolkit) was not found, so no winner is run under it.")
    if has_gpu and tools.ncu and counters_are_restricted():
        yield _note(
            "Nsight",
            f"{tools.ncu} may read hardware counters only as root with CAP_PERFMON, from driver 565 on. To let every "
            "user, load the driver with NVreg_RestrictProfilingToAdminUsers=0.",
        )
    elif has_gpu and tools.ncu:
        yield _ok("Nsight", str(tools.ncu))
    elif has_gpu:
        yield _note("Nsight", "ncu (Nsight Compute) was not found, so prompts go without hardware counters.")
    tools.require(cuda=has_gpu)


def _confinement() -> Iterator[Finding]:
    for layer in probe():
        if layer.in_force:
            yield _ok(f"Confinement: {layer.name}", f"stops {layer.stops} ({layer.detail})")
    require_all(confined=True)


def _cache() -> Iterator[Finding]:
    folder = cache_folder()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        yield _ok("Cache", str(folder))
    else:
        yield Finding(subject="Cache", state="problem", detail=f"{folder} is not writable. Set KERNELAGENT_CACHE.")


def _test_kernel(observer: Observer) -> Iterator[Finding]:
    with opening.open_evaluator("auto", known_good.SETTINGS) as evaluator:
        try_known_good(evaluator, observer)
        yield _ok("Test kernel", f"built, checked and timed on {evaluator.machine.name}")
        for language in languages_for(evaluator.machine.kind, "any")[1:]:
            try:
                try_known_good(evaluator, observer, language.name)
                yield _ok(language.title, "a test kernel was compiled, checked and timed")
            except KernelAgentError as error:
                yield _note(language.title, f"For candidates in {language.title}: {error}")


def _model() -> Finding:
    try:
        connection = resolve(EndpointSettings())
    except KernelAgentError as error:
        return _note("Model", str(error))
    key = "with a key" if connection.key else "without a key"
    return _ok("Model", f"{connection.settings.model} at {connection.settings.base_url}, {key}; not contacted")


def _ok(subject: str, detail: str) -> Finding:
    return Finding(subject=subject, state="ok", detail=detail)


def _note(subject: str, detail: str) -> Finding:
    return Finding(subject=subject, state="note", detail=detail)
