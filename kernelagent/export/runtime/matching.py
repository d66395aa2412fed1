"""Is a module of the user's the one that was verified, or does it only look like it?"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from kernelagent.export.digests import source_digest
from kernelagent.export.runtime.attributes import own_attributes
from kernelagent.export.runtime.calls import briefly
from kernelagent.export.runtime.likeness import alike
from kernelagent.export.runtime.program import Program
from kernelagent.export.runtime.reads import Reads, read_at_listed_sizes
from kernelagent.export.runtime.roles import Role, verified_model
from kernelagent.sandbox.harness.weights import gather
from kernelagent.sandbox.judge.qualify.sources import imported_sources

Keys = list[tuple[str, str]]
"""Each is a submodule's name and an attribute's."""


class _Unset:
    pass


def original_class(module: nn.Module) -> Any:
    """From before any export patched it."""
    return vars(type(module)).get("_exported_original", type(module))


def class_difference(kind: type, verified: type) -> str | None:
    """A class from a notebook or from beside the task is another object here, so its code is compared."""
    if kind is verified:
        return None
    if kind.__name__ != verified.__name__:
        return f"is a {kind.__name__}, not a {verified.__name__}"
    unshared = set(kind.__mro__) ^ set(verified.__mro__)
    for name in sorted({name for base in unshared for name in vars(base)}):
        theirs, ours = (inspect.getattr_static(each, name, _Unset()) for each in (kind, verified))
        matters = name == "__call__" or not name.startswith(("__", "_abc_"))
        if matters and not alike(theirs, ours):
            return f"is another {kind.__name__} than the verified one: its {name} differs"
    return None


class Matcher:
    def __init__(self, program: Program) -> None:
        self._program, self.model = program, verified_model(program)
        self.probed: dict[object, Reads | None] = {}
        """What recent calls read, by their outlines. One layer's probe serves all."""
        for module in self.model.modules():  # Only their shapes matter, and a matcher is kept.
            for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                module._parameters[name] = nn.Parameter(weight.to("meta"), requires_grad=False)

    def difference(self, module: nn.Module, role: Role) -> str | None:
        """For a module whose class is the role's."""
        verified = self.model.get_submodule(role.child)
        theirs, ours = (dict(each.named_modules(remove_duplicate=False)) for each in (module, verified))
        if list(theirs) != list(ours):
            return (
                f"its submodules are {', '.join(list(theirs)[1:]) or 'none'}, not {', '.join(list(ours)[1:]) or 'none'}"
            )
        for name in ours:
            if name and (difference := class_difference(original_class(theirs[name]), type(ours[name]))):
                return f"its {name} {difference}"
        keys = self.setting_keys(module, role.child)
        return self.weights_difference(module, role.child) or self.settings_difference(module, role.child, keys)

    def weights_difference(self, module: nn.Module, child: str) -> str | None:
        """Dtypes and devices are left to each call, since `to` may follow."""
        (stored, loose), (own_stored, own_loose) = gather(module), gather(self.model.get_submodule(child))
        if odd := sorted(stored.keys() ^ own_stored.keys()):
            return f"its weights differ in {', '.join(odd)}"
        places = {x.data_ptr() for x in stored.values() if x.layout == torch.strided}  # An RNN lists its weights again.
        for name, own in (own_stored | own_loose).items():
            tensor = (stored | loose).get(name)
            if tensor is None or tensor.shape != own.shape:
                return f"its {name} has shape {tensor if tensor is None else list(tensor.shape)}, not {list(own.shape)}"
            # No checkpoint holds these, so a candidate may work them out for itself, as it may rotary frequencies.
            if name in own_loose and tensor.data_ptr() not in places and not _same_values(tensor, own):
                return f"its {name} has other values than the verified one"
        return None

    def settings_difference(self, module: nn.Module, child: str, keys: Keys) -> str | None:
        """As far as the listed sizes show."""
        unlike = self.unlike(module, child, keys)
        return self.read_difference(module, child, unlike, self._reads) if unlike else None

    def setting_keys(self, module: nn.Module, child: str) -> Keys:
        return [
            (path, name)
            for path, ours in self.model.get_submodule(child).named_modules(remove_duplicate=False)
            for name in sorted(own_attributes(ours) | own_attributes(module.get_submodule(path)))
        ]

    def unlike(self, module: nn.Module, child: str, keys: Keys) -> Keys:
        """Those that differ from the verified ones, and so must not be read. Tensors are compared as weights."""
        found = []
        for path, name in keys:
            theirs, ours = self._pair(module, child, path, name)
            if (isinstance(ours, Tensor) and isinstance(theirs, Tensor)) or alike(theirs, ours):
                continue
            if not (self._reads and (f"{child}.{path}".strip("."), name) in self._reads.caches):
                found.append((path, name))
        return found

    def read_difference(self, module: nn.Module, child: str, unlike: Keys, reads: Reads | None) -> str | None:
        for path, name in unlike:
            theirs, ours = self._pair(module, child, path, name)
            if reads is None:
                fields = set[str]() if isinstance(ours, _Unset) else None
            else:
                fields = reads.fields.get((f"{child}.{path}".strip("."), name), set())
            place = f"{path}.{name}".removeprefix(".")
            if fields is None:
                return f"its {_told(place, theirs, ours)}"
            for field in sorted(fields):
                pair = getattr(theirs, field, _Unset()), getattr(ours, field, _Unset())
                if not alike(*pair):
                    return f"its {_told(f'{place}.{field}', *pair)}"
        return None

    def _pair(self, module: nn.Module, child: str, path: str, name: str) -> tuple[Any, Any]:
        theirs, ours = module.get_submodule(path), self.model.get_submodule(child).get_submodule(path)
        return getattr(theirs, name, _Unset()), getattr(ours, name, _Unset())

    @functools.cached_property
    def _reads(self) -> Reads | None:
        return read_at_listed_sizes(self._program)


@functools.cache
def matcher_of(program: Program) -> Matcher:
    return Matcher(program)


@functools.cache
def outdated(program: Program) -> str | None:
    """The task's imports are not embedded, and may have been edited or upgraded."""
    digests = program.verified.sources
    for name, source in imported_sources(matcher_of(program).model).items() if digests else ():
        if name in digests and source_digest(source) != digests[name]:
            return f"the code of {name} has changed since the export was checked (export the run again)"
    return None


def _told(name: str, theirs: Any, ours: Any) -> str:
    found, wanted = ("not set" if isinstance(value, _Unset) else briefly(value) for value in (theirs, ours))
    return f"{name} differs" if found == wanted else f"{name} is {found}, where the verified one is {wanted}"


def _same_values(one: Tensor, other: Tensor) -> bool:
    if one.is_meta:
        return False
    roughness = max([torch.finfo(x.dtype).eps for x in (one, other) if x.is_floating_point() or x.is_complex()] or [0])
    one, other = (x.cpu().to(torch.promote_types(one.dtype, other.dtype)) for x in (one, other))
    return torch.allclose(one, other, rtol=4 * roughness, atol=0, equal_nan=True)
