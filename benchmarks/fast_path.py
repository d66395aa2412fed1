"""Compares the fast build path with stock load_inline.

    python benchmarks/fast_path.py share CHECKOUT    how many of 100 real candidates take the fast path
    python benchmarks/fast_path.py agree CHECKOUT    whether both paths agree on 10 of them
    python benchmarks/fast_path.py hard              both paths on tests/building/cases, with outputs; needs a GPU
    python benchmarks/fast_path.py calls             the cost of one call through each path's binding

CHECKOUT is a clone of github.com/ScalingIntelligence/KernelBenchLeaderboard. Candidates only ever run confined.
Cached builds are reused, so point KERNELAGENT_CACHE at an empty folder to measure times.
"""

import argparse
import os
import random
import statistics
import sys
import time
import timeit
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel

from kernelagent.errors import KernelAgentError
from kernelagent.sandbox.build.builder import Builder
from kernelagent.sandbox.build.request import BuildFailure, BuildRequest, Built
from kernelagent.sandbox.devices.gpus import list_gpus
from kernelagent.sandbox.isolation.confinement.policy import Policy
from kernelagent.sandbox.isolation.processes.channel import Channel, ChannelClosed
from kernelagent.sandbox.isolation.processes.warm import Warm
from kernelagent.schema.settings import cache_folder

CASES = Path(__file__).parents[1] / "tests" / "building" / "cases"


class Case(BaseModel):
    source: str
    task: str | None = None
    builds: dict[str, Built] = {}


class Requests(BaseModel):
    requests: list[BuildRequest]


class Output(BaseModel):
    values: list[float]
    error: float
    """The largest difference from the task's own output."""


def collect(channel: Channel) -> None:
    """In a confined process: which extensions a candidate asks for."""
    from unittest.mock import MagicMock

    from torch.utils import cpp_extension

    case, requests = channel.receive(Case), []

    def load_inline(*args, **kwargs):
        requests.append(BuildRequest.from_call(*args, **kwargs))
        return MagicMock()

    cpp_extension.load_inline = load_inline
    candidate = _execute(case.source)
    if case.task:
        candidate["ModelNew"](*_execute(case.task)["get_init_inputs"]())
    channel.send(Requests(requests=requests))


def forward(channel: Channel) -> None:
    """In a confined process: a candidate's output, with the given builds."""
    import torch
    from torch.utils import cpp_extension

    from kernelagent.sandbox.build.loading import load

    case = channel.receive(Case)
    cpp_extension.load_inline = lambda *args, **kwargs: load(
        case.builds[BuildRequest.from_call(*args, **kwargs).digest]
    )
    task, candidate = _execute(case.task), _execute(case.source)
    torch.manual_seed(0)
    reference = task["Model"](*task["get_init_inputs"]()).cuda()
    inputs = [tensor.cuda() for tensor in task["get_inputs"]()]
    model = candidate["ModelNew"](*task["get_init_inputs"]()).cuda()
    model.load_state_dict(reference.state_dict())
    with torch.no_grad():
        output = model(*inputs)
        error = (output - reference(*inputs)).abs().max().item()
    channel.send(Output(values=output.flatten().tolist(), error=error))


def _execute(source: str) -> dict:
    names = {"__name__": "candidate"}
    exec(source, names)
    return names


class Result(BaseModel):
    """Of one candidate on one path."""

    builds: dict[str, Built] = {}
    failure: str = ""
    seconds: float = 0

    @property
    def outcome(self) -> str:
        if self.failure:
            return self.failure.partition(":")[0]
        return "fast" if all(built.method == "fast" for built in self.builds.values()) else "stock"

    def __str__(self) -> str:
        return f"{self.outcome:<11} {self.seconds:6.1f} s"


class Bench:
    def __init__(self, warm: Warm, capability: str, jobs: int) -> None:
        self.warm, self.builder = warm, Builder(warm, capability, cache_folder())
        self.pool = ThreadPoolExecutor(jobs)

    def ask(self, function: str, case: Case, answer: type[BaseModel], *, gpu: bool = False):
        """The answer, or a sentence that says why there is none."""
        with self.warm.spawn(f"fast_path:{function}", Policy(read=[cache_folder()], gpu=gpu)) as child:
            try:
                child.channel.send(case)
                return child.channel.receive(answer, 300)
            except (ChannelClosed, TimeoutError):
                return f"the process {child.ending()}"

    def start(self, cases: list[Case], *, stock: bool) -> list[list[Future[Result]]]:
        """Starts every extension's build on its own, so that none waits for another of its file."""
        started = []
        for found in [self.ask("collect", case, Requests) for case in cases]:
            if isinstance(found, str) or not found.requests:
                started.append([self.pool.submit(Result, failure=f"no request: {found}")])
            else:
                started.append([self.pool.submit(self._build, request, stock) for request in found.requests])
        return started

    def both(self, cases: list[Case]) -> list[tuple[Result, Result]]:
        stock = self.start(cases, stock=True)
        self.builder.warm_up()
        return list(zip(map(merged, self.start(cases, stock=False)), map(merged, stock), strict=True))

    def _build(self, request: BuildRequest, stock: bool) -> Result:
        start = time.perf_counter()
        try:
            built = self.builder.build(request, stock=stock)
        except KernelAgentError as error:
            return Result(failure=f"fault: {error}")
        seconds = time.perf_counter() - start
        if isinstance(built, BuildFailure):
            return Result(failure=f"{built.status}: {built.message}", seconds=seconds)
        return Result(builds={request.digest: built}, seconds=seconds)


