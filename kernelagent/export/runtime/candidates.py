"""The instances of the candidate that work on one set of weights."""

import copy
import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils import cpp_extension

from kernelagent.export.runtime.building import loader
from kernelagent.export.runtime.embedding import as_judged
from kernelagent.export.runtime.facts import Layout, Unverified
from kernelagent.export.runtime.guard import ALIGNMENT, REALIGN
from kernelagent.export.runtime.reference import steps_to
from kernelagent.export.runtime.trees import flat, follow, nested, nesting_of, tensors_in
from kernelagent.sandbox.harness.strides import has_strides, restrided
from kernelagent.sandbox.harness.weights import load_weights, sources

_SIZES_APART = 8
_MOST_REPEATS = 1024
Keying = Callable[[Any], bytes | None]
"""Gives the key under which a call with these inputs may be repeated."""


class Instance:
    """It works on the model's own memory, and on a copy of a weight that it lays out differently."""

    def __init__(self, export: Any, weights: dict[str, Tensor], device: torch.device) -> None:
        reference = self.reference = export.reference
        self.size: object = None  # Of its last call.
        self.building = functools.partial(
            mock.patch.object, cpp_extension, "load_inline", loader(export.candidate, device)
        )
        with self.building():
            with as_judged(device):
                kind = export.files.run("__candidate__.py", export.candidate).ModelNew
            module = self.module = reference.make(kind, device, cast=export.packs)
        stored = {name: weights[name] for name in reference.forms}
        loose = {name: weight for name, weight in weights.items() if name not in stored}
        self.places = {name: steps_to(place) for place, name in sources(module, (stored, loose)).items()}
        if export.packs:  # It may fold one weight into another, so it gets copies until its first call is over.
            stored, loose = ({name: x.clone() for name, x in part.items()} for part in (stored, loose))
            load_weights(module.to(device), (stored, loose))
        shared = reference.names[reference.first_state if export.packs else 0 :]
        self.share({name: weights[name] for name in shared})
        reference.cast(module.to(device))
        pairs = [(follow(module, self.places[name]), weights[name]) for name in shared if name in self.places]
        self.copies = [
            (own, x.view(own.shape)) for own, x in pairs if own.data_ptr() != x.data_ptr() and all(own.stride())
        ]
        if any(weight.data_ptr() % ALIGNMENT for _, weight in self.copies):
            told = f"ModelNew copies weights in every call, since they are not aligned to {ALIGNMENT} bytes."
            warnings.warn(f"{told} If nothing else writes to their memory, run: {REALIGN}", stacklevel=1)
        has_hooks = module._forward_hooks or module._forward_pre_hooks
        self.forward = module if has_hooks or type(module).__call__ is not nn.Module.__call__ else module.forward
        self.conforms: dict[object, bool] = {}

    def shorten_lookups(self) -> None:
        """A module finds a weight or a submodule only after the usual lookup has failed, which takes a microsecond."""
        for part in self.module.modules():
            vars(part).update(part._parameters | part._modules)

    def share(self, weights: dict[str, Tensor]) -> None:
        for name in weights.keys() & self.places.keys():
            own = follow(self.module, self.places[name])
            weight = weights[name].view(own.shape)
            is_cast = weight.dtype == self.reference.verified.dtype and isinstance(own, nn.Parameter)
            fits = (weight.dtype == own.dtype or is_cast) and has_strides(weight, list(own.stride()))
            if fits and weight.data_ptr() % ALIGNMENT == 0:
                own.data = weight

    def holds_more_than(self, addresses: list[int]) -> bool:
        """As far as its attributes and globals show."""
        tables = [*map(vars, self.module.modules()), type(self.module).forward.__globals__]
        held = tensors_in([value for table in tables for name, value in table.items() if not name.startswith("__")])
        return any(tensor.data_ptr() not in addresses for tensor in held)

    def __call__(self, inputs: Any, size: object, layouts: dict[str, Layout]) -> Any:
        """The output has the reference's containers and strides, which the judge does not ask of a candidate."""
        for own, weight in self.copies:
            own.data.copy_(weight)
        output, self.size = self.forward(*inputs), size
        if self.conforms.get(size):
            return output
        leaves = flat(output, "output")
        relaid = {k: restrided(x, layouts[k].strides) if k in layouts else x for k, x in leaves.items()}
        same_nesting = nesting_of(output, "output") == self.reference.output
        self.conforms[size] = same_nesting and all(relaid[name] is leaves[name] for name in leaves)
        return nested(self.reference.output, relaid)


