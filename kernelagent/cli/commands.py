"""The commands and their arguments, in the order of the help. `running` and `reading` do their work."""

import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

from typer import Argument, Exit, Option, Typer

from kernelagent import __version__
from kernelagent.cli import options as o
from kernelagent.cli.endings import ending
from kernelagent.errors import MachineError

RunName = Annotated[str, Argument(metavar="RUN", help="A run's folder, the start of its name under ./runs, or latest.")]
Patterns = list[str] | None
Export = Annotated[Path | None, Option("--output", "-o", metavar="FILE.py", help="Where a model's export goes.")]
Force = Annotated[bool, Option("--force", help="Overwrite the file.")]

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


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kernelagent {__version__}")
        raise Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version, and exit.")
    ] = False,
) -> None:
    pass


def _command(module: Literal["running", "reading"], *groups: type) -> Callable[[Callable[..., None]], None]:
    """Declares a command with its own parameters, those of the `groups`, and `--json`.

    It calls the function of its name in `module`, which is imported only then, so that `--help` need not wait for it.
    """

    def register(declared: Callable[..., None]) -> None:
        def command(**arguments: Any) -> None:
            with ending():  # Or typer would take a Ctrl-C before its note is shown.
                if module == "running" and sys.platform != "linux":
                    raise MachineError(
                        "Candidates can be run on Linux only. On Windows use WSL 2; on a Mac, a Linux machine."
                    )
                sys.exit(getattr(import_module(f"kernelagent.cli.{module}"), declared.__name__)(**arguments))

        parameters = [*inspect.signature(declared).parameters.values()] + [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=getattr(group, name), annotation=annotation)
            for group in (*groups, o.Json)
            for name, annotation in get_type_hints(group, include_extras=True).items()
        ]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        app.command(declared.__name__, help=declared.__doc__)(command)

    return register


@_command("running", o.Author, o.Steering, o.Budget, o.BatchBudget, o.Accuracy, o.Devices, o.RunDir)
def accelerate(
    workload: Annotated[Path, Argument(metavar="WORKLOAD.py", help="Defines get_model() and run(model).")],
    output: Export = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the baseline, the blocks and the most to gain.")] = False,
    force: Force = False,
) -> None:
    """Speed up a whole model, and write one export for it."""


@_command(
    "running", o.Author, o.Steering, o.StartFrom, o.Budget, o.Samples, o.Judging, o.Tensors, o.OneDevice, o.RunDir
)
def optimize(
    task: Annotated[Path, Argument(metavar="TASK.py", help="Defines Model and get_inputs; or a definition.json.")],
    dry_run: Annotated[bool, Option("--dry-run", help="Profile the task, print what would be sent, and stop.")] = False,
) -> None:
    """Search, and keep the fastest correct candidate."""


@_command("running", o.Judging, o.Tensors, o.Devices)
def check(
    task: Annotated[Path, Argument(metavar="TASK.py", help="A task, or a folder of tasks.")],
    candidates: Annotated[
        list[Path],
        Argument(
            metavar="CANDIDATE.py...",
            help="Each defines ModelNew. For a folder of tasks, a folder of them in KernelBench's naming.",
        ),
    ],
) -> None:
    """Judge candidates written elsewhere; no LLM."""


@_command("running", o.Author, o.Steering, o.Budget, o.BatchBudget, o.Samples, o.Judging, o.Devices, o.RunDir)
def batch(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Searched for tasks, with the folders inside.")],
    include: Annotated[Patterns, Option(metavar="PATTERN", help="Only tasks that fit, such as level1 or 19_*.")] = None,
    exclude: Annotated[Patterns, Option(metavar="PATTERN", help="Leave out tasks that fit. Both may repeat.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only qualify and profile the tasks; no LLM.")] = False,
) -> None:
    """Optimize every task under the folders."""


@_command("running", o.Author, o.Steering, o.StartFrom, o.Budget, o.BatchBudget, o.Tensors, o.StoredDevices, o.Workload)
def resume(run: RunName, output: Export = None) -> None:
    """Go on with a run or a batch. Options left out stay as they were."""


@_command("running", o.Tensors, o.StoredDevices)
def replay(
    run: RunName,
    best: Annotated[bool, Option("--best", help="Only the best attempt.")] = False,
    new_seeds: Annotated[bool, Option("--new-seeds", help="Draw new inputs in place of the recorded ones.")] = False,
) -> None:
    """Judge the stored replies again, here; no LLM."""


@_command("running", o.Tensors, o.StoredDevices, o.Workload)
def export(
    run: RunName,
    output: Annotated[Path, Option("--output", "-o", metavar="PATH", help="The file; for a batch, a folder.")],
    format: Annotated[
        Literal["module", "wheel", "plain"],
        Option(help="module: a drop-in for Model. wheel: that, built, for -o DIR/NAME. plain: the bare candidate."),
    ] = "module",
    attempt: Annotated[str | None, Option(metavar="ID", help="Another attempt than the best.")] = None,
    force: Force = False,
) -> None:
    """Write the best solution as one file; for a batch, one for each task."""


@_command("reading")
def runs() -> None:
    """List the runs and batches under ./runs, oldest first."""


@_command("reading")
def show(
    run: RunName,
    attempt: Annotated[
        str | None,
        Argument(metavar="[ID]", help="Print its prompt, reply, code and feedback. For a batch, a task's name."),
    ] = None,
) -> None:
    """Print a run's attempts, all of one attempt, or a batch's summary."""


@_command("reading")
def report(
    run: RunName,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="PATH",
            help="By default, report.html in the run's folder. A .csv gets a batch's summary.",
        ),
    ] = None,
) -> None:
    """Write a run or a batch as one self-contained HTML page."""


@_command("running")
def doctor() -> None:
    """Say what this machine has and lacks."""


@_command("reading")
def skill() -> None:
    """Print a skill file that teaches a coding agent to use the judge."""


@_command("running", o.OneDevice, o.Baseline, o.RunDir)
def demo() -> None:
    """Run the real loop on stored replies; no key needed."""
