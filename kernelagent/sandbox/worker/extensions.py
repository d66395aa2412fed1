"""Stands in for `load_inline`: loads what has been built, asks for what has not, and notes the calls into it."""

import functools
import pkgutil
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any, NoReturn

import torch
from torch.utils import cpp_extension

from kernelagent.sandbox.build import loading
from kernelagent.sandbox.build.request import BuildFailure, BuildRequest, Built
from kernelagent.sandbox.harness.fat_binaries import Compiled
from kernelagent.sandbox.harness.protocol import Assignment
from kernelagent.sandbox.languages import LANGUAGES


class Keys:
    """Names a candidate's builds alike on every start, even if it puts the time or a random word in their names."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, int]] = {}

    def of(self, request: BuildRequest) -> str:
        digest = request.model_copy(update={"name": ""}).digest
        names = self._names.setdefault(digest, {})
        return f"{digest}-{names.setdefault(request.name, len(names))}"


class Extensions:
    def __init__(
        self,
        assignment: Assignment,
        on_miss: Callable[[str, BuildRequest], NoReturn],
        in_forward: Callable[[], bool],
    ) -> None:
        self.loading = True
        """While the candidate is imported and made, it may call its extensions, but that doesn't count."""
        self.called = False
        self.called_late = False
        """A call began or ended when no forward was under way."""
        self.failure: BuildFailure | None = None
        """The first build that the candidate asked for in vain."""
        self.kernels: dict[str, Compiled] = {}
        """Those that a language's watcher has seen compiled, by name."""
        self.on_compiled: Callable[[float], None] = lambda _: None
        """Is told the seconds that each of those took."""
        self._builds, self._on_miss, self._in_forward = assignment.builds, on_miss, in_forward
        self._keys = Keys()
        self._loaded: dict[str, ModuleType | str] = {}
        vars(cpp_extension).update(load_inline=self._load_inline, load=_refuse_files)
        for language in LANGUAGES:
            if language.watcher and language.is_in(assignment.source):
                pkgutil.resolve_name(language.watcher)(self)

    def _load_inline(self, *args: Any, **kwargs: Any) -> ModuleType | str:
        request = BuildRequest.from_call(*args, **kwargs)
        key = self._keys.of(request)
        if (built := self._builds.get(key)) is None:
            self._on_miss(key, request)
        if isinstance(built, BuildFailure):
            # Raised as stock would, since the candidate may catch it and try other flags.
            self.failure = self.failure or built
            raise BuildFailed(built.message)
        if key not in self._loaded:
            self._loaded[key] = self._load(built)
        return self._loaded[key]

    def _load(self, built: Built) -> ModuleType | str:
        known = set(torch._C._dispatch_get_all_op_names())
        try:
            loaded = loading.load(built)
        except (ImportError, OSError) as error:
            message = f"The extension builds but cannot be loaded: {str(error).replace(f'{built.library}: ', '')}"
            self.failure = self.failure or BuildFailure(status="build_error", message=message)
            raise BuildFailed(message) from None
        if isinstance(loaded, ModuleType):
            self._count_members(loaded)
        for name in set(torch._C._dispatch_get_all_op_names()) - known:
            self._count_operator(name)
        return loaded

    def _count_members(self, owner: ModuleType | type) -> None:
        for name, member in list(vars(owner).items()):
            if name.startswith("__") and name != "__call__":
                continue
            if isinstance(member, BuiltinFunctionType) or type(member).__name__ == "instancemethod":
                setattr(owner, name, self.counted(member))
            elif isinstance(member, type | ModuleType):
                self._count_members(member)

    def _count_operator(self, qualified: str) -> None:
        """For extensions that register with TORCH_LIBRARY."""
        namespace, _, name = qualified.partition("::")
        name, _, overload = name.partition(".")
        packet = getattr(getattr(torch.ops, namespace), name)
        for operator in (packet, getattr(packet, overload or "default")):
            operator._op = self.counted(operator._op)

    def counted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            began_in_forward = self._in_forward()
            result = function(*args, **kwargs)
            if began_in_forward and self._in_forward():
                self.called = True
            elif not self.loading:
                self.called_late = True
            return result

        return call


class BuildFailed(RuntimeError):
    pass


def _refuse_files(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError("A candidate is one file: build with load_inline, not load.")
