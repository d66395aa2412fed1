"""A run's folder. docs/run-format.md describes the files."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from kernelagent.errors import MachineError, UsageError
from kernelagent.runs.exchange import Reply, Request
from kernelagent.runs.folder import Damaged, Folder
from kernelagent.runs.migrations import since
from kernelagent.runs.record import FORMAT, Attempt, Bench, Header, Plan, Run, SweepPoint
from kernelagent.schema.profile import Trace
from kernelagent.schema.task import Task
from kernelagent.schema.verdict import Verdict

HEADER = "run.json"
BEST = "best.py"
LOCK = ".kernelagent-lock"
REPLY_RESERVE_BYTES = 2 << 20
T = TypeVar("T")


class _Versioned(BaseModel):
    format: int


class _Sweep(BaseModel):
    variants: list[SweepPoint] = []


def read_run(path: Path) -> Run:
    """The run at `path` as it stands. It takes no lock and writes nothing."""
    header = read_header(path)
    folder = migrated(Folder(path), HEADER, FORMAT)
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


def read_header(path: Path) -> Header:
    folder = Folder(path)
    if not (header := migrated(folder, HEADER, FORMAT).model(HEADER, Header)):
        raise UsageError(f"{path} is not a run: it has no {HEADER}. `kernelagent runs` lists the stored runs.")
    return header


def migrated(folder: Folder, name: str, known: int) -> Folder:
    """The folder, read through the migrations from the format that this file names. A later one is refused."""
    if (found := folder.model(name, _Versioned)) and found.format > known:
        raise UsageError(
            f"{folder.root} has format {found.format}, and this version reads up to {known}. Upgrade kernelagent."
        )
    return Folder(folder.root, [migration.of_object for migration in since(found.format if found else known)])


def _read_task(folder: Folder, header: Header) -> Task:
    def source(name: str) -> str:
        return _needed(folder, f"task/{name}", folder.text(f"task/{name}"))

    try:
        return Task(filename=header.task, source=source(header.task), helpers={n: source(n) for n in header.helpers})
    except ValidationError as error:
        raise folder.damaged(HEADER, error.errors()[0]["msg"]) from None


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
        self._folder.write(HEADER, header)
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
    with claimed(path, require_vacant) as folder:
        for name, source in {task.filename: task.source, **task.helpers}.items():
            folder.write(f"task/{name}", source)
        folder.write(f"benches/{header.bench}.json", bench)
        folder.write(HEADER, header)  # Last, because it is what makes the folder a run.
        yield Store(Run(folder=path, header=header, task=task, bench=bench))


@contextlib.contextmanager
def open_run(path: Path) -> Iterator[Store]:
    read_header(path)  # No lock file is left in a folder that is not a run.
    with locked(Folder(path)):
        yield Store(read_run(path))


def require_vacant(path: Path) -> None:
    """A new run needs a folder that is absent, empty, or left by a kill before its run began."""
    if path.is_file():
        raise UsageError(f"{path} is a file. Name a new or empty folder with --run-dir.")
    names = set(Folder(path).names("."))
    if HEADER in names:
        raise UsageError(f"{path} already holds a run. Go on with `kernelagent resume`, or name another --run-dir.")
    if names and not (LOCK in names and names <= {LOCK, "task", "benches", f".{HEADER}.draft"}):
        raise UsageError(f"{path} is not empty. Name a new or empty folder with --run-dir.")


@contextlib.contextmanager
def claimed(path: Path, require_vacant: Callable[[Path], None]) -> Iterator[Folder]:
    """A new folder, locked. It is looked at again under the lock, since another process may have been quicker."""
    require_vacant(path)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MachineError(f"Cannot create {path}: {error.strerror}. Name another place with --run-dir.") from None
    folder = Folder(path)
    with locked(folder):
        require_vacant(path)
        yield folder


@contextlib.contextmanager
def locked(folder: Folder) -> Iterator[None]:
    """The kernel drops the lock when its process dies, so none is ever stale."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(folder.path(LOCK), os.O_RDWR | os.O_CREAT, 0o666)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another process is working on {folder.root}. Wait for it, or stop it.") from None
        except OSError as error:
            raise MachineError(f"Cannot lock {folder.root}: {error.strerror}. Use a writable folder.") from None
        yield
