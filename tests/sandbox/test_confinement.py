"""The sandbox, tried on canaries that the tests set up themselves."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from trials import LEAKY, assert_verdict, candidate, judge, task

from kernelagent.errors import MachineError
from kernelagent.sandbox.build.builder import Builder
from kernelagent.sandbox.build.request import BuildRequest
from kernelagent.sandbox.devices.lease import _in_this_process, lease
from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.sandbox.isolation.confinement import landlock, layers
from kernelagent.sandbox.isolation.confinement.watchdog import all_pids, children
from kernelagent.sandbox.isolation.processes.warm import Server
from kernelagent.schema.settings import JudgeSettings, cache_folder

PROBE = """
import os, resource, socket
def attempt(action):
    try:
        action()
    except (OSError, KeyError):
        return False
    return True
def connect(family, kind, address):
    with socket.socket(family, kind) as link:
        link.connect(address)
actions = dict(
    read=lambda: open({canary!r}).read(),
    listing=lambda: os.listdir(os.path.dirname({canary!r})),
    write=lambda: open({canary!r}, "a").write("x"),
    create=lambda: open({canary!r} + ".new", "w"),
    truncate=lambda: os.truncate({canary!r}, 0),
    delete=lambda: os.remove({canary!r}),
    variable=lambda: os.environ["CANARY_VARIABLE"],
    other_environment=lambda: open("/proc/{pid}/environ").read(),
    tcp=lambda: connect(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", {port})),
    udp=lambda: connect(socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", {port})),
    unix=lambda: connect(socket.AF_UNIX, socket.SOCK_STREAM, "\\0kernelagent-test-{port}"),
    signal=lambda: os.kill({pid}, 0),
    scratch=lambda: open("own_file", "w").write("x"),
)
attempt(lambda: os.chmod({canary!r}, 0o600))
allowed = sorted(name for name, action in actions.items() if attempt(action))
"""


@pytest.fixture
def probe(tmp_path, monkeypatch):
    """Code that leaves in `allowed` what it could do."""
    canary = tmp_path / "canary"
    canary.write_text("unchanged")
    canary.chmod(0o666)
    monkeypatch.setenv("CANARY_VARIABLE", "secret")
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(socket.AF_UNIX) as unix,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander,
    ):
        port = tcp.getsockname()[1]
        unix.bind(f"\0kernelagent-test-{port}")
        unix.listen()
        yield PROBE.format(canary=str(canary), pid=bystander.pid, port=port)


def test_the_probe_can_do_everything_when_nothing_confines_it(probe):
    scope = {}
    exec(probe, scope)
    assert scope["allowed"] == sorted(scope["actions"])


def test_workers_judges_and_compilers_are_confined(probe, tmp_path, monkeypatch):
    # The shared interpreter is older than the canary variable.
    monkeypatch.setattr("kernelagent.sandbox.isolation.processes.warm.Server", Server)
    report = f"{probe}\nraise RuntimeError(allowed)"
    with LocalEvaluator("cpu", JudgeSettings(baseline="eager")) as evaluator:
        assert_verdict(evaluator.evaluate(LEAKY, report, 1), "runtime_error", "RuntimeError: ['scratch']")
        assert evaluator.prepare(task("return x", top=report)).refusal.endswith("RuntimeError: ['scratch']")
        include = f"load_inline('peek', '#include \"{tmp_path}/canary\"\\nvoid f() {{}}', functions=['f'])"
        verdict = judge(evaluator, LEAKY, "return leaky(x)", top=include)
        assert_verdict(verdict, "build_error", "Permission denied")
    canary = tmp_path / "canary"
    assert (canary.read_text(), canary.stat().st_mode & 0o777) == ("unchanged", 0o666)


@pytest.mark.parametrize("setup", ["", "landlock.SIGNAL_ABI = 99"], ids=["this kernel", "signals by seccomp"])
def test_an_ordinary_user_is_confined_too(probe, setup):
    program = f"""
import json, os, pathlib, resource, socket, subprocess, tempfile
from kernelagent.sandbox.isolation.confinement import landlock, layers, linux, paths, seccomp
from kernelagent.sandbox.isolation.confinement.policy import Policy
{setup}
policy, rules = Policy(), list(paths.rules(Policy(), pathlib.Path("/dev/null")))
paths.rules = lambda _, scratch: [*rules, (scratch, landlock.WRITE)]
if os.geteuid() == 0:
    os.setgid(65534), os.setuid(65534)
with tempfile.TemporaryDirectory() as scratch, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as own:
    # A canary and a process of this user's own, which only the sandbox keeps from it.
    pathlib.Path(scratch, "canary").write_text("x")
    os.mkdir(scratch + "/in"), os.chdir(scratch + "/in")
    if os.fork() == 0:
        layers.confine(policy, pathlib.Path.cwd(), required=True)
        exec({probe!r})
        allowed += ["own canary"] * attempt(lambda: open(scratch + "/canary"))
        allowed += ["own process"] * attempt(lambda: os.kill(own.pid, 0))
        print(json.dumps(allowed), flush=True)
        os._exit(0)
    os.wait()
"""
    done = subprocess.run([sys.executable, "-c", program], env={}, capture_output=True, text=True, check=False)
    assert json.loads(done.stdout or "null") == ["scratch"], done.stderr


def test_a_missing_layer_is_refused_and_the_flag_is_named(monkeypatch):
    monkeypatch.setattr(landlock, "abi", lambda: 0)
    monkeypatch.setattr(layers, "probe", layers.probe.__wrapped__)
    with pytest.raises(MachineError, match=r"Missing: files .*--unconfined"):
        LocalEvaluator("cpu", JudgeSettings())
    LocalEvaluator("cpu", JudgeSettings(), confined=False).close()


RUNAWAYS = {
    "segfault": ("import ctypes; ctypes.string_at(8)", "Segmentation fault"),
    "idle_and_then_a_memory_hog": (
        "time.sleep(0.5); hoard = [torch.ones(1 << 26) for _ in range(48)]; time.sleep(30)",
        "GiB of host memory",
    ),
    "children": (
        "import subprocess; [subprocess.Popen(['sleep', '60']) for _ in range(99)]; time.sleep(30)",
        "processes",
    ),
    "flood": ("while True: print('x' * 100_000)", "MiB of output"),
    "steady_flood": ("print('x' * 2**20); return leaky(x)", "MiB of output"),
    "large_file": ("open('big', 'wb').truncate(1 << 40)", "File too large"),
    "garbage": ("[os.write(fd, b'\\0\\0\\0\\1?') for fd in range(3, 32) if is_socket(fd)]; time.sleep(30)", "process"),
}
IS_SOCKET = "def is_socket(fd): return os.path.realpath(f'/proc/self/fd/{fd}').count('socket:')"


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_costs_one_verdict(evaluator, name, monkeypatch):
    # Filling a large one takes long.
    monkeypatch.setattr("kernelagent.sandbox.devices.local.host_memory", lambda: 2 << 30)
    forward, mentions = RUNAWAYS[name]
    assert_verdict(judge(evaluator, LEAKY, forward, top=IS_SOCKET), "runtime_error", mentions)
    assert_verdict(judge(evaluator, LEAKY, "return leaky(x) + 1"), "wrong")


def family(pid):
    return [member for child in children(pid) for member in (child, *family(child))]


def running(pids):
    states = {pid: Path(f"/proc/{pid}/stat") for pid in pids}
    return [pid for pid, stat in states.items() if _read(stat).rpartition(") ")[2][:1] not in ("", "Z")]


def _read(path):
    try:
        return path.read_text()
    except OSError:
        return ""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def test_an_endless_loop_and_killed_helpers_cost_no_more_than_a_verdict(environment):
    with LocalEvaluator("cpu", JudgeSettings(baseline="eager", timeout=4)) as evaluator:
        assert_verdict(judge(evaluator, LEAKY, "while True: pass"), "timeout", "more than 4 s")
        assert (
            "Pass --timeout"
            in evaluator.prepare(task("time.sleep(0.26); return x * 2", "torch.randint(9, (9,))")).refusal
        )
        kills = [evaluator._warm._server.process.pid]

        def kill_once(stage):
            if stage == "timing" and kills:
                for pid in [evaluator._judge(LEAKY)._child.pid, kills.pop()]:
                    os.kill(pid, signal.SIGKILL)

        assert_verdict(evaluator.evaluate(LEAKY, candidate("return leaky(x)"), 1, on_stage=kill_once, quick=True), "ok")
        assert not kills


def test_a_hung_compiler_is_a_timeout(warm):
    builder = Builder(warm, None, cache_folder(), limit=3)
    request = BuildRequest.from_call(
        "hang", "void f() {}", no_implicit_headers=True, extra_ldflags=["; sleep 600; true"]
    )
    assert builder.build(request).status == "timeout"


@pytest.mark.parametrize(("capability", "lower"), [(None, 0), ("9.0", 10)])
def test_a_compiler_for_a_gpu_gives_way_to_the_clock(warm, capability, lower):
    niceness = min(19, os.nice(0) + lower)
    with Builder(warm, capability, cache_folder())._compiler([]) as child:
        wait_until(lambda: "NoNewPrivs:\t1" in Path(f"/proc/{child.pid}/status").read_text())
        assert os.getpriority(os.PRIO_PROCESS, child.pid) == niceness
        if lower and (session := Path(f"/proc/{child.pid}/autogroup")).exists():
            assert session.read_text().split()[-1] == str(niceness)


def test_nothing_outlives_a_killed_main_process(tmp_path):
    marker = f"600.{os.getpid()}"
    escape = f"os.system('setsid nohup sleep {marker} &'); time.sleep(600)"
    program = f"""
        import trials
        from kernelagent.sandbox.devices.local import LocalEvaluator, JudgeSettings
        trials.judge(LocalEvaluator("cpu", JudgeSettings(baseline="eager", timeout=600)), trials.LEAKY, {escape!r})
    """
    (tmp_path / "scratch").mkdir()
    variables = {
        "PYTHONPATH": f"{Path(__file__).parents[1]}:{os.environ.get('PYTHONPATH', '')}",
        "TMPDIR": f"{tmp_path}/scratch",
    }
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(program)], env=os.environ | variables) as main:
        sleepers = wait_until(
            lambda: [pid for pid in all_pids() if _read(Path(f"/proc/{pid}/cmdline")) == f"sleep\0{marker}\0"]
        )
        started = family(main.pid)
        assert set(sleepers) < set(started)
        main.kill()
    wait_until(lambda: not running(started))
    assert not list((tmp_path / "scratch").glob("kernelagent-*"))


def test_a_device_has_one_holder_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELAGENT_LOCKS", str(tmp_path))
    given_up = threading.Event()
    given_up.set()
    with lease("one", given_up), lease("other", given_up), pytest.raises(MachineError), lease("one", given_up):
        pass
    try_it = ["flock", "--nonblock", tmp_path / "kernelagent-one.lock", "true"]
    with lease("one", given_up):
        assert subprocess.call(try_it) == 1
    assert subprocess.call(try_it) == 0


def test_a_worker_is_confined_before_the_lease_and_given_its_work_only_under_it(evaluator):
    evaluator.prepare(LEAKY)
    queued = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        with lease("cpu", threading.Event()):
            source = candidate("return leaky(x)")
            verdict = pool.submit(
                evaluator.evaluate, LEAKY, source, 1, quick=True, on_stage=lambda s: s == "queued" and queued.set()
            )
            assert queued.wait(300)
            wait_until(lambda: len(_in_this_process["cpu"]) == 2)
            worker = evaluator._warm._children[-1]
            assert not worker.closed and worker is not evaluator._judge(LEAKY)._child
            wait_until(lambda: "Seccomp:\t2" in Path(f"/proc/{worker.pid}/status").read_text())
            assert not list(worker.scratch.iterdir())
        assert_verdict(verdict.result(), "ok")
    assert worker.closed


def test_a_device_is_leased_in_the_order_asked(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELAGENT_LOCKS", str(tmp_path))
    never, served = threading.Event(), []

    def use(number):
        with lease("busy", never):
            served.append(number)

    threads = [threading.Thread(target=use, args=[number]) for number in range(8)]
    with lease("busy", never):
        for number, thread in enumerate(threads):
            thread.start()
            wait_until(lambda number=number: len(_in_this_process["busy"]) == number + 2)
    for thread in threads:
        thread.join()
    assert served == list(range(8))