def views(weights: list[Tensor]) -> list[object]:
    """Changes when a weight's `.data` is replaced, even by another view of the same memory."""
    return [*map(Tensor.data_ptr, weights), *map(Tensor.stride, weights), *map(Tensor.size, weights)]


class Pool:
    """An instance may keep a workspace, so streams don't share one, and one that a graph has captured leaves."""

    def __init__(self, export: Any, weights: list[Tensor], device: torch.device) -> None:
        self.export, self.device, self.views = export, device, views(weights)
        self.weights = {name: weight.data for name, weight in zip(export.reference.names, weights, strict=True)}
        self.in_graphs: list[Instance] = []  # They live as long as the weights, which those graphs read too.
        self.reset(None)

    def reset(self, stamp: object) -> None:
        self.stamp, self.objection, self.is_compared = stamp, "", False
        self.free: dict[object, Instance] = {}
        self.captured: dict[object, Instance] = {}
        self.repeats: dict[object, Callable[..., Any]] = {}
        """For eager calls on the default stream that are like an earlier one, and need no further look."""

    def run(
        self, inputs: Any, size: object, layouts: dict[str, Layout], in_operator: bool, keying: Keying | None
    ) -> Any:
        lacks, stream = self.export.verified.lacks, None
        if self.objection:
            raise Unverified(self.objection)
        if (index := self.device.index) is not None:
            if torch.accelerator.current_device_index() != index:
                with torch.cuda.device(self.device):
                    return self.run(inputs, size, layouts, in_operator, None)
            stream = torch.accelerator.current_stream(index).stream_id  # 0 is the default stream.
            if stream and ("stream" in lacks or "instances" in lacks):
                raise Unverified("the candidate works only on the default stream")
            if stream and torch.cuda.is_current_stream_capturing():
                return self._for_capture(size)(inputs, size, layouts)
        if "nan" in lacks and any(x.sum().isnan() and x.isnan().any() for x in tensors_in(inputs)):
            raise Unverified("an input holds a NaN, which the candidate may hide")
        # What is made in inference mode can't be written outside it.
        key: Any = (stream, torch.is_inference_mode_enabled() and "instances" not in lacks, size)
        if (instance := self.free.get(key)) is None:
            # Each of the first sizes keeps an instance ready for a capture, unless that takes packed weights.
            if stream is None or len(self.free) >= _SIZES_APART or "weights" in lacks or "instances" in lacks:
                key = key[:2]
            instance = self.free.get(key)
        if instance is None or (in_operator and stream and instance.size != size):
            # In a thread of its own, since `reduce-overhead` sends what this one allocates to its graphs' pool.
            caller = torch.cuda.current_stream(self.device) if stream is not None else None
            with ThreadPoolExecutor(1) as thread:
                instance = self.free[key] = thread.submit(self._warm, instance, caller, inputs, size, layouts).result()
        output = instance(inputs, size, layouts)
        if keying and not stream and len(self.repeats) < _MOST_REPEATS and (call := keying(inputs)):
            # One that several sizes share has to note which was its last, for a capture.
            is_bare = instance.conforms[size] and not instance.copies and (stream is None or len(key) == 3)
            self.repeats[call] = instance.forward if is_bare else lambda *inputs: instance(inputs, size, layouts)
        return output

    def _for_capture(self, size: object) -> Instance:
        if "capture" in self.export.verified.lacks or "nan" in self.export.verified.lacks:
            raise Unverified("the candidate can't be captured in a CUDA graph")
        if ready := [key for key, instance in self.free.items() if instance.size == size]:
            self.captured[size] = self.free.pop(ready[-1])
            self.repeats.clear()
            self.in_graphs.append(self.captured[size])
        elif size not in self.captured and self.export.keeps_tensors.get(self.device) is False:
            self.captured[size] = self.export.instance(self.weights, self.device)  # It has nothing to allocate.
            self.in_graphs.append(self.captured[size])
        if size not in self.captured:
            raise Unverified("a CUDA graph is being captured (call the model at this size just before)")
        return self.captured[size]

    def _warm(self, instance: Instance | None, stream: Any, inputs: Any, size: object, layouts: Any) -> Instance:
        """A first call, which may build and allocate. It leaves the inputs and the running statistics as they are."""
        export, reference = self.export, self.export.reference
        state, written = [self.weights[name] for name in export.verified.written], export.verified.written_inputs
        if stream is not None:
            torch.cuda.set_stream(stream)  # And so its device, for this thread.
            stream.query()  # A new thread has no CUDA context until its first call.
        with torch.no_grad(), reference.autocast():
            before = [tensor.clone() for tensor in state]

            def tried(call: Any) -> tuple[Any, list[Tensor]]:
                copies = {id(x): x for x in tensors_in(inputs)}
                copies |= {id(x): x.clone() for k, x in flat(inputs, "inputs").items() if k in written}
                try:
                    return call(copy.deepcopy(inputs, copies)), [tensor.clone() for tensor in state]
                finally:
                    for tensor, value in zip(state, before, strict=True):
                        tensor.data.copy_(value)

            if not self.is_compared:
                wanted = tried(lambda inputs: reference.with_weights(list(self.weights.values()))(*inputs))
                reference.note_output(wanted[0])
            try:
                instance = instance or export.instance(self.weights, self.device)
                with instance.building():
                    found = tried(lambda inputs: instance(inputs, size, layouts))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self.objection = str(error) if isinstance(error, Unverified) else export.failed(error)
                raise Unverified(self.objection) from error
            if not self.is_compared:
                self.is_compared, self.objection = True, _disagreement(found, wanted, export.verified.tolerance)
            if self.objection:
                raise Unverified(self.objection)
            keeps = (
                export.packs or bool(state) or instance.holds_more_than([*map(Tensor.data_ptr, self.weights.values())])
            )
            export.keeps_tensors[self.device] = keeps or export.keeps_tensors.get(self.device, False)
            if export.packs:
                own = {name: follow(instance.module, steps) for name, steps in instance.places.items()}
                instance.share({name: x for name, x in self.weights.items() if _is_copy(own.get(name), x)})
        return instance


