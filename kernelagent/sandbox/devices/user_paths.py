"""The main process's look at the files of the user's own tensors. Only a judge opens them."""

import os
from pathlib import Path

from kernelagent.errors import UsageError
from kernelagent.sandbox.isolation.confinement import paths
from kernelagent.sandbox.isolation.confinement.landlock import LIST
from kernelagent.sandbox.isolation.confinement.policy import Policy
from kernelagent.sandbox.toolchain import find_toolchain
from kernelagent.schema.settings import UserData


def located(data: UserData) -> UserData:
    """With links resolved, as the sandbox needs them."""
    if data.prefix and not data.weights:
        raise UsageError("--weights-prefix was given without --weights.")
    return UserData(
        weights=_located(data.weights, "--weights"), prefix=data.prefix, inputs=_located(data.inputs, "--inputs")
    )


def _located(given: Path | None, option: str) -> Path | None:
    if given is None:
        return None
    path = Path(os.path.realpath(given.expanduser()))
    if path.is_dir():
        raise UsageError(f"{option} takes a file, and {given} is a folder. Of a sharded checkpoint, pass one shard.")
    if not path.is_file() or not os.access(path, os.R_OK):
        raise UsageError(f"{option}: {given} does not exist, or is no file that you can read.")
    for folder, access in paths.rules(Policy(read=find_toolchain().readable), Path(os.devnull)):
        if access != LIST and path.is_relative_to(folder.resolve()):
            raise UsageError(
                f"{option}: {given} lies in {folder}, which candidates may read as part of the system, a compiler or a "
                "Python package. Copy it to another folder, so that it stays private."
            )
    return path
