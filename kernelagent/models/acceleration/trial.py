"""Patches the winners into the real workload, and keeps those that leave it accurate and make it faster."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from kernelagent.agent.observer import Observer
from kernelagent.errors import TaskError
from kernelagent.export.rendering import Checked, render
from kernelagent.models.acceleration.runners import Failed, Runner, Runners, Way
from kernelagent.models.workload import messages as m
from kernelagent.sandbox.judge.timing.estimates import median_interval
from kernelagent.schema.verdict import Ratio
from kernelagent.schema.workload import Outcome, Setting, Survey

_LESS_MEMORY, _SAME_SPEED = 0.95, 0.99


class Kernel(NamedTuple):
    checked: Checked
    libraries: dict[str, bytes]


class Trial:
    def __init__(self, survey: Survey, kernels: Mapping[str, Kernel], runners: Runners, module: str) -> None:
        """`module` is the name under which the user will import the export."""
        self._kernels, self._runners, self._module = kernels, runners, module
        settings = {each.name: Setting(**dict(each)) for each in survey.settings}
        self._plain, self._baseline = next(iter(settings.values())), Way(settings[survey.baseline.name])
        self._uncompiled = settings[survey.baseline.uncompiled or survey.baseline.name]
        self._outputs = runners.folder / "outputs.pt"
        self.rejected: dict[str, str] = {}

    def run(self, observer: Observer) -> Outcome:
        observer.stage("Loading and compiling the patched workload")
        setting, whole = self._baseline.setting, self._way(self._baseline.setting, self.kept)
        uncompiled = [
            Way(self._plain),
            self._way(self._uncompiled, self.kept),
            whole._replace(pretend=bool(setting.uncompiled)),
        ]
        self._runners.load_ahead(
            [*uncompiled, self._baseline, whole, *(self._without_each(setting) if self.kept[1:] else [])]
        )
        observer.stage("Comparing the patched model's outputs with those of a run in higher precision")
        self._record()
        if self._drop_inaccurate():
            observer.stage("Timing the patched workload")
            setting = self._fastest_setting()
        if len(self.kept) > 1:
            observer.stage("Timing it without each kernel in turn")
            self._drop_useless(setting)
        baseline, *patched = self._measure(self._baseline, *[self._way(setting, self.kept)] if self.kept else [])
        if baseline.error:
            raise TaskError(f"The workload fails in its baseline's setting. {baseline.error}")
        if patched and not (fault := _fault(patched[0]) or _no_gain(baseline, patched[0])):
            return self._success(baseline, patched[0])
        self.rejected |= dict.fromkeys(self.kept, fault) if patched else {}
        return Outcome(rejected=self.rejected, baseline=baseline.timed, usage=baseline.way.setting.lines)

    @property
    def kept(self) -> list[str]:
        return [task for task in self._kernels if task not in self.rejected]

    def source(self, tasks: Collection[str], setting: Setting) -> str:
        return render([self._kernels[task].checked for task in tasks], self._usage(tasks, setting))

    def _record(self) -> None:
        (runner,) = self._runners.hold([Way(self._plain)])
        try:
            runner.ask(m.Record(file=self._outputs), m.Done)
        except Failed as failure:
            raise TaskError(f"The workload fails without any kernel. {failure}") from None
        self._runners.drop(runner)  # Its model is in higher precision now.

    def _drop_inaccurate(self) -> bool:
        """One at a time, that without which the error is the least. Says whether any is left."""
        while self.kept:
            (whole,) = self._measure(self._way(self._uncompiled, self.kept), timed=False)
            if not (fault := _fault(whole)):
                return True
            others = self._measure(*self._without_each(self._uncompiled), timed=False) if self.kept[1:] else [whole]
            self.rejected[min(zip(map(_excess, others), self.kept, strict=True))[1]] = fault
        return False

    def _fastest_setting(self) -> Setting:
        """Large kernels may leave a compiler nothing to do but harm."""
        settings = {each.name: each for each in (self._baseline.setting, self._uncompiled)}.values()
        _, *patched = self._measure(self._baseline, *(self._way(setting, self.kept) for setting in settings))
        return min(patched, key=lambda runner: math.inf if _fault(runner) else runner.ms).way.setting

    def _drop_useless(self, setting: Setting) -> None:
        """If none shows a gain of its own, they may still have one together."""
        tasks = self.kept
        _, whole, *others = self._measure(self._baseline, self._way(setting, tasks), *self._without_each(setting))
        faults = {task: _no_gain(other, whole) for task, other in zip(tasks, others, strict=True) if not other.error}
        if not whole.error and not all(faults.values()):
            self.rejected |= {task: fault for task, fault in faults.items() if fault}

    def _success(self, baseline: Runner, patched: Runner) -> Outcome:
        setting = patched.way.setting
        (counted,) = self._measure(
            self._way(setting, self.kept)._replace(pretend=bool(setting.uncompiled)), timed=False
        )
        calls = counted.compared.served + sum(counted.compared.fallbacks.values()) if counted.compared else 0
        if setting.uncompiled and any("function" in self._kernels[task].checked.verdict.lacks for task in self.kept):
            calls = 0  # They were counted uncompiled, and compiled such a kernel takes none.
        return Outcome(
            rejected=self.rejected,
            baseline=baseline.timed,
            patched=patched.timed,
            speedup=_speedup(baseline, patched),
            served=counted.compared.served / calls if counted.compared and calls else None,
            difference=patched.compared.difference if patched.compared else None,
            usage=self._usage(self.kept, setting),
        )

    def _measure(self, *ways: Way, timed: bool = True) -> list[Runner]:
        return self._runners.measure(ways, self._outputs, timed=timed)

    def _without_each(self, setting: Setting) -> list[Way]:
        return [self._way(setting, [other for other in self.kept if other != task]) for task in self.kept]

    def _way(self, setting: Setting, tasks: list[str]) -> Way:
        """The libraries lie where a wheel has them."""
        folder = self._runners.folder / "-".join(str(list(self._kernels).index(task)) for task in tasks)
        files = {Path("build", path): x for task in tasks for path, x in self._kernels[task].libraries.items()}
        for path, content in (
            files | {Path("kernelagent_export.py"): self.source(tasks, self._plain).encode()}
        ).items():
            if not (folder / path).exists():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(content)
        return Way(setting, folder / "kernelagent_export.py")

    def _usage(self, tasks: Collection[str], setting: Setting) -> list[str]:
        packs = any("weights" in self._kernels[task].checked.verdict.lacks for task in tasks)
        patch = f"{self._module}.patch(model{', frozen=True' * packs})"
        run = ["run(model)"] if self._runners.trains else ["with torch.no_grad():", "    run(model)"]
        return [f"import {self._module}", patch, *setting.lines, *run]


def _speedup(without: Runner, with_kernels: Runner) -> Ratio:
    low, speedup, high = median_interval([a / b for a, b in zip(without.times, with_kernels.times, strict=False)])
    return Ratio(speedup=speedup, low=low, high=high)


def _no_gain(without: Runner, with_kernels: Runner) -> str:
    """In training, less memory at the same speed is a gain too."""
    if not with_kernels.times or (ratio := _speedup(without, with_kernels)).low > 1:
        return ""
    before, after = without.peak_bytes, with_kernels.peak_bytes
    if without.trains and before and after and after <= _LESS_MEMORY * before and ratio.speedup >= _SAME_SPEED:
        return ""
    return f"the workload is no faster with it: {ratio.speedup:.2f}x ({ratio.low:.2f} to {ratio.high:.2f})"


def _excess(runner: Runner) -> float:
    found = runner.compared.difference if runner.compared and not runner.error else None
    return found.error / max(found.allowed, 1e-30) if found else math.inf


def _fault(runner: Runner) -> str:
    if runner.error or not runner.compared:
        return f"the patched workload fails. {runner.error}"
    found = runner.compared.difference
    told = f"the patched model's error is {found.error:.2e}, where the plain model's is {found.plain:.2e}"
    return told if _excess(runner) > 1 else ""
