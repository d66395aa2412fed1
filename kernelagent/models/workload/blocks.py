"""Divides a model into blocks, writes a task for each kind of call to them, and estimates what each costs.

A block is as large as it can be, since a custom operator hides its inside from the compiler.
"""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import nn

from kernelagent.errors import UsageError
from kernelagent.models.capturing import verification
from kernelagent.models.capturing.likeness import weights
from kernelagent.models.capturing.recording import Recorder, Seen, gradients_in, kind_of, lineage
from kernelagent.models.capturing.spelling import snake_case
from kernelagent.models.capturing.task_text import TaskText, task_text
from kernelagent.models.examples import Examples
from kernelagent.models.timeline import Span, timeline
from kernelagent.models.workload.settings import is_stack
from kernelagent.sandbox.harness.protocol import Terms
from kernelagent.sandbox.harness.step import Step
from kernelagent.sandbox.harness.values import Inputs
from kernelagent.sandbox.judge.qualify.terms import tensor_names
from kernelagent.sandbox.judge.timing.operators import Profiler

LEAST_SHARE = 0.01
"""Of the eager time. A smaller block is not captured."""
_PASSES, _LONG_PASS_MS = 3, 1000
_SIZES = 3
"""That a task is timed at. Each costs a compilation for every baseline."""


@dataclass
class Captured:
    name: str
    path: str
    source: str
    key: object
    """Equal for the same kind of call to the same modules."""
    spans: list[Span]
    floor_ms: float
    """Of all its calls."""


class Finder:
    def __init__(self, examples: Examples, entries: list[nn.Module], profiler: Profiler | None, scratch: Path) -> None:
        """Without a `profiler`, every floor is 0."""
        self._examples, self._profiler, self._scratch = examples, profiler, scratch
        self._paths = {module: path for path, module in examples.model.named_modules()}
        self._first = [block for entry in entries for block in self._blocks_of(entry)]
        self.notes: list[str] = []
        self.total_ms = 0.0

    def capture(self, known: list[Captured]) -> list[Captured]:
        """Given `known` ones, the other kinds of call to their modules. A block that can't be a task is taken apart."""
        found: list[Captured] = []
        modules = list(dict.fromkeys(span.module for each in known for span in each.spans)) or self._first
        self.total_ms, _ = self._fastest_pass([])  # Without hooks, whose own time belongs to no block.
        while modules:
            _, spans = self._fastest_pass(modules)
            groups: dict[object, list[Span]] = defaultdict(list)
            # A task is made from the first of a group, and a model's first layer may need fewer gradients.
            for span in sorted([each for each in spans if each.label[2]] or spans, key=lambda span: -span.label[2]):
                groups[_shape(span.module), span.label[0]].append(span)
            keys = [each.key for each in found + known]
            due = [each for key, each in groups.items() if key not in keys and self._matters(each)]
            captured, modules = self._capture_groups(due)
            found += captured
        return found

    def _fastest_pass(self, modules: list[nn.Module]) -> tuple[float, list[Span]]:
        passes = 1 if self.total_ms > _LONG_PASS_MS else _PASSES
        return min((timeline(self._examples, modules, _label) for _ in range(passes)), key=itemgetter(0))

    def _matters(self, spans: list[Span]) -> bool:
        return sum(span.ms for span in spans) >= LEAST_SHARE * self.total_ms

    def _capture_groups(self, groups: list[list[Span]]) -> tuple[list[Captured], list[nn.Module]]:
        """Also the modules to try next."""
        found: list[Captured] = []
        parts: dict[nn.Module, None] = {}
        while groups:
            with ExitStack() as stack:
                firsts = {spans[0].module for spans in groups}
                recorders = {first: stack.enter_context(Recorder(first, steps_apart=True)) for first in firsts}
                self._examples.run()
            unlike = []
            for spans in groups:
                first, members = spans[0].module, list(dict.fromkeys(span.module for span in spans))
                try:
                    found.append(self._captured(spans, recorders[first].kinds()[spans[0].label[0]]))
                    unlike.append([span for span in spans if span.module not in {s.module for s in found[-1].spans}])
                except UsageError as error:
                    self.notes.append(f"{self._paths[first] or 'The model'} cannot be a task. {error}")
                    parts |= {part: None for member in members for part in self._parts_of(member)}
            groups = [spans for spans in unlike if spans and self._matters(spans)]
        return found, list(parts)

    def _captured(self, spans: list[Span], seen: list[Seen]) -> Captured:
        first, *others = dict.fromkeys(span.module for span in spans)
        path, name = self._paths[first], type(first).__name__
        if spans[0].label[2] and not first.training:
            raise UsageError("Kernels for training serve train mode, so call its train() in get_model.")
        title = f"{name}, captured from {path or 'a model'}."
        text = task_text(lineage(self._examples.model, path), seen, self._scratch / "block.py", title, [], {}, _SIZES)
        members = {first, *verification.alike(text.source, text.calls[0], text.device, others)}
        spans = [span for span in spans if span.module in members]
        key = _shape(first), spans[0].label[0]
        return Captured(_name(name, seen[0]), path, text.source, key, spans, len(spans) * self._floor_ms(text))

    def _floor_ms(self, text: TaskText) -> float:
        if self._profiler is None:
            return 0
        with verification.model_of(text.source, text.device) as model:
            floors = [self._profiler.run(*_step(model, seen, text.device), tf32=True).floor for seen in text.calls]
        return fmean(max(floor.memory_ms, floor.compute_ms) for floor in floors)

    def _blocks_of(self, module: nn.Module) -> list[nn.Module]:
        """What holds a stack of blocks is taken apart, unless its class is itself a block's, as a ResNet's are."""
        shapes = [_shape(other) for other in self._paths if type(other) is type(module)]
        is_container = type(module) is nn.Sequential  # Its class says nothing.
        is_repeated = shapes.count(_shape(module)) > 1 if is_container else len(set(shapes)) < len(shapes)
        is_whole = is_repeated or not any(map(is_stack, module.modules()))
        return [module] if is_whole and not _is_list(module) else self._parts_of(module)

    def _parts_of(self, module: nn.Module) -> list[nn.Module]:
        return [block for child in module.children() for block in self._blocks_of(child)]


