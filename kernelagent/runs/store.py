"""A run's folder. docs/reference.md lists the files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from kernelagent.runs.exchange import Reply, Request
from kernelagent.runs.folder import Damaged, Folder
from kernelagent.runs.layout import Layout
from kernelagent.runs.migrations import since
from kernelagent.runs.record import FORMAT, Attempt, Bench, Header, Plan, Run, SweepPoint
from kernelagent.schema.profile import Trace
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import Verdict

RUN = Layout("run", Header, written_first={"task", "benches"})
BEST = "best.py"
REPLY_RESERVE_BYTES = 2 << 20
T = TypeVar("T")


class _Sweep(BaseModel):
    variants: list[SweepPoint] = []


def read_run(path: Path) -> Run:
    """The run at `path` as it stands. It takes no lock and writes nothing."""
    header, folder = RUN.read_header(path), RUN.migrated(path)
    bench = f"benches/{header.bench}.json"
    ids = [name for name in folder.names("attempts") if name.isascii() and name.isdigit()]
    attempts = (_read_attempt(folder, id, header.bench) for id in sorted(ids, key=int))
    run = Run(
        folder=path,
        header=header,
        task=_read_task(folder, header),
        bench=_needed(folder, bench, folder.model(bench, Bench)),
        attempts=[attempt for attempt in attempts if attempt],
    )
    for migration in since(header.format):
        migration.of_run(run)
    return run


def _read_task(folder: Folder, header: Header) -> Task:
    def source(name: str) -> str:
        return _needed(folder, f"task/{name}", folder.text(f"task/{name}"))

    try:
        return Task(filename=header.task, source=source(header.task), helpers={n: source(n) for n in header.helpers})
    except ValidationError as error:
        raise folder.damaged(RUN.header, error.errors()[0]["msg"]) from None


def _read_attempt(folder: Folder, id: str, bench: int) -> Attempt | None:
    if not (plan := folder.model(f"attempts/{id}/plan.json", Plan)):
        if "reply.json" in (names := folder.names(f"attempts/{id}")) and "plan.json" not in names:
            raise folder.damaged(f"attempts/{id}/plan.json", "it is missing")
        return None
    if plan.id != id:
        raise folder.damaged(f"attempts/{id}/plan.json", f"it belongs to attempt {plan.id}")
    # Read from last written to first, so that a running search never seems to have skipped a file.
    attempt = Attempt(
        **plan.model_dump(),
        **_read_measurements(folder, id, bench),
        code=folder.text(f"attempts/{id}/candidate.py"),
        reply=folder.model(f"attempts/{id}/reply.json", Reply),
        request=folder.model(f"attempts/{id}/request.json", Request),
    )
    if attempt.asked and attempt.verdict:
        _needed(folder, f"attempts/{id}/reply.json", attempt.reply)
    if not attempt.asked or (attempt.verdict and attempt.verdict.status == "ok"):
        _needed(folder, f"attempts/{id}/candidate.py", attempt.code)
    return attempt


def _read_measurements(folder: Folder, id: str, bench: int) -> dict[str, Any]:
    """All of them can be taken again, so a damaged one does not block the run."""
    try:
        return {
            "variants": (folder.model(f"attempts/{id}/sweep-{bench}.json", _Sweep) or _Sweep()).variants,
            "trace": folder.model(f"attempts/{id}/trace-{bench}.json", Trace),
            "recheck": folder.model(f"attempts/{id}/recheck-{bench}.json", Verdict),
            "verdict": folder.model(f"attempts/{id}/verdict-{bench}.json", Verdict),
        }
    except Damaged as error:
        message = f"{error.name} is damaged ({error.cause}), so `kernelagent resume` judges this attempt again."
        return {"verdict": Verdict(candidate=id, status="harness_error", message=message)}


def _needed(folder: Folder, name: str, content: T | None) -> T:
    if content is None:
        raise folder.damaged(name, "it is missing")
    return content


class Store:
    """The one writer of a run. Each method puts a step on the disk, and only then into `run`."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._folder = Folder(run.folder)

    def save_header(self, **changes: object) -> None:
        header = Header.model_validate({**dict(self.run.header), **changes})
        if _asks_for_more(header, self.run.header):
            header.renewed = self.run.last_number
        self._folder.write(RUN.header, header)
        self.run.header = header

    def change_bench(self, bench: Bench) -> None:
        """Earlier verdicts stay on the disk, and no longer count. All that counts is then in the present format."""
        number = self.run.header.bench + 1
        self._folder.write(f"benches/{number}.json", bench)
        self.save_header(bench=number, format=FORMAT)
        self.run.bench = bench
        for attempt in self.run.attempts:
            attempt.verdict = attempt.recheck = attempt.trace = None
            attempt.variants = []

    def save_bench(self, bench: Bench) -> None:
        """More has been learnt of the task on the same one."""
        self._folder.write(f"benches/{self.run.header.bench}.json", bench)
        self.run.bench = bench

    def save_request(self, plan: Plan, request: Request) -> Attempt:
        """Begins an attempt, in place of an unanswered one with the same number."""
        self._folder.write(f"attempts/{plan.id}/request.json", request)
        return self._begin(plan, request=request)

    def save_candidate(self, plan: Plan, code: str) -> Attempt:
        """Begins an attempt that needs no reply."""
        self._folder.write(f"attempts/{plan.id}/candidate.py", code)
        return self._begin(plan, code=code)

    def replace_request(self, attempt: Attempt, request: Request) -> None:
        self._folder.write(f"attempts/{attempt.id}/request.json", request)
        attempt.request = request

    def withdraw(self, attempt: Attempt) -> None:
        """Takes back an attempt whose reply will never come."""
        for name in ("plan.json", "request.json"):
            self._folder.remove(f"attempts/{attempt.id}/{name}")
        with contextlib.suppress(OSError):
            self._folder.path(f"attempts/{attempt.id}").rmdir()
        self.run.attempts = [other for other in self.run.attempts if other is not attempt]

    @contextlib.contextmanager
    def room_for_reply(self, attempt: Attempt) -> Iterator[None]:
        """A full disk must show before a reply is paid for, not after."""
        name = f"attempts/{attempt.id}/reply.json"
        self._folder.reserve(name, REPLY_RESERVE_BYTES)
        try:
            yield
        finally:
            self._folder.release(name)

    def save_reply(self, attempt: Attempt, reply: Reply) -> None:
        name = f"attempts/{attempt.id}/reply.json"
        try:
            self._folder.write(name, reply)
        except KeyboardInterrupt:
            self._folder.write(name, reply)  # It is paid for.
            raise
        attempt.reply = self._folder.model(name, Reply)

    def save_code(self, attempt: Attempt, code: str) -> None:
        self._folder.write(f"attempts/{attempt.id}/candidate.py", code)
        attempt.code = code

    def save_verdict(self, attempt: Attempt, verdict: Verdict) -> None:
        if attempt.verdict and not attempt.judged:  # One of these may be the damaged one.
            for kind in ("sweep", "trace", "recheck"):
                self._folder.remove(f"attempts/{attempt.id}/{kind}-{self.run.header.bench}.json")
        attempt.verdict = self._save_judgement(attempt, "verdict", verdict)
        self.save_best()

    def save_recheck(self, attempt: Attempt, verdict: Verdict) -> None:
        attempt.recheck = self._save_judgement(attempt, "recheck", verdict)
        self.save_best()

    def save_trace(self, attempt: Attempt, trace: Trace) -> None:
        self._folder.write(f"attempts/{attempt.id}/trace-{self.run.header.bench}.json", trace)
        attempt.trace = trace

    def save_variant(self, attempt: Attempt, variant: SweepPoint) -> None:
        """In place of one with the same constants."""
        variants = [*(other for other in attempt.variants if other.constants != variant.constants), variant]
        self._folder.write(f"attempts/{attempt.id}/sweep-{self.run.header.bench}.json", _Sweep(variants=variants))
        attempt.variants = variants

    def save_best(self) -> None:
        """`best.py` is a copy for people; nothing reads it back."""
        best = self.run.best
        if best is None or best.code is None:
            self._folder.remove(BEST)
        else:
            self._folder.write(BEST, best.code)

    def _begin(self, plan: Plan, request: Request | None = None, code: str | None = None) -> Attempt:
        # A kill may have left the first file of another attempt with this number.
        self._folder.remove(f"attempts/{plan.id}/{'candidate.py' if request else 'request.json'}")
        self._folder.write(f"attempts/{plan.id}/plan.json", plan)
        attempt = Attempt(**plan.model_dump(), request=request, code=code)
        others = [other for other in self.run.attempts if other.id != plan.id]
        self.run.attempts = sorted([*others, attempt], key=lambda each: each.number)
        return attempt

    def _save_judgement(self, attempt: Attempt, kind: str, verdict: Verdict) -> Verdict:
        verdict = verdict.model_copy(update={"candidate": attempt.id})
        self._folder.write(f"attempts/{attempt.id}/{kind}-{self.run.header.bench}.json", verdict)
        return verdict


def _asks_for_more(new: Header, old: Header) -> bool:
    """Then a search that has stopped of its own accord goes on."""
    models = {header.endpoint.model if header.endpoint else None for header in (new, old)}
    return new.budget.exceeds(old.budget) or new.steering != old.steering or len(models) > 1


@contextlib.contextmanager
def create_run(path: Path, header: Header, task: Task, bench: Bench) -> Iterator[Store]:
    with RUN.claimed(path) as folder:
        for name, source in {task.filename: task.source, **task.helpers}.items():
            folder.write(f"task/{name}", source)
        folder.write(f"benches/{header.bench}.json", bench)
        folder.write(RUN.header, header)  # Last, because it is what makes the folder a run.
        yield Store(Run(folder=path, header=header, task=task, bench=bench))


@contextlib.contextmanager
def open_run(path: Path) -> Iterator[Store]:
    with RUN.locked(path):
        yield Store(read_run(path))
