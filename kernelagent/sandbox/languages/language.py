"""The seam between a kernel language and the rest: how it is asked for, built, and seen to run."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelagent.sandbox.build.builder import Builder
from kernelagent.sandbox.isolation.processes.warm import Warm


@dataclass(frozen=True)
class Language:
    """What imports torch is named as `module:name`, since the main process never imports it."""

    kind: str
    """Of the device that it runs on."""

    # How it is asked for, in prompts/templates/sections/rules.md.jinja.
    title: str
    how_to_build: str
    """Completes "One Python file that defines ModelNew and ..."."""
    what_may_run: str
    conventions: str
    pitfalls: tuple[str, ...]
    example: str
    """A file in prompts/templates."""
    kernel_pattern: str
    """Finds the code blocks of a reply that hold its kernels."""

    # How it is built, and seen to run.
    known_good: str
    """A candidate that is right for `x + x`. It has `{mark}` in a comment of its kernel."""
    builder: Callable[[Warm, str | None, Path], Builder]
    """Checks for the compilers, and builds ahead of a candidate's turn on the device."""
    probe: str
    """The confined process that learns what a candidate will build."""
    watcher: str
    """The class that hands a candidate its builds in a worker, and notes the calls into them."""

    def watch(self, *arguments: Any) -> Any:
        return pkgutil.resolve_name(self.watcher)(*arguments)