def _step(model: nn.Module, seen: Seen, device: torch.device) -> tuple[Step, Inputs]:
    inputs = Inputs.split(list(seen.arguments.values()))
    autocast = str(seen.autocast).removeprefix("torch.") if seen.autocast else None
    every = list(range(len(inputs.tensors)))  # Any of them may be a cache.
    terms = Terms(kind="cuda" if device.type == "cuda" else "cpu", autocast=autocast, mutable=every)
    if seen.gradients is None:
        return Step(model, terms), inputs
    needed = tuple(f"inputs[{place}]" for place, name in enumerate(seen.arguments) if name in seen.gradients)
    names = {name: index for name, index in tensor_names(inputs).items() if name.startswith(needed)}
    terms.input_gradients = {name: index for name, index in names.items() if inputs.tensors[index].is_floating_point()}
    terms.weight_gradients = [name for name, weight in model.named_parameters() if weight.requires_grad]
    roots = (step := Step(model.train(), terms)).forward_pass(inputs)().roots
    terms.upstream = list(roots)
    return step, inputs.extended([torch.ones_like(root) for root in roots.values()])


def _label(module: nn.Module, args: Any, kwargs: Any) -> tuple[str, bool, int]:
    """The kind of call, whether it is compiled, and how many gradients it gives."""
    gradients = gradients_in([args, kwargs, [*module.parameters()]]) if torch.is_grad_enabled() else 0
    return kind_of(module, args, kwargs, steps_apart=True), torch.compiler.is_compiling(), gradients


def _shape(module: nn.Module) -> object:
    return type(module), tuple((name, x.shape, x.dtype) for name, x in weights(module).items())


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict)


def _name(kind: str, seen: Seen) -> str:
    first = seen.call().tensors[:1]
    is_step = bool(first) and first[0].dim() == 3 and first[0].shape[1] == 1
    return snake_case(kind) + ("_decode" if is_step else "_prefill" if seen.cache else "")


def baseline_times(blocks: list[Captured], eager_ms: float, time_ms: float, busy_ms: float) -> list[float]:
    """What each block takes in the baseline, where one run takes `time_ms` and keeps the device busy for `busy_ms`.

    A compiler fuses across blocks, so inside its regions no clock can tell them apart. There, the device's time above
    the floors is divided as eager's is.
    """
    eager = [sum(span.ms for span in block.spans) for block in blocks]
    compiled = [index for index, block in enumerate(blocks) if block.spans[0].label[1]]
    outside = sum(ms for index, ms in enumerate(eager) if index not in compiled)
    floors = sum(blocks[index].floor_ms for index in compiled)
    spare = max(0, min(busy_ms, time_ms - outside) - floors) / max(1e-9, eager_ms - outside - floors)
    times = [
        block.floor_ms + min(1, spare) * max(0, ms - block.floor_ms) if index in compiled else ms
        for index, (block, ms) in enumerate(zip(blocks, eager, strict=True))
    ]
    # With nothing compiled, the blocks were timed in the baseline itself. Their shares hold if its speed drifts.
    scale = time_ms / max(1e-9, sum(times), time_ms if compiled else eager_ms)
    return [scale * ms for ms in times]
