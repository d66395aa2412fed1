"""The folder and the name of a built library."""

import re
import sysconfig
from pathlib import Path
from typing import Any

import torch

from kernelagent.export.runtime.digests import digest


def variant(candidate: str, capability: tuple[int, ...]) -> str:
    """All that a built library depends on."""
    parts = [sysconfig.get_config_var("SOABI"), f"torch{torch.__version__}", "".join(map(str, capability)) or "cpu"]
    if "=native" in candidate:
        parts.append(digest(re.findall(r"(?m)^(?:flags|Features).*", Path("/proc/cpuinfo").read_text())[:1]))
    return "-".join(parts)


def renamed(candidate: str, options: dict[str, Any]) -> dict[str, Any]:
    """`load_inline`'s arguments, with a name that no other extension has."""
    name, sources = options["name"], {}
    for key in ("cpp_sources", "cuda_sources"):
        text = "\n".join(given) if isinstance(given := options.get(key) or "", list) else given
        text = re.sub(rf"(PYBIND11_MODULE\s*\(\s*){re.escape(name)}\b", r"\1TORCH_EXTENSION_NAME", text)
        sources[key] = re.sub(r"(TORCH_LIBRARY\w*\(\s*)TORCH_EXTENSION_NAME", rf"\g<1>{name}", text)
    flags = [" ".join(options.get(key) or []).split() for key in ("extra_cflags", "extra_cuda_cflags")]
    return options | sources | {"name": f"extension_{digest(candidate, sources, flags)}"}
