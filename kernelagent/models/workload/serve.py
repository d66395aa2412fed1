"""A confined process that holds the model in one setting, with or without kernels."""

import gc
import importlib
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from pydantic import BaseModel

from kernelagent.export.runtime.output_layer import output_layers
from kernelagent.models.examples import Examples, Start
from kernelagent.models.workload import messages as m
from kernelagent.models.workload import outputs
from kernelagent.models.workload.blocks import LEAST_SHARE, Finder, baseline_times
from kernelagent.models.workload.entries import Entries
from kernelagent.models.workload.loading import Loaded, explain
from kernelagent.sandbox.harness import hardware
from kernelagent.sandbox.isolation.confinement.layers import confine
from kernelagent.sandbox.isolation.processes.channel import Channel, ChannelClosed
from kernelagent.sandbox.judge.timing.operators import Profiler
from kernelagent.schema.workload import Block

_WARM_UP = 3
"""A compiled model records its CUDA graphs in its second run, and replays them from the third."""


def serve(channel: Channel) -> None:
    order = channel.receive(m.Load)
    workload = order.workload
    sys.path.insert(0, str(workload.file.parent))
    confine(order.policy, Path.cwd(), required=order.confined)
    os.environ.update({"TORCH_EXTENSIONS_DIR": str(Path.cwd()), **order.variables})
    try:
        runner = Runner(order)
        channel.send(m.Done())
        while True:
            request: BaseModel = channel.receive(tuple(runner.handlers))  # type: ignore[arg-type]
            channel.send(runner.handlers[type(request)](request))
    except ChannelClosed:
        raise
    except BaseException as error:  # noqa: BLE001 - the user's code may raise anything, SystemExit too
        channel.send(m.Failure(message=explain(error, workload.file)))


class Runner:
    def __init__(self, order: m.Load) -> None:
        self._workload = workload = order.workload
        self._scratch = Path.cwd()
        os.chdir(workload.folder)
        self._loaded = Loaded(workload.file)
        self._loaded.trains, model = workload.trains, self._loaded.model
        self._entries = Entries([model.get_submodule(path) for path in workload.entries], pretend=order.pretend)
        self._observe: outputs.Observe = partial(outputs.outputs_of, self._loaded, self._entries)
        if workload.trains:
            self._observe = partial(outputs.losses_and_gradients, self._loaded, Start(model))
        self._export: ModuleType | None = None
        if order.export:
            sys.path.insert(0, str(order.export.parent))
            self._export = importlib.import_module(order.export.stem)
            self._export.patch(model, frozen=True)
        exec("\n".join(order.setting.lines), {"model": model, "torch": torch})
        self._wait: Callable[[], object] = torch.cuda.synchronize if workload.kind == "cuda" else lambda: None
        self.time(m.Time(runs=1 if order.pretend else _WARM_UP))
        gc.collect()
        self.handlers: dict[type, Callable[[Any], BaseModel]] = {
            m.Time: self.time,
            m.Weigh: self.weigh,
            m.Profile: self.profile,
            m.FindBlocks: self.find_blocks,
            m.Record: self.record,
            m.Compare: self.compare,
        }

    def time(self, request: m.Time) -> m.Times:
        times = []
        for _ in range(request.runs):
            self._loaded.seed()
            self._wait()
            start = time.perf_counter()
            self._loaded.run_unseeded()
            self._wait()
            times.append(1000 * (time.perf_counter() - start))
        return m.Times(ms=times)

    def weigh(self, _: m.Weigh) -> m.Weighed:
        """Reserved memory, since that of CUDA graphs does not count as allocated."""
        if self._workload.kind == "cpu":
            return m.Weighed(peak_bytes=None)
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self._loaded.run()
        return m.Weighed(peak_bytes=torch.cuda.max_memory_reserved())

    def profile(self, _: m.Profile) -> m.Profiled:
        """The profiler slows this process's launches for good."""
        if self._workload.kind == "cpu":
            return m.Profiled(busy_ms=None)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.time(m.Time(runs=1))
        kernels = [event for event in profile.events() if event.device_type.name == "CUDA"]
        return m.Profiled(busy_ms=sum(event.device_time_total for event in kernels) / 1000 or None)

    def find_blocks(self, request: m.FindBlocks) -> m.Blocks:
        device = hardware.Cuda() if self._workload.kind == "cuda" else hardware.Cpu()
        examples = Examples(self._loaded.model, self._loaded.run)
        profiler = None if request.shared_device else Profiler(device, request.precision, None)
        finder = Finder(examples, self._entries.modules, profiler, self._scratch)
        with torch.no_grad(), self._with_output_layers(finder.notes):
            found = finder.capture([])
            times = baseline_times(found, finder.total_ms, request.time_ms, request.busy_ms)
            self._entries.pretend = False
            others = finder.capture(found) if any(each.spans[0].label[1] for each in found) else []
        times += baseline_times(others, finder.total_ms, request.time_ms, request.busy_ms)
        result, names = m.Blocks(blocks=[], sources={}, notes=list(dict.fromkeys(finder.notes))), Counter[str]()
        # Numbered in the order of their calls, not of their times, so that stored replies fit another survey too.
        for each, ms in zip(found + others, times, strict=True):
            names[each.name] += 1
            if ms - each.floor_ms >= LEAST_SHARE * request.time_ms:
                task = f"{each.name}{f'_{names[each.name]}' * (names[each.name] > 1)}.py"
                result.sources[task] = each.source
                result.blocks.append(
                    Block(
                        task=task,
                        path=each.path,
                        instances=len({span.module for span in each.spans}),
                        calls=len(each.spans),
                        time_ms=ms,
                        floor_ms=each.floor_ms,
                        share=ms / request.time_ms,
                        in_baseline=any(each is other for other in found),
                    )
                )
        result.blocks.sort(key=lambda block: block.floor_ms - block.time_ms)
        return result

    def _with_output_layers(self, notes: list[str]) -> AbstractContextManager[None]:
        if not self._workload.trains:
            return nullcontext()
        try:
            with output_layers(self._loaded.model):
                self._loaded.run()
        except (AttributeError, TypeError):
            notes.append("The output layer and the loss cannot be one block, since the model or run uses the logits.")
            return nullcontext()
        return output_layers(self._loaded.model)

    def record(self, request: m.Record) -> m.Done:
        outputs.record(self._observe, self._loaded.model, self._workload.entries, request.file)
        return m.Done()

    def compare(self, request: m.Compare) -> m.Compared:
        before = self._counts()
        difference = outputs.compare(self._observe, request.file)
        counts = self._counts() - before
        return m.Compared(difference=difference, served=counts.pop("", 0), fallbacks=counts)

    def _counts(self) -> Counter[str]:
        """By the reason for falling back; served calls have none."""
        stats = self._export.stats(self._loaded.model).values() if self._export else []
        return sum((Counter({"": each["served"]} | each["fallbacks"]) for each in stats), Counter())
