"""What to do when a task fails for want of a package or a file."""

import sys
from pathlib import Path

from kernelagent.tasks.files import DATA_SUFFIXES


def what_is_missing(error: BaseException) -> str | None:
    """Advice for an error that the task raised, or for one that led to it."""
    chain: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in chain:
        chain.append(cause)
        cause = cause.__cause__ or cause.__context__
    return next(filter(None, map(_advice, chain)), None)


def _advice(error: BaseException) -> str | None:
    if isinstance(error, ImportError) and error.name:
        return _package_advice(error, error.name.partition(".")[0])
    if isinstance(error, ImportError) and "relative import" in str(error):
        return "A task is not part of a package. Import what lies beside it by name: `from blocks import Block`."
    if isinstance(error, FileNotFoundError | PermissionError) and isinstance(error.filename, str):
        name = Path(error.filename).name
        if name.endswith(DATA_SUFFIXES):
            return (
                f"To read {name} in the sandbox, put it beside the task, and name it in the task's own file: "
                f'Path(__file__).parent / "{name}". A link that leads out of the folder is not followed: copy the file.'
            )
        return f"The sandbox cannot read {name}. Give a checkpoint with --weights, and real inputs with --inputs."
    return None


def _package_advice(error: ImportError, package: str) -> str | None:
    if isinstance(error, ModuleNotFoundError) and package not in sys.modules:
        return (
            f"The package `{package}` is missing. Install it into the Python environment that runs kernelagent "
            "(`pip install -e FOLDER` for one of your own), or put its source beside the task."
        )
    module = sys.modules.get(package)
    if version := getattr(module, "__dict__", {}).get("__version__"):
        return f"`{package}` is at version {version} here. Install the version that the task was written for."
    return None
