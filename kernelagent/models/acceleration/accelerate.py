"""Surveys a workload, searches its blocks as a batch, tries the winners in it, and writes one export."""

from contextlib import nullcontext
from pathlib import Path

from kernelagent.agent import optimize
from kernelagent.agent.authors import open_authors
from kernelagent.agent.observer import Observer
from kernelagent.agent.options import Options, Target
from kernelagent.errors import KernelAgentError, UsageError
from kernelagent.export import writing
from kernelagent.export.wheel import build_wheel, wheel_path
from kernelagent.models.acceleration import locating
from kernelagent.models.acceleration.kernels import checked_kernels
from kernelagent.models.acceleration.locating import Remembered
from kernelagent.models.acceleration.runners import Runners
from kernelagent.models.acceleration.survey import survey
from kernelagent.models.acceleration.trial import Trial
from kernelagent.runs import wording
from kernelagent.runs.batch import workload as stored
from kernelagent.runs.batch.record import Batch
from kernelagent.runs.batch.result import batch_result
from kernelagent.runs.batch.store import BATCH, open_batch
from kernelagent.runs.batch.workload import Accelerated
from kernelagent.runs.catalog import new_folder
from kernelagent.runs.folder import Folder
from kernelagent.sandbox.devices import gpus
from kernelagent.schema.workload import Outcome, Survey

REPLIES = 24
"""For all the blocks together, unless --attempts says otherwise."""


def accelerate(file: Path, output: Path | None, options: Options, observer: Observer, *, force: bool) -> Accelerated:
    _refuse_early(output, options, observer, force=force)
    gpu = _gpu(options.target)
    observer.stage(f"Running {file.name} once")
    workload = locating.first_run(file, options.settings.baseline, gpu)
    gpu = gpu if workload.kind == "cuda" else None
    with Runners(workload, gpu, confined=not options.target.unconfined) as runners:
        found, tasks = survey(workload, runners, gpu.name if gpu else "the CPU", options.settings.precision, observer)
    observer.surveyed(found)
    if options.dry_run or not tasks:
        return stored.surveyed(found)
    known = Remembered(workload=workload, output=output and output.absolute(), force=force)
    locating.remember(found, known)
    options = options.model_copy(deep=True)
    options.run_dir = options.run_dir or new_folder(file.stem)
    options.target.device = options.target.device if gpu else "cpu"
    options.settings.backward = workload.trains
    if "attempts" not in options.limits.model_fields_set:
        options.limits.attempts = REPLIES
    batch = optimize.optimize_batch(tasks, options, observer, {stored.SURVEY: found})
    return _conclude(batch, found, known, options.target, observer)


def resume(
    batch: Batch, found: Survey, file: Path | None, output: Path | None, options: Options, observer: Observer
) -> Accelerated:
    """`file` and `output` replace those that this machine remembers."""
    if output:
        _require_vacant(output, batch)
    resumed = optimize.resume(batch.folder, options, observer)
    assert isinstance(resumed, Batch)
    if resumed.manifest.stop == "waiting" and not (file or output):
        return stored.accelerated(resumed, found)
    known = _located(resumed, found, file, options.target, observer)
    known.output = output.absolute() if output else known.output
    locating.remember(found, known)
    return _conclude(resumed, found, known, options.target, observer)


def export(
    batch: Batch,
    found: Survey,
    file: Path | None,
    output: Path,
    target: Target,
    observer: Observer,
    *,
    format: writing.Format,
    force: bool,
) -> Accelerated:
    """Checks and measures the winners again, here."""
    _require_vacant(output, batch, format, force=force)
    known = _located(batch, found, file, target, observer).model_copy(update={"output": output, "force": force})
    return _try_winners(batch, found, known, target, observer, format)


