"""Run by test_ray.py, inside its network namespace. They share one cluster, whose head is the last to go."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import trials

from kernelagent.errors import MachineError, TaskError, UsageError
from kernelagent.sandbox.devices.opening import open_evaluator
from kernelagent.sandbox.evaluator import Rival
from kernelagent.schema.settings import JudgeSettings

CANARY = "sk-canary-5e1f"
EAGER = JudgeSettings(baseline="eager")
A, B = (trials.task("return F.leaky_relu(x, 0.125)", f"torch.rand({rows}, 33)") for rows in (5, 6))


@pytest.fixture(scope="module", autouse=True)
def cluster(environment):
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"] or not (Path.home() / "ray_bootstrap_config.yaml").exists():
        pytest.skip("Ray is started only in the network namespace that test_ray.py makes")
    from ray.cluster_utils import Cluster

    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    head = {"include_dashboard": False, "_system_config": quick, "env_vars": {"TMPDIR": str(scratch("head"))}}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    yield cluster
    cluster.shutdown()


@contextmanager
def second_node(cluster, **options):
    node = cluster.add_node(**options)
    try:
        yield node
    finally:
        if node in cluster.worker_nodes:
            cluster.remove_node(node)


def processes_with(text, where="cmdline"):
    """Those of this network namespace."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_ours = (process / "ns/net").readlink() == Path("/proc/self/ns/net").readlink()
            if is_ours and text.encode() in (process / where).read_bytes():
                found.add(int(process.name))
    return found


def nothing_is_left():
    return not processes_with("ray::Actor") | processes_with("kernelagent.sandbox.")


def scratch(node):
    """A node's TMPDIR, in which its candidates run."""
    (folder := Path.home() / node).mkdir(exist_ok=True)
    return folder


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def refusal(error, address, device="cpu"):
    with pytest.raises(error) as caught, open_evaluator(device, EAGER, ray=address):
        pass
    return str(caught.value)


def test_wrong_options(cluster):
    for address in ("local", "ray://127.0.0.1:10001", "", "127.0.0.1:70000"):
        assert "HOST:PORT" in refusal(UsageError, address)
    assert "Ray assigns the GPUs" in refusal(UsageError, cluster.address, "cuda:1")
    assert "has no GPU" in refusal(UsageError, cluster.address, "all")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        assert "Cannot reach the Ray cluster" in refusal(MachineError, f"127.0.0.1:{silent.getsockname()[1]}")


def test_a_nodes_digest_covers_the_records(monkeypatch, tmp_path):
    from kernelagent.sandbox.devices.cluster.actor import code_digest

    monkeypatch.setattr("kernelagent.__file__", str(tmp_path / "__init__.py"))
    before = code_digest()
    (tmp_path / "schema").mkdir()
    (tmp_path / "schema/verdict.py").write_text("changed = True")
    assert code_digest() != before


def test_a_node_that_is_not_set_up(cluster, tmp_path):
    """It claims a GPU, so `auto` goes to it alone."""
    shadow = tmp_path / "path" / "kernelagent.py"
    shadow.parent.mkdir()
    path = f"{shadow.parent}:{Path(__file__).parents[3]}"
    with second_node(cluster, num_gpus=1, env_vars={"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "99"}):
        shadow.write_text("raise ModuleNotFoundError('kernelagent')")
        assert "lacks kernelagent" in refusal(MachineError, cluster.address, "auto")
        wait_until(nothing_is_left)
        shadow.write_text("")
        assert "has another version" in refusal(MachineError, cluster.address, "auto")
        wait_until(nothing_is_left)
        shadow.unlink()
        told = refusal(MachineError, cluster.address, "auto")
        assert "): There is no device cuda" in told or "): CUDA_VISIBLE_DEVICES is 99" in told


@contextmanager
def batch(cluster, hangs_on):
    """A real `kernelagent batch`, from the moment that a candidate is running on that node, where it never ends."""
    hang = f"if '/{hangs_on}/' in os.getcwd():\n    open('at-work', 'w').close()\n    time.sleep(900)\n"
    Path("tasks").mkdir()
    for name, task in {"a": A, "b": B}.items():
        Path(f"tasks/{name}.py").write_text(task.source)
        Path(f"replies/{name}").mkdir(parents=True)
        for number, forward in enumerate([f"{hang}return leaky(x)", "return -leaky(x)"]):
            Path(f"replies/{name}/{number}.txt").write_text(f"```python\n{trials.candidate(forward)}```")
    options = f"tasks --replies replies --ray {cluster.address} --device cpu --baseline eager --timeout 900 --json"
    command = [sys.executable, "-m", "kernelagent", "batch", *options.split()]
    environment = os.environ | {"OPENAI_API_KEY": CANARY, "ANY_OTHER": CANARY}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as driver:
        try:
            wait_until(lambda: driver.poll() is not None or any(scratch(hangs_on).glob("*/at-work")))
            assert driver.poll() is None
            yield driver
        finally:
            driver.kill()


def test_a_batch_survives_a_lost_node_and_keeps_its_key(cluster):
    with second_node(cluster, env_vars={"TMPDIR": str(scratch("second"))}) as node, batch(cluster, "second") as driver:
        wait_until(lambda: len(processes_with("ray::Actor")) == 2)  # A child has its parent's name until it starts.
        assert processes_with(CANARY, "environ") == {driver.pid}
        cluster.remove_node(node, allow_graceful=False)
        tasks = json.loads(driver.communicate(timeout=300)[0])["tasks"]
    assert driver.returncode == 0
    assert [[verdict["status"] for verdict in task["attempts"]] for task in tasks] == [["ok", "wrong"]] * 2
    assert [task["error"] for task in tasks] == [None] * 2
    notes = [note for task in tasks for note in task["best"]["notes"]]
    assert [note for note in notes if "speed is unsettled" not in note] == []  # That one depends on the host's load.
    logs = [path for path in Path(cluster.head_node.get_logs_dir_path()).rglob("*") if path.is_file()]
    assert logs
    assert not [path for path in logs if CANARY.encode() in path.read_bytes()]
    wait_until(nothing_is_left)


def test_everything_ends_with_a_killed_driver(cluster):
    with batch(cluster, "head") as driver:
        assert not nothing_is_left()
        driver.kill()
    wait_until(nothing_is_left)


def test_the_head_is_lost(cluster):
    with open_evaluator("auto", EAGER, ray="auto") as pool:
        stages = []
        verdict = pool.evaluate(A, trials.candidate("return leaky(x)"), 7, on_stage=stages.append, quick=True)
        assert (verdict.status, verdict.seed, stages[0], stages[-1]) == ("ok", 7, "building", "timing")
        rival = Rival(source=trials.candidate("return leaky(x)"), verdict=verdict)
        assert pool.evaluate(A, rival.source, 7, quick=True, rival=rival).matches
        assert pool.autotune(A, wait=False).baselines_ms and pool.trace(A).kernels
        assert pool.evaluate(A, "\ud800" * (70 << 20), 7).status == "rejected"
        with pytest.raises(TaskError, match="ZeroDivisionError"):
            pool.evaluate(trials.task("return 1 / 0"), "", 7)
        cluster.remove_node(cluster.head_node, allow_graceful=False)
        with pytest.raises(MachineError, match="No device is left"):
            # Until the loss is noticed, the actor can still give verdicts.
            wait_until(lambda: pool.evaluate(A, trials.candidate("return leaky(x)"), 7).status != "ok")
        pool.close()
