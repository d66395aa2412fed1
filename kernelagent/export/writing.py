"""Writes a run's solution to a file, once that very file has passed the judge."""

import contextlib
import functools
import os
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from kernelagent.errors import KernelAgentError, MachineError, TaskError, UsageError
from kernelagent.export.header import cautions
from kernelagent.export.rendering import render_module
from kernelagent.prompts.markup import fenced_blocks
from kernelagent.prompts.reply import read_reply
from kernelagent.runs import wording
from kernelagent.runs.exchange import Reply
from kernelagent.runs.record import Attempt, Bench, Run
from kernelagent.sandbox.evaluator import Evaluator, new_seed
from kernelagent.sandbox.toolchain import newer_runtime
from kernelagent.schema.preparation import Preparation
from kernelagent.schema.verdict import Verdict

Format = Literal["module", "wheel", "plain"]

_WITHOUT_FALLBACK = "\nModelNew.raise_on_fallback = True\n"


class Exported(BaseModel):
    path: Path
    attempt: str
    format: Format
    verdict: Verdict
    """On the exported file itself, built by stock `load_inline`."""
    warnings: list[str] = []


class NothingToExport(KernelAgentError):
    """The run has no correct candidate, or the export of one failed its check."""

    exit_code = 1


def export(
    run: Run,
    output: Path,
    *,
    format: Format = "module",
    attempt: str | None = None,
    force: bool = False,
    open_evaluator: Callable[[], contextlib.AbstractContextManager[Evaluator]],
) -> Exported:
    """`open_evaluator` is called only if there is something to check."""
    chosen, code, recorded = _choose(run, attempt)
    require_vacant(output, force)
    with open_evaluator() as evaluator:
        here = _bench(run, evaluator)
        source = code if format == "plain" else render_module(run, chosen, here)
        judge = functools.partial(evaluator.evaluate, run.task, seed=new_seed(), stock=True)
        verdict, gaps = (
            (judge(code), []) if format == "plain" else _check_module(judge, source, chosen, code, here.preparation)
        )
    _require_ok(verdict, chosen, format)
    _write(output, source, force)
    warnings = cautions(run, recorded) + gaps
    if verdict.timing and verdict.timing.low <= 1 and recorded.timing and recorded.timing.low > 1:
        warnings.append(f"In its check the export was no faster than PyTorch: {wording.speedup(verdict.timing)}.")
    if recorded.fastest_ms != recorded.time_ms and recorded.graph_ms and not verdict.graph_ms:
        warnings.append(
            f"The search timed it as a replayed CUDA graph ({wording.milliseconds(recorded.graph_ms)}). The export "
            "cannot be captured in one, so its own figure is that of a plain call."
        )
    if runtime := newer_runtime():
        warnings.append(
            f"Your compiler's C++ library is newer than Python's. To use the export, set LD_PRELOAD={runtime}"
        )
    if here.machine.name != run.machine.name:
        warnings.append(f"The run was measured on {run.machine.name}, and the export checked on {here.machine.name}.")
    verdict = verdict.model_copy(update={"candidate": str(output)})
    return Exported(path=output, attempt=chosen.id, format=format, verdict=verdict, warnings=warnings)


def _choose(run: Run, id: str | None) -> tuple[Attempt, str, Verdict]:
    attempt = run.best if id is None else run.attempt(id)
    if attempt is None:
        resume = wording.command("resume", run.folder, "--attempts", run.header.budget.attempts + 10)
        raise NothingToExport(f"{run.folder} has no correct candidate to export. To search on: {resume}")
    if attempt.code is None or attempt.result is None or attempt.result.status != "ok":
        raise UsageError(
            f"Attempt {attempt.id} ({wording.state(attempt)}) is not a correct candidate, so it can't be exported. "
            f"To see which are: {wording.command('show', run.folder)}"
        )
    if attempt.reply and not _came_from(attempt.code, attempt.reply):
        raise UsageError(
            f"The candidate.py of attempt {attempt.id} is not the code in its reply, so the run's verdict is not about "
            "it. Restore the file, or judge it with `kernelagent check`."
        )
    return attempt, attempt.code, attempt.result


def _came_from(code: str, reply: Reply) -> bool:
    """Any whole block will do, since an earlier version may have chosen another."""
    blocks = [block.code for block in fenced_blocks(reply.text.replace("\r\n", "\n"))]
    versions = filter(None, [read_reply(reply.text, reply.cut_off).code, *blocks])
    return any(code.strip().splitlines() == version.strip().splitlines() for version in versions)


def _bench(run: Run, evaluator: Evaluator) -> Bench:
    """Prepared afresh: the export's guards must not rest on what a stored run claims."""
    if evaluator.machine.kind != run.machine.kind:
        raise UsageError(
            f"This run's candidates are for {run.machine.kind}, and an export is checked before it is written. "
            f"Export it with --device {run.machine.kind}, on a machine that has one."
        )
    preparation = evaluator.autotune(run.task)
    if preparation.refusal:
        raise TaskError(preparation.refusal)
    return Bench(machine=evaluator.machine_for(run.task), preparation=preparation)


def _check_module(
    judge: Callable[[str], Verdict], source: str, attempt: Attempt, code: str, preparation: Preparation
) -> tuple[Verdict, list[str]]:
    """A fallback is right too, so the judge would not notice one. The warning names a checked call that gets one."""
    verdict = judge(source + _WITHOUT_FALLBACK)
    if verdict.status in ("ok", "harness_error"):
        return verdict, []
    # The export also falls back where it finds the candidate wrong, which would hide the true cause.
    _require_ok(judge(code), attempt, "plain")
    if gap := re.search("would fall back to the PyTorch reference: (.*)", verdict.message):
        return judge(source), [f"On some of the calls that were checked, the export runs the reference: {gap[1]}"]
    # On the user's tensors the judge withholds what was raised.
    if verdict.status == "runtime_error" and (preparation.user_weights or preparation.user_inputs):
        return judge(source), ["On some calls with your own tensors the export runs the reference. In use it says why."]
    return verdict, []


def _require_ok(verdict: Verdict, attempt: Attempt, format: Format) -> None:
    if verdict.status == "harness_error":
        raise MachineError(f"The export could not be checked, so nothing was written: {verdict.message}")
    if verdict.status != "ok":
        other = "--format plain, or another --attempt" if format == "module" else "another --attempt"
        raise NothingToExport(
            f"The export of attempt {attempt.id} failed its check ({verdict.status}), so nothing was written. "
            f"Try {other}.\n{verdict.message}"
        )


def require_vacant(output: Path, force: bool) -> None:
    with _writing(output):
        if output.is_dir():
            raise UsageError(f"{output} is a folder. Name a file, such as {output / 'fast.py'}.")
        if output.exists() and not output.is_file():
            raise UsageError(f"{output} is not a plain file. Name another.")
        if os.path.lexists(output) and not force:
            raise UsageError(f"{output} exists. Name another file, or pass --force to replace it.")
        folder = next(parent for parent in output.absolute().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise UsageError(f"Cannot write {output}: {folder} is not a writable folder. Name another place.")


def _write(output: Path, source: str, force: bool) -> None:
    draft = output.with_name(f".export-{secrets.token_hex(4)}.draft")
    with _writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                file.write(source.encode())
                file.flush()
                os.fsync(file.fileno())
            require_vacant(output, force)  # Again, since the check takes a minute or more.
            draft.replace(output)
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _writing(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}. Name another place.") from None
