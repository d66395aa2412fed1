"""Runs a candidate under compute-sanitizer: to name the line of a fault, or to find one that did no visible harm."""

import re
from pathlib import Path

from kernelagent.sandbox.build.request import BuildRequest, cuda_line
from kernelagent.sandbox.devices.candidate_builds import CandidateBuilds
from kernelagent.sandbox.devices.tools import Tools
from kernelagent.sandbox.harness.protocol import Ruling
from kernelagent.sandbox.profiling.messages import Examination, Log
from kernelagent.schema.verdict import Verdict

SECONDS_FOR_A_WINNER, SECONDS_FOR_A_FAULT = 120, 15
_MEMORY_FAULTS = ("illegal memory access", "misaligned address", "unspecified launch failure")
_ERROR = re.compile(r"(?m)^=+ (Invalid __\w+__ \w+ of size \d+).*\n=+ +at (.*)\n=+ +by (.*)\n=+ +(.*)((?:\n=+ +\S.*)*)")
_OPTIONS = ["--report-api-errors=no", "--print-limit=1", "--show-backtrace=device", "--check-exit-code=no"]
# PyTorch's own kernels are trusted, and checking them is most of the time.
_OPTIONS += ["--kernel-name-exclude", "kns=2at6native"]
# cuDNN's attention reads a mask in whole words, and so past the end of one whose length is odd.
_OPTIONS += ["--kernel-name-exclude", "kns=cudnn_generated"]


def is_wanted(verdict: Verdict, sanitize: bool) -> bool:
    if verdict.status == "runtime_error":
        return any(fault in verdict.message for fault in _MEMORY_FAULTS)
    return sanitize and verdict.status == "ok"


def examine(tools: Tools, tool: Path | None, builds: CandidateBuilds, ruling: Ruling) -> Verdict:
    verdict = ruling.verdict
    if tool is None:
        return _noted(verdict, "compute-sanitizer is not installed, so memory accesses were not checked.")
    # Without the caching allocator, each tensor has bounds of its own. But no CUDA graph can be captured that way.
    for caching in (False, True):
        log = _run(tools, tool, builds, ruling, caching=caching)
        if _is_clean(log) or not log.text or first_fault(log.text, []):
            break
    if fault := first_fault(log.text, builds.requests):
        before = verdict.message if verdict.status != "ok" else "Its output is right, but only by luck."
        return Verdict(status="runtime_error", message=f"{before}\n{fault}", notes=verdict.notes)
    if not _is_clean(log) and verdict.status == "ok":
        return _noted(verdict, "compute-sanitizer could not run it to the end, so memory accesses were not checked.")
    return verdict


def first_fault(log: str, requests: list[BuildRequest]) -> str | None:
    if not (error := _ERROR.search(log)):
        return None
    kind, place, thread, address, rest = error.groups()
    kernel = re.sub(r"\+0x[0-9a-f]+.*", "", place)[:200]
    told = f"compute-sanitizer: {kind} bytes in {kernel}, by {thread}. {re.sub(r' (at )?0x[0-9a-f]+', '', address)}."
    if number := re.search(r"cuda\.cu:(\d+)", place + rest):
        name = re.split(r"[(<]", kernel)[0].split("::")[-1].split()[-1:]
        owners = [request for request in requests if any(word in (request.cuda_source or "") for word in name)]
        if owners and (line := cuda_line(owners[0], int(number[1]))):
            told += f" The line is: {line[:300]}"
    return told


def _run(tools: Tools, tool: Path, builds: CandidateBuilds, ruling: Ruling, *, caching: bool) -> Log:
    examination = Examination(
        command=[str(tool), *_OPTIONS],
        caching=caching,
        # A kernel whose every thread faults would keep the tool busy for many minutes, so the first report will do.
        until=_ERROR.pattern,
        variant=ruling.variant,
        size=ruling.size,
    )
    return tools.run(
        builds, examination, SECONDS_FOR_A_WINNER if ruling.verdict.status == "ok" else SECONDS_FOR_A_FAULT
    )


def _is_clean(log: Log) -> bool:
    return log.returned and "ERROR SUMMARY: 0 errors" in log.text


def _noted(verdict: Verdict, note: str) -> Verdict:
    return verdict.model_copy(update={"notes": [*verdict.notes, note]})
