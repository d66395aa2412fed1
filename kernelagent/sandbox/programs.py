"""Finds programs, and asks a compiler what it is made of, since the sandbox reads only what it is told to."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

_SYSTEM = ("/usr", "/bin", "/lib", "/lib64")


def find(name: str, *first: Path) -> Path | None:
    found = shutil.which(name, path=os.pathsep.join([*map(str, first), os.environ.get("PATH", os.defpath)]))
    return Path(found).absolute() if found else None


def output(program: Path, *arguments: str | Path) -> str:
    """With the sandbox's few variables: what CPATH and its like add is neither searched nor readable there."""
    variables = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    try:
        done = subprocess.run(
            [program, *arguments], env=variables, capture_output=True, text=True, errors="replace", timeout=60
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout + done.stderr


def part_of(compiler: Path, name: str) -> Path | None:
    """The program of this name that goes with the compiler. conda's binutils are not on the PATH under it."""
    return find(output(compiler, f"-print-prog-name={name}").strip()) or find(name)


def files_of(compiler: Path) -> list[Path]:
    """Its programs, their libraries and the folders that it searches, where those lie outside the system's.

    Not its whole prefix, which may be a home folder.
    """
    said = output(compiler, "-v", "-E", "-x", "c++", os.devnull)
    parts = [part_of(compiler, name) for name in ("cc1plus", "as", "ld", "nm", "readelf", "c++filt")]
    # What is on the PATH may be a wrapper script.
    programs = [compiler, *filter(None, [*map(find, re.findall(r"(?m)^COLLECT_GCC=(.+)", said)), *parts])]
    ldd = find("ldd")
    libraries = re.findall(r"=> (/.+) \(0x", output(ldd, *_foreign(programs))) if ldd else []
    headers = re.findall(r"(?m)^ (/.+)", said.partition("search starts here:")[2].partition("End of search")[0])
    searched = ":".join(re.findall(r"(?m)^(?:programs|libraries): =(.+)", output(compiler, "-print-search-dirs")))
    return _foreign([*programs, *map(Path, [*libraries, *headers, *searched.split(":")])])


def _foreign(paths: Iterable[Path]) -> list[Path]:
    real = {path.resolve() for path in paths if path.is_absolute() and os.path.exists(path)}  # noqa: PTH110, never raises
    return sorted(path for path in real if not any(map(path.is_relative_to, _SYSTEM)))
