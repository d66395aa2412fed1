"""Landlock ABI 1 (Linux 5.13 to 5.18) refuses every rename from one folder to another, as if they were two disks.

Triton's cache and much other Python code rename that way, so in a confined process the file is copied instead.
"""

import errno
import os
import shutil
from pathlib import Path
from typing import Any

_rename = os.rename


def copy_between_folders() -> None:
    os.rename = os.replace = _replace


def _replace(src: Any, dst: Any, **folders: Any) -> None:
    try:
        _rename(src, dst, **folders)
    except OSError as error:
        if error.errno != errno.EXDEV or folders:
            raise
        source, target = Path(os.fsdecode(src)), Path(os.fsdecode(dst))
        # The last step is still a rename, so nobody sees half of the file.
        draft = target.with_name(f".draft-{os.urandom(8).hex()}")
        if source.is_dir() and not source.is_symlink():
            shutil.copytree(source, draft, symlinks=True)
            _rename(draft, target)
            shutil.rmtree(source)
        else:
            shutil.copy(source, draft, follow_symlinks=False)
            _rename(draft, target)
            source.unlink()
