"""Each command reads its options, calls one function, and prints."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from kernelagent.cli import options as o
from kernelagent.cli.endings import conclude, exit_with, working
from kernelagent.errors import MachineError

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

        run = optimize(
            task,
            checked(JudgeSettings, precision=precision, mode=mode, baseline=baseline, timeout=timeout),
            Target(device=device, unconfined=unconfined),
            o.author(model, base_url, temperature, max_tokens, reasoning_effort, context, extra_body, replies),
            checked(Budget, attempts=attempts, max_cost=max_cost, max_minutes=max_minutes),
            run_dir,
            progress,
        )
    sys.exit(conclude(run, progress, json))


@app.command()
def check(
    task: o.TaskFile,
    candidates: Annotated[list[Path], Argument(metavar="CANDIDATE.py...", help="Each defines ModelNew.")],
    device: o.Device = "auto",
    precision: o.Precision = "strict",
    mode: o.Mode = "eval",
    baseline: o.Baseline = "both",
    timeout: o.Timeout = None,
    unconfined: o.Unconfined = False,
    json: o.Json = False,
) -> None:
    """Judge candidates written elsewhere; no LLM."""
    with working(json) as progress:
        from kernelagent.agent.check import check
        from kernelagent.agent.options import Target, checked
        from kernelagent.sandbox.settings import JudgeSettings

        settings = checked(JudgeSettings, precision=precision, mode=mode, baseline=baseline, timeout=timeout)
        target = Target(device=device, unconfined=unconfined)
        verdicts = check(task, candidates, settings, target, progress, on_verdict=progress.checked)
    exit_with(verdicts, passed=all(verdict.status == "ok" for verdict in verdicts))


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
    device: o.RunDevice = "auto",
    unconfined: o.Unconfined = False,
    json: o.Json = False,
) -> None:
    """Go on with a run. Options left out stay as they were."""
    with working(json) as progress:
        from kernelagent.agent.optimize import resume
        from kernelagent.agent.options import Target, checked
        from kernelagent.runs.catalog import find_run
        from kernelagent.runs.record import Budget

        resumed = resume(
            find_run(run),
            Target(device=device, unconfined=unconfined),
            o.author(model, base_url, temperature, max_tokens, reasoning_effort, context, extra_body, replies),
            checked(Budget, attempts=attempts, max_cost=max_cost, max_minutes=max_minutes),
            progress,
        )
    sys.exit(conclude(resumed, progress, json))


@app.command()
def replay(
    run: o.RunName,
    best: Annotated[bool, Option("--best", help="Only the best attempt.")] = False,
    new_seeds: Annotated[bool, Option("--new-seeds", help="Draw new inputs in place of the recorded ones.")] = False,
    device: o.RunDevice = "auto",
    unconfined: o.Unconfined = False,
    json: o.Json = False,
) -> None:
    """Judge the stored replies again, here; no LLM."""
    with working(json) as progress:
        from kernelagent.agent.options import Target
        from kernelagent.agent.replay import replay
        from kernelagent.runs.catalog import find_run
        from kernelagent.terminal import screen, views

        target = Target(device=device, unconfined=unconfined)
        replayed = replay(find_run(run), target, progress, only_best=best, new_seeds=new_seeds)
    views.replay(progress.screen, replayed)
    if json:
        screen.print_json(replayed)
    exit_with(replayed.attempts, passed=not replayed.changed)


@app.command()
def export(
    run: o.RunName,
    output: Annotated[Path, Option("--output", "-o", metavar="PATH", help="The file to write.")],
    format: Annotated[
        Literal["module", "plain"], Option(help="module: a drop-in for Model. plain: the bare candidate.")
    ] = "module",
    attempt: Annotated[str | None, Option(metavar="ID", help="Another attempt than the best.")] = None,
    force: Annotated[bool, Option("--force", help="Overwrite the file.")] = False,
    device: o.RunDevice = "auto",
    unconfined: o.Unconfined = False,
    json: o.Json = False,
) -> None:
    """Write the best solution as one file."""
    with working(json) as progress:
        from kernelagent.agent.evaluators import evaluator_for
        from kernelagent.agent.export import export
        from kernelagent.agent.options import Target
        from kernelagent.runs.catalog import find_run
        from kernelagent.runs.store import read_run
        from kernelagent.terminal import screen, views

        stored, target = read_run(find_run(run)), Target(device=device, unconfined=unconfined)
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


@app.command()
def runs(json: o.Json = False) -> None:
    """List the runs under ./runs, oldest first."""
    from kernelagent.runs.catalog import read_stored_runs
    from kernelagent.terminal import screen, views

    if json:
        views.listing_as_json(screen.Screen(sys.stderr), read_stored_runs())
    else:
        views.listing(screen.Screen(sys.stdout), read_stored_runs())


@app.command()
def show(
    run: o.RunName,
    attempt: Annotated[str | None, Argument(metavar="[ID]", help="Print its prompt, reply, code and feedback.")] = None,
    json: o.Json = False,
) -> None:
    """Print a run's attempts, or all of one attempt."""
    from kernelagent.runs.catalog import find_run
    from kernelagent.runs.result import result_of
    from kernelagent.runs.store import read_run
    from kernelagent.terminal import screen, views

    stored = read_run(find_run(run))
    if json:
        screen.print_json(result_of(stored) if attempt is None else stored.attempt(attempt))
    elif attempt is None:
        views.overview(screen.Screen(sys.stdout), stored)
    else:
        views.attempt(screen.Screen(sys.stdout), stored.attempt(attempt))


@app.command()
def report(
    run: o.RunName,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="PATH", help="By default, report.html in the run's folder.")
    ] = None,
    json: o.Json = False,
) -> None:
    """Write a run as one self-contained HTML page."""
    from kernelagent.runs.catalog import find_run
    from kernelagent.runs.report.page import write_report
    from kernelagent.runs.store import read_run
    from kernelagent.terminal import screen

    written = write_report(read_run(find_run(run)), output)
    if json:
        screen.print_json(written)
    else:
        screen.Screen(sys.stdout).line(f"Wrote {written.path}")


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
        from kernelagent.agent.options import Target
        from kernelagent.sandbox.settings import JudgeSettings
        from kernelagent.terminal import views

        run = demo(JudgeSettings(baseline=baseline), Target(device=device, unconfined=unconfined), run_dir, progress)
    status = conclude(run, progress, json)
    views.after_demo(progress.screen, TASK)
    sys.exit(status)