def _refuse_early(output: Path | None, options: Options, observer: Observer, *, force: bool) -> None:
    """A survey takes minutes."""
    if output:
        _require_vacant(output, None, force=force)
    if options.run_dir and not options.dry_run:
        BATCH.require_vacant(options.run_dir)
    is_asked = not (options.dry_run or options.author.replies)
    with open_authors(options.author, observer) if is_asked else nullcontext():
        pass


def _gpu(target: Target) -> gpus.Gpu | None:
    """The workload runs on the first of the devices, and on this machine."""
    return gpus.choose("auto" if target.ray and target.device != "cpu" else gpus.choose_several(target.device)[0])


def _located(batch: Batch, found: Survey, file: Path | None, target: Target, observer: Observer) -> Remembered:
    known = locating.recall(found)
    if file:
        observer.stage(f"Running {file.name} once")
        workload = locating.first_run(file, "eager", _gpu(target) if batch.manifest.kind == "cuda" else None)
        known = Remembered(workload=workload, output=known.output if known else None)
    if known is None:
        raise locating.unknown(found)
    if known.workload.kind != batch.manifest.kind:
        raise UsageError(f"These kernels are for {batch.manifest.kind}, and the model is on {known.workload.kind}.")
    return known


def _conclude(batch: Batch, found: Survey, known: Remembered, target: Target, observer: Observer) -> Accelerated:
    if batch.manifest.stop == "waiting":
        return stored.accelerated(batch, found)
    result = stored.accelerated(batch, found)
    if result.time_ms is not None and not (result.export and known.output and not known.output.exists()):
        return result
    try:
        return _try_winners(batch, found, known, target, observer)
    except (KernelAgentError, KeyboardInterrupt) as error:
        error.add_note(f"The search is stored. To go on: {wording.command('resume', batch.folder, *target.flags)}")
        raise


def _try_winners(
    batch: Batch,
    found: Survey,
    known: Remembered,
    target: Target,
    observer: Observer,
    format: writing.Format = "module",
) -> Accelerated:
    with open_batch(batch.folder):
        tasks, folder, output = batch_result(batch).tasks, Folder(batch.folder), known.output
        observer.stage("Building and checking the winners' exports")
        kernels, rejected = checked_kernels(batch, tasks, target)
        outcome, source = Outcome(rejected={}, baseline=found.baseline, usage=found.baseline.lines), ""
        if kernels:
            gpu = _gpu(target) if known.workload.kind == "cuda" else None
            with Runners(known.workload, gpu, confined=not target.unconfined) as runners:
                trial = Trial(found, kernels, runners, output.stem if output else "fast")
                outcome = trial.run(observer)
            source = trial.source(trial.kept, outcome.patched) if outcome.patched else ""
        outcome.attempts, outcome.rejected = stored.best_attempts(tasks), rejected | outcome.rejected
        replaces = known.force or bool(output and _is_ours(output, batch))
        folder.write(stored.EXPORT, source) if source else folder.remove(stored.EXPORT)
        folder.write(stored.OUTCOME, outcome)
    result = stored.accelerated(batch, found)
    if source and output:
        libraries = {path: x for task in trial.kept for path, x in kernels[task].libraries.items()}
        result.export = wheel_path(output) if format == "wheel" else output
        content = build_wheel(output.name, source, libraries) if format == "wheel" else source.encode()
        writing.write(result.export, content, replaces)
    return result


def _require_vacant(
    output: Path, batch: Batch | None, format: writing.Format = "module", *, force: bool = False
) -> None:
    writing.require_vacant(output, format, force or bool(batch and _is_ours(output, batch)))
    if format == "module" and not (output.suffix == ".py" and output.stem.isidentifier()):
        raise UsageError(f"Python could not import {output}. Name a file such as fast.py.")


def _is_ours(output: Path, batch: Batch) -> bool:
    """An earlier export of this run, as it was written."""
    earlier = Folder(batch.folder).text(stored.EXPORT)
    return earlier is not None and output.is_file() and output.read_bytes() == earlier.encode()