def merged(futures: list[Future[Result]]) -> Result:
    results = [future.result() for future in futures]
    return Result(
        builds={digest: built for result in results for digest, built in result.builds.items()},
        failure=next((result.failure for result in results if result.failure), ""),
        seconds=sum(result.seconds for result in results),
    )


def sample(options: argparse.Namespace) -> list[Path]:
    files = sorted((options.checkout / "docs" / "assets" / "solutions").glob("*.py"))
    if len(files) < 100:
        sys.exit(f"{options.checkout} has no docs/assets/solutions. Pass a clone of KernelBenchLeaderboard.")
    return random.Random(options.seed).sample(files, 100)


def share(bench: Bench, options: argparse.Namespace) -> bool:
    files, results = sample(options), []
    bench.builder.warm_up()
    for file, futures in zip(files, bench.start([Case(source=f.read_text()) for f in files], stock=False), strict=True):
        results.append(result := merged(futures))
        print(f"{file.stem}  {result}  {result.failure[:200]!r}", flush=True)
    built = [result for result in results if not result.failure]
    fast = [result.seconds for result in built if result.outcome == "fast"]
    print(f"{len(built)} of {len(files)} build, and {len(fast)} of those take the fast path.")
    if fast:
        print(f"Median on the fast path: {statistics.median(fast):.1f} s, with --jobs {options.jobs}.")
    return len(fast) >= 0.9 * len(built) > 0 and all(result.outcome != "fault" for result in results)


def agree(bench: Bench, options: argparse.Namespace) -> bool:
    files, agreed = sample(options)[:10], 0
    for file, (fast, stock) in zip(files, bench.both([Case(source=f.read_text()) for f in files]), strict=True):
        same = not (fast.failure or stock.failure) or fast.outcome == stock.outcome == "build_error"
        agreed += same
        print(f"{file.stem}  {fast}  {stock}  {'agree' if same else f'DIFFER {fast.failure!r} {stock.failure!r}'}")
    print(f"Both paths agree on {agreed} of {len(files)}.")
    return agreed == len(files)


def hard(bench: Bench, options: argparse.Namespace) -> bool:
    files = sorted(file for file in CASES.glob("*.py") if file.name != "task.py")
    cases = [Case(source=file.read_text(), task=(CASES / "task.py").read_text()) for file in files]
    pairs = bench.both(cases)
    remarks = list(bench.pool.map(lambda case, pair: compare(bench, case, pair), cases, pairs))
    for file, (fast, stock), remark in zip(files, pairs, remarks, strict=True):
        print(f"{file.stem:<16}  {fast}  {stock}  {remark or 'equal outputs'}")
    print(f"Both paths build, give equal outputs and match the task on {remarks.count('')} of {len(files)}.")
    return not any(remarks)


def compare(bench: Bench, case: Case, pair: tuple[Result, Result]) -> str:
    """What is wrong, if anything."""
    outputs = []
    for path, result in zip(("fast", "stock"), pair, strict=True):
        output = result.failure or bench.ask(
            "forward", case.model_copy(update={"builds": result.builds}), Output, gpu=True
        )
        if isinstance(output, str):
            return f"FAILED on the {path} path: {output}"
        if not output.error < 1e-4:
            return f"WRONG on the {path} path, by {output.error:.2g}"
        outputs.append(output.values)
    return "" if outputs[0] == outputs[1] else "DIFFERENT outputs"


def calls(bench: Bench, options: argparse.Namespace) -> bool:
    import torch

    from kernelagent.sandbox.build.loading import load

    source = "torch::Tensor first(torch::Tensor x, torch::Tensor y, double scale) { return x; }"
    request, x = BuildRequest.from_call("calls", source, functions="first"), torch.ones(1)
    for stock in (False, True):
        built = bench.builder.build(request, stock=stock)
        names = {"first": load(built).first, "x": x}
        best = min(timeit.repeat("first(x, x, 1.0)", timer=time.thread_time, number=100_000, globals=names))
        print(f"{built.method:<5}  {best * 10:.2f} µs a call")
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for run in (share, agree, hard, calls):
        command = commands.add_parser(run.__name__)
        command.set_defaults(run=run)
        command.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="builds at once")
        if run in (share, agree):
            command.add_argument("checkout", type=Path)
            command.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    gpu = next(iter(list_gpus()), None)
    if options.run is hard and gpu is None:
        sys.exit("`hard` runs the candidates, so it needs an NVIDIA GPU.")
    # The confined processes import this file.
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH", "")])
    with Warm(gpu and gpu.uuid) as warm:
        passed = options.run(Bench(warm, gpu.capability if gpu else "9.0", options.jobs), options)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
