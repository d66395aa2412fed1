"""The export as a `torch.library` operator: a function of the inputs and the weights, the same for every layer."""

import threading
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kernelagent.export.runtime.candidates import Instance, Keying, Pool, views
from kernelagent.export.runtime.embedding import Files
from kernelagent.export.runtime.facts import Layout, Size, Unverified, Verified
from kernelagent.export.runtime.guard import is_plain, layouts_at, layouts_of, outline
from kernelagent.export.runtime.reference import Reference
from kernelagent.export.runtime.trees import flat, nested, nesting_of, tensors_in
from kernelagent.sandbox.harness.strides import restrided

_WARNED: set[str] = set()
_KEPT_OUTLINES = 4096


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def warn_once(reason: str) -> None:
    if reason not in _WARNED:
        _WARNED.add(reason)
        warnings.warn(f"ModelNew falls back to the PyTorch reference: {reason}.", stacklevel=2)


def refusal(reason: str) -> Unverified:
    return Unverified(f"ModelNew would fall back to the PyTorch reference: {reason}.")


def _returned(outputs: list[Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def unshared(x: Tensor, strides: Any, taken: list[Tensor]) -> Tensor:
    """An operator's outputs share no memory with its arguments or each other. It is added to those that are `taken`."""
    is_own = not x.storage_offset() and not any(x.untyped_storage() is other.untyped_storage() for other in taken)
    taken.append(x)
    return restrided(x if is_own else x.clone(), list(strides))


class Export:
    def __init__(self, task: str, helpers: dict[str, str], candidate: str, verified: Verified) -> None:
        self.candidate, self.verified, self.packs = candidate, verified, "weights" in verified.lacks
        self.files = Files(f"_{verified.operator}", helpers)
        self.reference = Reference(self.files, task, verified)
        self.nesting, own = nesting_of(self.reference.inputs, "inputs"), flat(self.reference.inputs, "inputs")
        read = [x for x, rank in verified.inputs.items() if isinstance(rank, int) and x not in verified.written_inputs]
        self.tensors, self.first_written = read + verified.written_inputs, len(read)
        # Where the task passes one tensor twice, as to self-attention, a candidate may read it only once.
        self.twins = [(a, b) for a in self.tensors for b in self.tensors if a < b and own.get(a, a) is own.get(b, b)]
        names = self.reference.names[: self.reference.first_state]
        self.held = [index for index, name in enumerate(names) if self.packs or name in self.reference.constants]
        """The weights that a candidate need not read again. After a write to one, it is made and compared anew."""
        self.may_repeat = not (self.packs or self.twins or "nan" in verified.lacks)
        """Whether a call that looks like a served one needs no other check."""
        self.lock, self.instances, self.failure = threading.RLock(), 0, ""
        self.keeps_tensors: dict[torch.device, bool] = {}  # Whether an instance was seen to hold more than weights.
        self.pools: dict[Any, Pool] = {}
        self.plans: dict[object, Any] = {}
        self._lists: dict[object, list[Any]] = {}
        if not hasattr(torch.ops.kernelagent, verified.operator):  # The same export may be imported under two names.
            self._register()

    def __reduce__(self) -> str:
        return "EXPORT"

    def interned(self, items: Iterable[Any]) -> list[Any]:
        """One list for all the layers. `torch.compile` checks each item of each list before every call."""
        return self._lists.setdefault(key := tuple(items), list(key))

    def _register(self) -> None:
        """`state` is what a call writes to: first among the inputs, and then in the module."""
        verified = self.verified
        writes = bool(verified.written_inputs or verified.written)
        schema = (
            f"(Tensor[] inputs, Tensor[] weights, Tensor{'(a!)' * writes}[] state, SymInt[] size, "
            f"SymInt loads, str unlike, bool strict) -> ({', '.join(['Tensor'] * len(verified.outputs))})"
        )
        # Inductor then leaves it out of its CUDA graphs, and still calls it.
        replays = verified.replays and not {"stream", "capture", "instances", "nan"} & set(verified.lacks)
        torch.library.custom_op(
            f"kernelagent::{verified.operator}",
            self._operate,
            mutates_args=["state"] * writes,
            schema=schema,
            tags=[] if replays else [torch.Tag.cudagraph_unsafe],
        ).register_fake(self._fake)

    def _fake(self, inputs: Any, weights: Any, state: Any, size: list[int], *_: Any) -> Any:
        layouts = layouts_at(self.verified, dict(zip(self.verified.spans, size, strict=True)))
        outputs, device = [layouts[name] for name in self.verified.outputs], [*weights, *state, *inputs][0].device
        return _returned([torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=device) for x in outputs])

    def _operate(self, tensors: Any, weights: Any, state: Any, *call: Any) -> Any:
        count = len(self.verified.written_inputs)
        tensors, weights = [*tensors, *state[:count]], [*weights, *state[count:]]
        outputs, layouts = self._outputs(tensors, weights, weights, *call)
        taken = tensors + weights
        return _returned([unshared(outputs[name], layouts[name].strides, taken) for name in self.verified.outputs])

    def _outputs(
        self, tensors: Any, weights: Any, owners: Any, size: Any, loads: int, unlike: str, strict: bool
    ) -> tuple[dict[str, Any], dict[str, Layout]]:
        """Inside an operator. `weights` have the memory of `owners`, which are the model's own."""
        layouts = layouts_at(self.verified, sized := dict(zip(self.verified.spans, size, strict=True)))
        given = {name: layout.value for name, layout in layouts.items()} | dict(zip(self.tensors, tensors, strict=True))
        inputs = nested(self.nesting, given)
        if reason := self.reference.first_read(unlike, sized):  # The task's Model would be wrong too.
            raise Unverified(f"A compiled model can't take this call: {reason}. Unpatch that module.")
        with self.reference.autocast():
            try:
                with self.lock:
                    output = self.serve(self.pool(owners, inputs), inputs, weights, loads, "", None)
            except Unverified as error:
                if strict:
                    raise refusal(str(error)) from error
                warn_once(str(error))
                output = self.reference.with_weights(weights)(*inputs)
        return flat(output, "output"), layouts

    def gradient_objection(self, inputs: Any, weights: list[Tensor]) -> str | None:
        """Why a call can't be served while gradients are on."""
        is_needed = any(x.requires_grad for x in weights + tensors_in(inputs))
        return "gradients are needed (use torch.no_grad())" if is_needed else None

    def traced(
        self, inputs: Any, weights: list[Tensor], loads: int, unlike: str, strict: bool
    ) -> tuple[Any, str | None]:
        """The operator's output in the reference's containers, or why there is none: a pair with one None."""
        given, reference, verified = flat(inputs, "inputs"), self.reference, self.verified
        tensors = [given[name] for name in self.tensors if name in given and isinstance(given[name], Tensor)]
        if not weights and not tensors:
            return None, "it is traced with no tensor"
        device = (weights + tensors)[0].device
        found = self._objection(weights, device, traced=True) or layouts_of(reference, given, device, True)
        if isinstance(found, str):
            return None, found
        if reason := self._split_twins(given):
            return None, reason
        size, layouts = found
        if any(name not in self.tensors and layouts[name].value is ... for name in given):
            return None, "it is traced, and takes a number that changes from call to call"
        if not reference.is_traceable or not all(name in layouts for name in verified.outputs):
            return None, "it is traced, and its output can't be foreseen"
        numbers = [size[keyword] for keyword in verified.spans]
        if isinstance(outputs := self._traced_outputs(tensors, weights, numbers, loads, unlike, strict), str):
            return None, outputs
        leaves = {**reference.output_constants, **{name: outputs[i] for i, name in enumerate(verified.outputs)}}
        return nested(reference.output, leaves), None

    def _traced_outputs(self, tensors: Any, weights: Any, size: Any, loads: int, unlike: str, strict: bool) -> Any:
        """Or why there are none."""
        first, operator = self.reference.first_state, getattr(torch.ops.kernelagent, self.verified.operator).default
        read, state = tensors[: self.first_written], tensors[self.first_written :] + weights[first:]
        outputs = operator(read, weights[:first], state, size, loads, unlike, strict)
        return [outputs] if len(self.verified.outputs) == 1 else outputs

    def pool(self, weights: list[Tensor], inputs: Any) -> Pool:
        """It goes when the weights do."""
        device = next((x.device for x in weights or flat(inputs, "").values() if isinstance(x, Tensor)), None)
        device = device or torch.empty(0, device=self.verified.device).device
        pool = self.pools.get(key := (device, *map(id, weights)))
        if pool is None or pool.views != views(weights):
            if reason := self._objection(weights, device, traced=False):
                raise Unverified(reason)
            for weight in weights if pool is None else ():
                weakref.finalize(weight, self.pools.pop, key, None)
            pool = self.pools[key] = Pool(self, weights, device)
        return pool

    def serve(self, pool: Pool, inputs: Any, weights: Any, loads: int, unlike: str, keying: Keying | None) -> Any:
        """`keying` is None inside the operator."""
        key = (outline(inputs), pool.device, unlike, torch.get_default_dtype())
        if (plan := self.plans.get(key)) is None:
            if len(self.plans) > _KEPT_OUTLINES:
                self.plans.clear()
            plan = self.plans[key] = self._plan(inputs, pool.device, unlike)
        if isinstance(plan, str):
            raise Unverified(plan)
        if self.twins and (reason := self._split_twins(flat(inputs, "inputs"))):
            raise Unverified(reason)
        stamp = [0 if weights[index].is_inference() else weights[index]._version for index in self.held]
        if pool.stamp != (stamp, loads):
            pool.reset((stamp, loads))
        return pool.run(inputs, plan[0], plan[1], keying is None, keying if self.may_repeat else None)

    def _plan(self, inputs: Any, device: torch.device, unlike: str) -> tuple[object, dict[str, Layout]] | str:
        if torch.get_default_dtype() not in (self.reference.default_dtype, torch.float32):
            return f"the default dtype is {torch.get_default_dtype()}"
        if isinstance(found := layouts_of(self.reference, flat(inputs, "inputs"), device, False), str):
            return found
        if (
            device.type == "cuda"
            and (kind := torch.cuda.get_device_capability(device)) not in self.verified.capabilities
        ):
            return "it was not verified on a GPU of compute capability {}.{}".format(*kind)
        size: Size = found[0]
        return self.reference.first_read(unlike, size) or (tuple(size.values()), found[1])

    def _objection(self, weights: list[Tensor], device: torch.device, *, traced: bool) -> str | None:
        for index, name in enumerate(self.reference.names):
            weight, known = weights[index], self.reference.forms.get(name)
            if not is_plain(weight, traced):
                return f"its {name} is not a plain tensor"
            if known is not None and (weight.dtype != known[0] or weight.shape != known[1]):
                return f"its {name} is {weight.dtype}, not {known[0]}, or has another shape"
            if known is not None and weight.device != device:
                return "the weights are on several devices"
        return None

    def _split_twins(self, given: dict[str, Any]) -> str | None:
        for one, other in self.twins:
            if given[one] is not given[other]:
                return f"{one} is not the same tensor as {other}, as it is in get_inputs"
        return None

    def instance(self, weights: dict[str, Tensor], device: torch.device) -> Instance:
        if self.failure or (self.instances and "instances" in self.verified.lacks):
            raise Unverified(self.failure or "a second instance of the candidate would disturb the first")
        self.instances += 1
        instance = Instance(self, weights, device)
        if not self.packs:
            instance.shorten_lookups()
        return instance

    def failed(self, error: Exception) -> str:
        """No other layer tries again, since a build that fails can take a minute."""
        self.failure = f"the candidate can't be built or run here ({type(error).__name__}: {str(error)[-1000:]})"
        return self.failure
