"""Turns a PyTorch module into a faster one that its user can trust."""

from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = ["KernelAgentError", "Result", "Verdict", "accelerate", "capture", "check", "hotspots", "optimize"]

if TYPE_CHECKING:
    from kernelagent.api import KernelAgentError, Result, Verdict, accelerate, check, optimize
    from kernelagent.models.capture import capture
    from kernelagent.models.hotspots import hotspots
else:

    def __getattr__(name: str) -> object:
        """Imported on first use: `--help` and every sandboxed process pass through this file."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import importlib

        home = f"models.{name}" if name in ("capture", "hotspots") else "api"
        return getattr(importlib.import_module(f"kernelagent.{home}"), name)

    def __dir__() -> list[str]:
        return __all__
