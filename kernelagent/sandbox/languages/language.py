"""The seam between a kernel language and the rest: how it is asked for, seen to run and shipped."""

import re
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Language:
    name: str
    """For `--language`, and of its examples in prompts/templates/examples: NAME.py.txt and NAME_backward.py.txt."""
    kind: str
    """Of the device that it runs on."""

    # How it is asked for, in prompts/templates/sections/rules.md.jinja.
    title: str
    how_to_build: str
    """Completes "One Python file that defines ModelNew and ..."."""
    what_may_run: str
    conventions: str
    pitfalls: tuple[str, ...]
    notes: Mapping[str, float]
    """Weights for prompts/templates/notes, in place of those that the task gives. 0 leaves a note out."""

    # How it is shipped.
    compilers: str
    """What an export needs on its user's machine."""

    # How it is seen to run.
    kernel_pattern: str
    """Finds its kernels in a candidate, or in a block of a reply."""
    known_good: str
    """A candidate that is right for `x + x`. It has `{mark}` in a comment of its kernel."""
    watcher: str | None = None
    """If `load_inline` does not build it: the function, as `module:name`, that reports its launches to a worker's
    `Extensions`. It is only named, since the main process never imports torch."""

    def is_in(self, code: str) -> bool:
        return re.search(self.kernel_pattern, code) is not None
