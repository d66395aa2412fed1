"""Each command reads its options, calls one function, and prints."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from kernelagent.cli import batches, records
from kernelagent.cli import options as o
from kernelagent.cli.endings import conclude, exit_with, require_linux, working
from kernelagent.errors import MachineError, UsageError

app = Typer(
    help="Turns a PyTorch module into a faster one with LLM-written CUDA, and checks that it is right.",
    epilog="To see it work, with no key: kernelagent demo",
    no_args_is_help=True,
    add_completion=False,
    # Plain help starts sooner, and a plain traceback shows no local variable, such as a key.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


@app.command()
def optimize(
    task: o.TaskFile,
    model: o.Model = None,
    base_url: o.BaseUrl = None,
    temperature: o.Temperature = None,
    max_tokens: o.MaxTokens = None,
    reasoning_effort: o.Effort = None,
    context: o.Context = None,
    extra_body: o.ExtraBody = None,
    replies: o.Replies = None,
    attempts: o.Attempts = None,
    max_cost: o.MaxCost = None,
    max_minutes: o.MaxMinutes = None,
    device: o.Device = "auto",
    precision: o.Precision = "strict",
    mode: o.Mode = "eval",
    baseline: o.Baseline = "both",
    timeout: o.Timeout = None,
    unconfined: o.Unconfined = False,
    run_dir: o.RunDir = None,
    json: o.Json = False,
) -> None:
    """Search, and keep the fastest correct candidate."""
    with working(json) as progress:
        from kernelagent.agent.optimize import optimize
        from kernelagent.agent.options import Target, checked
        from kernelagent.runs.record import Budget
        from kernelagent.sandbox.settings import JudgeSettings

        target = Target(device=device, unconfined=unconfined)
        author = o.author(model, base_url, temperature, max_tokens, reasoning_effort, context, extra_body, replies)
        run = optimize(
            task,
            checked(JudgeSettings, precision=precision, mode=mode, baseline=baseline, timeout=timeout),
            target,
            author,
            checked(Budget, attempts=attempts, max_cost=max_cost, max_minutes=max_minutes),
            run_dir,
            progress,
        )
    sys.exit(conclude(run, target, author, progress, json))


@app.command()
def check(
    task: Annotated[Path, Argument(metavar="TASK.py", help="A task, or a folder of tasks.")],
    candidates: Annotated[
        list[Path],
        Argument(
            metavar="CANDIDATE.py...",
            help="Each defines ModelNew. For a folder of tasks, a folder of them in KernelBench's naming.",
        ),
    ],
    device: o.Devices = "auto",
    ray: o.Ray = None,
    precision: o.Precision = "strict",
    mode: o.Mode = "eval",
    baseline: o.Baseline = "both",
    timeout: o.Timeout = None,
    unconfined: o.Unconfined = False,
    json: o.Json = False,
) -> None:
    """Judge candidates written elsewhere; no LLM."""
    require_linux()
    from kernelagent.agent.check import check
    from kernelagent.agent.options import Target, checked
    from kernelagent.sandbox.settings import JudgeSettings

    settings = checked(JudgeSettings, precision=precision, mode=mode, baseline=baseline, timeout=timeout)
    target = Target(device=device, ray=ray, unconfined=unconfined)
    if task.is_dir():
        batches.check(task, candidates, settings, target, json)
    with working(json) as progress:
        verdicts = check(task, candidates, settings, target, progress, on_verdict=progress.checked)
    exit_with(verdicts, passed=all(verdict.status == "ok" for verdict in verdicts))


app.command()(batches.batch)


@app.command()
def resume(
    run: o.RunName,
    model: o.Model = None,
    base_url: o.BaseUrl = None,
    temperature: o.Temperature = None,
    max_tokens: o.MaxTokens = None,
    reasoning_effort: o.Effort = None,
    context: o.Context = None,
    extra_body: o.ExtraBody = None,
    replies: o.Replies = None,
    attempts: o.Attempts = None,
    max_cost: o.MaxCost = None,
    max_minutes: o.MaxMinutes = None,
    task_cost: o.TaskCost = None,
    task_minutes: o.TaskMinutes = None,
    max_requests: o.MaxRequests = None,
    device: o.RunDevices = "auto",
    ray: o.Ray = None,
    unconfined: o.Unconfined = False,
    json: o.Json = False,
) -> None:
    """Go on with a run or a batch. Options left out stay as they were."""
    require_linux()
    from kernelagent.agent.optimize import resume
    from kernelagent.agent.options import Target, checked
    from kernelagent.runs.batch.store import is_batch
    from kernelagent.runs.catalog import find_run
    from kernelagent.runs.record import Budget

    path, target = find_run(run), Target(device=device, ray=ray, unconfined=unconfined)
    author = o.author(model, base_url, temperature, max_tokens, reasoning_effort, context, extra_body, replies)
    if is_batch(path):
        limits = o.limits(attempts, max_cost, max_minutes, task_cost, task_minutes, max_requests)
        batches.resume(path, target, author, limits, json)
    if {task_cost, task_minutes, max_requests} != {None}:
        raise UsageError(f"--task-cost, --task-minutes and --max-requests are for a batch, and {path} is a single run.")
    with working(json) as progress:
        budget = checked(Budget, attempts=attempts, max_cost=max_cost, max_minutes=max_minutes)
        resumed = resume(path, target, author, budget, progress)
    sys.exit(conclude(resumed, target, author, progress, json))


@app.command()
def replay(
    run: o.RunName,
    best: Annotated[bool, Option("--best", help="Only the best attempt.")] = False,
    new_seeds: Annotated[bool, Option("--new-seeds", help="Draw new inputs in place of the recorded ones.")] = False,
    device: o.RunDevices = "auto",
    ray: o.Ray = None,
    unconfined: o.Unconfined = False,
    json: o.Json = False,
) -> None:
    """Judge the stored replies again, here; no LLM."""
    require_linux()
    from kernelagent.agent.options import Target
    from kernelagent.agent.replay import replay
    from kernelagent.runs.batch.store import is_batch
    from kernelagent.runs.catalog import find_run
    from kernelagent.terminal import screen, views

    path, target = find_run(run), Target(device=device, ray=ray, unconfined=unconfined)
    if is_batch(path):
        batches.replay(path, target, json, only_best=best, new_seeds=new_seeds)
    with working(json) as progress:
        replayed = replay(path, target, progress, only_best=best, new_seeds=new_seeds)
    views.replay(progress.screen, replayed)
    if json:
        screen.print_json(replayed)
    exit_with(replayed.attempts, passed=not replayed.changed)


@app.command()
def export(
    run: o.RunName,
    output: Annotated[Path, Option("--output", "-o", metavar="PATH", help="The file; for a batch, a folder.")],
    format: Annotated[
        Literal["module", "plain"], Option(help="module: a drop-in for Model. plain: the bare candidate.")
    ] = "module",
    attempt: Annotated[str | None, Option(metavar="ID", help="Another attempt than the best.")] = None,
    force: Annotated[bool, Option("--force", help="Overwrite the file.")] = False,
    device: o.RunDevices = "auto",
    ray: o.Ray = None,
    unconfined: o.Unconfined = False,
    json: o.Json = False,
) -> None:
    """Write the best solution as one file; for a batch, one for each task."""
    require_linux()
    from kernelagent.agent.evaluators import evaluator_for
    from kernelagent.agent.export import export
    from kernelagent.agent.options import Target
    from kernelagent.runs.batch.store import is_batch
    from kernelagent.runs.catalog import find_run
    from kernelagent.runs.store import read_run
    from kernelagent.terminal import screen, views

    path, target = find_run(run), Target(device=device, ray=ray, unconfined=unconfined)
    if is_batch(path):
        if attempt is not None:
            raise UsageError(f"--attempt is for a single run. Export one of those under {path / 'tasks'}.")
        batches.export(path, output, target, json, format=format, force=force)
    with working(json) as progress:
        stored = read_run(path)
        progress.stage("Building the export as its user will, and checking it")
        exported = export(
            stored,
            output,
            format=format,
            attempt=attempt,
            force=force,
            open_evaluator=lambda: evaluator_for(stored, target),
        )
    views.exported(progress.screen, exported)
    if json:
        screen.print_json(exported)


for command in (records.runs, records.show, records.report):
    app.command()(command)


@app.command()
def doctor(json: o.Json = False) -> None:
    """Say what this machine has and lacks."""
    with working(json) as progress:
        from kernelagent.agent.doctor import diagnose
        from kernelagent.terminal import screen, views

        diagnosis = diagnose()
    views.diagnosis(progress.screen, diagnosis)
    if json:
        screen.print_json(diagnosis)
    sys.exit(0 if diagnosis.ready else MachineError.exit_code)


@app.command()
def demo(
    device: o.Device = "auto",
    baseline: o.Baseline = "eager",
    unconfined: o.Unconfined = False,
    run_dir: o.RunDir = None,
    json: o.Json = False,
) -> None:
    """Run the real loop on stored replies; no key needed."""
    with working(json) as progress:
        from kernelagent.agent.demo import TASK, demo
        from kernelagent.agent.options import Author, Target
        from kernelagent.sandbox.settings import JudgeSettings
        from kernelagent.terminal import views

        target = Target(device=device, unconfined=unconfined)
        run = demo(JudgeSettings(baseline=baseline), target, run_dir, progress)
    status = conclude(run, target, Author(), progress, json)
    views.after_demo(progress.screen, TASK)
    sys.exit(status)