def _is_copy(own: Any, weight: Tensor) -> bool:
    return isinstance(own, Tensor) and (own.shape, own.dtype) == (weight.shape, weight.dtype) and own.equal(weight)


def _disagreement(found: Any, wanted: Any, tolerance: float) -> str:
    """The judge did not see the values in buffers that a checkpoint holds."""
    own, expected = flat(found[0], "output"), flat(wanted[0], "output")
    if not all(_is_near(own[k], x, max(10 * tolerance, 1e-2)) for k, x in expected.items() if isinstance(x, Tensor)):
        return "the candidate disagrees with it; it may rely on other weights than these"
    if not all(_is_near(got, x, tolerance, ties=False) for got, x in zip(found[1], wanted[1], strict=True)):
        return "the candidate does not write to the module's buffers as it does"
    return ""


def _is_near(got: Tensor, wanted: Tensor, tolerance: float, *, ties: bool = True) -> bool:
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return bool((got != wanted).sum() <= ties * (1 + wanted.numel() // 20))  # Ties may fall either way.
    got, wanted = (x.to(torch.promote_types(wanted.dtype, torch.float32)) for x in (got, wanted))
    if wanted.isnan().any():  # Where a NaN spreads to is free.
        return True
    got, wanted = got.where(wanted.isfinite(), 0), wanted.where(wanted.isfinite(), 0)
    return bool(torch.dist(got, wanted) <= tolerance * torch.linalg.vector_norm(wanted))
