"""What is the right answer? The reference, under changed weights, as PyTorch runs it and in float64."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from kernelagent.sandbox.harness.buffer import exact_copy, footprint
from kernelagent.sandbox.harness.modules import OnDevice, cast_model, load_task, seed_all
from kernelagent.sandbox.harness.protocol import Job, Terms
from kernelagent.sandbox.harness.step import Step, Steppable, disposable, written_outputs
from kernelagent.sandbox.harness.values import Inputs, Outputs, flatten
from kernelagent.sandbox.harness.weights import gather, load_weights
from kernelagent.sandbox.judge.comparison import Distance, bound
from kernelagent.sandbox.judge.inputs.sampler import Sampler, derive, is_continuous, seeds_ignored
from kernelagent.sandbox.judge.inputs.sizes import listed_sizes, product
from kernelagent.sandbox.judge.inputs.variants import skipped_variants
from kernelagent.sandbox.judge.reference import weights, widening, writes
from kernelagent.sandbox.judge.reference.copying import copied
from kernelagent.sandbox.judge.reference.extras import Extras
from kernelagent.sandbox.judge.reference.scales import Scales
from kernelagent.sandbox.judge.refusal import Unfit
from kernelagent.schema.profile import Size
from kernelagent.schema.verdict import Truth


class Reference:
    def __init__(self, job: Job, device: torch.device) -> None:
        self.settings, self.device = job.settings, device
        self.module, self.init_arguments = load_task(job.task, device)
        for name in ("Model", "get_inputs"):
            if not callable(getattr(self.module, name, None)):
                raise Unfit(f"{job.task.filename} defines no {name}. A task needs `Model` and `get_inputs()`.")
        self.sizes, skipped = listed_sizes(self.module), skipped_variants(self.module)
        self.were_constant: list[str] = []
        """The weights that `Model` starts at the same values every time."""
        pair = self._construct(1), self._construct(2)
        self._fixed, self.drawn_attributes = weights.fixed_parameters(*pair), weights.drawn_attributes(*pair)
        self.scales = Scales.found_in(*pair)
        del pair
        self.model = self._make(0)
        largest: Size = max(self.sizes, key=product, default={})
        self.sampler = Sampler(self.module.get_inputs, device, self.settings.dtype, largest, skipped)
        self.settles_statistics = False
        self.terms = Terms(kind=job.kind, autocast=_autocast(self.module))
        """Qualification fills in the rest, and then calls `fix_terms`."""
        self.step = Step(self.model, self.terms)
        self.compiled: Step | None = None
        self.least_scales: dict[str, float] = {}
        """Of the gradients that are zero but for rounding, as is that of a bias before a batch norm."""
        self.choices: set[str] = set()
        """The kinds of tie that it uses the outcome of: `promised` as by argmax, and `open` as by topk."""
        self.unordered: dict[str, int] = {}
        """The outputs whose order PyTorch leaves open, and along which axis."""
        self.truths: list[Truth] = ["float64", "reference"]
        """The types in which it runs and fits, the widest first. float32 stands in only for a half type."""
        self.uses_tf32 = False
        """Whether PyTorch, at its defaults, uses TF32 for this task."""
        self._wide: nn.Module | None = None

    def fix_terms(self) -> None:
        self.step = Step(self.model, self.terms)
        self.sampler.complete = Extras(self.step, self.device)

    def baselines(self, size: Size) -> list[Step]:
        """Eager first. At a size that is not listed, torch.compile would have to compile again."""
        return [self.step] if self.compiled is None or (size and size not in self.sizes) else [self.step, self.compiled]

    def bound(self, dtype: torch.dtype, own: Distance | None = None, uses_tf32: bool = False) -> Distance:
        """Under autocast, a float32 output is computed in the half type."""
        dtype = getattr(torch, self.terms.autocast) if self.terms.autocast and dtype == torch.float32 else dtype
        return bound(dtype, self.settings.precision, own, uses_tf32)

    def reseed(self, seed: int) -> None:
        """New weights, in place, so that the compiled model has them too."""
        load_weights(self.model, gather(self._make(derive(seed, "weights"))))
        if self.settles_statistics:
            weights.settle_statistics(self.model, lambda: self.run(self.sampler.draw("own", derive(seed, "norms"))))
        self.forget_float64()

    @contextmanager
    def lone_scales_changed(self, change: str | float) -> Iterator[None]:
        def assign(values: dict[str, Tensor]) -> None:
            for name, value in values.items():
                self.model.get_parameter(name).data.copy_(value)
                self.forget_float64()

        before = self.scales.lone_values(self.model, 1)
        assign(self.scales.lone_values(self.model, change))
        try:
            yield
        finally:
            assign(before)

    @contextmanager
    def scales_unvaried(self, seed: int) -> Iterator[None]:
        """With all of them near their initial values. It leaves the weights of this seed."""
        admitted, self.scales.admitted = self.scales.admitted, {}
        try:
            self.reseed(seed)
            yield
        finally:
            self.scales.admitted = admitted
            self.reseed(seed)

    @property
    def truth_name(self) -> Truth:
        return self.truths[0]

    def forget_float64(self) -> None:
        """Or the float32 copy that stands in for it."""
        self._wide = None

    def narrow_truth(self) -> bool:
        """For the rest of this trial, since it does not fit beside this candidate. False if none is narrower."""
        was, self._wide, self.truths = self.truth_name, None, self.truths[1:] or self.truths
        return was != "reference"

    def run(self, inputs: Inputs, step: Steppable | None = None) -> Outputs:
        """Leaves `inputs` as they are."""
        own = disposable(inputs, self.terms)
        with (step or self.step).on(own) as call:
            outputs = flatten(call(), self.device)
        # A view of the module's state would change with the next call.
        outputs = {name: tensor.clone() for name, tensor in outputs.items()} if self.terms.state else outputs
        return writes.cropped(self.in_order(outputs) | written_outputs(own, self.terms), inputs)

    def in_order(self, outputs: Outputs) -> Outputs:
        return outputs | {name: outputs[name].sort(axis).values for name, axis in self.unordered.items()}

    def dtypes(self, inputs: Inputs) -> set[torch.dtype]:
        """The floating types of the inputs, the weights and autocast."""
        found = {tensor.dtype for tensor in (*inputs.tensors, *self.model.parameters()) if tensor.is_floating_point()}
        return found | {getattr(torch, self.terms.autocast)} if self.terms.autocast else found

    def truth(
        self,
        inputs: Inputs,
        like: Outputs | None = None,
        jitter: Callable[[Tensor], None] | None = None,
        *,
        in_weights: bool = False,
        mode: AbstractContextManager[Any] | None = None,
    ) -> Outputs:
        """The output in the widest type that runs, without TF32. `jitter` changes an input in place."""
        wide = {"float64": torch.float64, "float32": torch.float32}.get(self.truth_name)

        def widened(index: int, tensor: Tensor) -> Tensor:
            moves = jitter is not None and (index in self.sampler.continuous or is_continuous(tensor))
            if tensor.is_floating_point() and (moves or wide):
                tensor = exact_copy(tensor, wide)
            if jitter and moves:
                jitter(footprint(tensor))
            return tensor

        if wide and self._wide is None:
            self._wide = widening.widened(self.model, wide)
        model = self._wide if self._wide is not None and wide else self.model
        if jitter and (in_weights or not self.sampler.continuous):  # Token ids can't be jittered.
            model = _jittered(model, jitter)
        inputs, own = inputs.map(widened), self.dtypes(inputs)
        with ExitStack() as stack:
            stack.enter_context(widening.computing(wide, own) if wide else nullcontext())
            stack.enter_context(nullcontext() if wide == torch.float64 else tf32(False))
            stack.enter_context(mode or nullcontext())
            outputs = self.run(inputs, Step(model, self.terms.model_copy(update={"autocast": None} if wide else {})))
        return {name: _narrowed(tensor, (like or {}).get(name, tensor)) for name, tensor in outputs.items()}

    def _make(self, seed: int) -> nn.Module:
        model = self._construct(seed)
        self.were_constant = weights.randomise(model, self._fixed)
        self.scales.vary(model)
        return model

    def _construct(self, seed: int) -> nn.Module:
        def on(device: torch.device) -> Any:
            arguments = self.init_arguments()
            seed_all(seed)
            with seeds_ignored(), device, OnDevice(self.device):
                return self.module.Model(*arguments)

        try:
            model = on(self.device)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError):
            model = on(torch.device("cpu"))
        if not isinstance(model, nn.Module):
            raise Unfit("The task's Model is not a torch.nn.Module.")
        model.to(self.device).train(self.settings.mode == "train")
        cast_model(model, self.settings.dtype)
        return model


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn]
    name: str = "allow_tf32"
    value: object = allowed
    try:
        before = [switch.allow_tf32 for switch in switches]
    except RuntimeError:
        # The task has used the newer switches, and PyTorch refuses a mixture.
        switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
        name, value = "fp32_precision", "tf32" if allowed else "ieee"
        before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        setattr(switch, name, value)
    try:
        yield
    finally:
        for switch, was in zip(switches, before, strict=True):
            setattr(switch, name, was)


def _autocast(task: object) -> str | None:
    dtype = getattr(task, "AUTOCAST", None)
    if dtype not in (None, torch.bfloat16, torch.float16):
        raise Unfit(f"AUTOCAST must be torch.bfloat16, torch.float16 or None, not {dtype!r:.80}.")
    return str(dtype).removeprefix("torch.") if dtype else None


def _jittered(model: Any, jitter: Callable[[Tensor], None]) -> Any:
    model = copied(model)
    for weight in model.parameters():
        if weight.is_floating_point():
            jitter(footprint(weight.data))
    return model


def _narrowed(truth: Tensor, like: Tensor) -> Tensor:
    """Kept in float32 unless the output is float64: half the memory, and far below every bound."""
    return truth.float() if truth.dtype == torch.float64 and like.dtype != torch.float64 else truth
