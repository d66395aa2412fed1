"""Turns a PyTorch module into a faster one that its user can trust."""

from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = ["KernelAgentError", "Result", "Verdict", "check", "optimize"]

if TYPE_CHECKING:
    from kernelagent.api import KernelAgentError, Result, Verdict, check, optimize
else:

    def __getattr__(name: str) -> object:
        """Imported on first use: `--help` and every sandboxed process pass through this file."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from kernelagent import api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return __all__
