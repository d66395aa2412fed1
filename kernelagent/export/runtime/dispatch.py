"""Decides, call by call, between the candidate and the reference."""

import warnings
from typing import Any

import torch

from kernelagent.export.runtime.facts import Unverified
from kernelagent.export.runtime.session import Session
from kernelagent.export.runtime.shortcut import ONE_AT_A_TIME, Shortcut, no_shortcut
from kernelagent.export.runtime.state import Blueprint


class Dispatch:
    """What one model keeps for as long as it lives. It can be copied and pickled."""

    def __init__(self, blueprint: Blueprint, arguments: Any = None, objection: str | None = None) -> None:
        self.blueprint, self.objection = blueprint, objection
        self.arguments = arguments
        """The constructor's; None for the task's own."""
        self.extensions: dict[str, Any] = {}
        self.warned = False
        self.forget()

    def forget(self) -> None:
        self.session: Session | None = None
        self.shortcut: Shortcut = no_shortcut
        self.detours: tuple[object, ...] = ()
        """If any is true, `Module.__call__` has more to do than to call `forward`."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"session": None, "shortcut": no_shortcut, "detours": (), "extensions": {}}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The candidate's output; `NotImplemented` if the reference has to take this call."""
        if (output := self.shortcut(model, args, kwargs)) is not NotImplemented:
            return output
        with ONE_AT_A_TIME:
            try:
                # Before the model is looked over, since that would be traced too.
                if _is_traced():
                    raise Unverified("it is being traced")
                return self._session_of(model).call(args, kwargs)
            except Unverified as reason:
                where = f" in a patched {type(model).__name__}" if hasattr(model, "_exported_original") else ""
                if model.raise_on_fallback:
                    raise Unverified(f"ModelNew would fall back to the PyTorch reference{where}: {reason}.") from None
                if not self.warned:
                    self.warned = True
                    warnings.warn(f"ModelNew falls back to the PyTorch reference{where}: {reason}.", stacklevel=7)
                return NotImplemented
            finally:
                self.shortcut = self.session.shortcut if self.session else no_shortcut

    def _session_of(self, model: Any) -> Session:
        session = self.session
        if session is None or session.model is not model or not session.watch.unchanged():
            self.forget()
            session = self.session = Session(model, self)
            self.detours = model._exported_detours()
        return session


def _is_traced() -> bool:
    """By TorchScript, by `make_fx` or with fake tensors. None of them would see what an extension does."""
    if torch._C._is_tracing() or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch):
        return True
    modes = torch._C._TorchDispatchModeKey
    return torch._C._len_torch_dispatch_stack() > 0 and any(
        torch._C._get_dispatch_mode(mode) is not None for mode in (modes.PROXY, modes.FAKE, modes.FUNCTIONAL)
    )
