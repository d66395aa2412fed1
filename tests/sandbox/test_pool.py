import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import trials

from kernelagent.errors import MachineError, UsageError
from kernelagent.sandbox.devices import gpus as devices
from kernelagent.sandbox.devices import local
from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.sandbox.devices.opening import open_evaluator
from kernelagent.sandbox.devices.pool import MemberLost, Pool
from kernelagent.schema.settings import JudgeSettings

EAGER = JudgeSettings(baseline="eager")
GIB = 1 << 30
A, B, C = (trials.task("return F.leaky_relu(x, 0.125)", f"torch.rand({rows}, 33)") for rows in (5, 6, 7))


class Watched:
    """A real evaluator that counts its verdicts, and can be lost."""

    def __init__(self, evaluator, **differences):
        self.evaluator, self.machine = evaluator, evaluator.machine.model_copy(update=differences)
        self.judged, self.lost = [], False

    def __getattr__(self, name):
        return getattr(self.evaluator, name)

    def evaluate(self, task, *arguments, **options):
        if self.lost:
            raise MemberLost("Its plug was pulled.")
        self.judged.append(task)
        return self.evaluator.evaluate(task, *arguments, **options)


@pytest.fixture(autouse=True)
def released(evaluator):
    yield
    for task in (A, B, C):
        evaluator.release(task)


def test_tasks_go_to_the_least_loaded_device_and_stay_there(evaluator):
    with open_evaluator("cpu", EAGER) as other:
        assert isinstance(other, LocalEvaluator)
        first, second = Watched(evaluator), Watched(other, name="second")
        pool = Pool([first, second])
        assert (pool.devices, pool.slots, pool.capacity) == (2, 2, 2 * evaluator.capacity)
        assert [pool.prepare(task).refusal for task in (A, B, A)] == [None] * 3
        with ThreadPoolExecutor() as threads:
            verdicts = list(threads.map(lambda task: trials.judge(pool, task, "return leaky(x)"), [B, A, B]))
        assert [(verdict.status, verdict.notes) for verdict in verdicts] == [("ok", [])] * 3
        assert (first.judged, second.judged) == ([A], [B, B])
        pool.release(B)
        pool.prepare(C)
        assert [pool.machine_for(task) for task in (A, C)] == [first.machine, second.machine]


def test_a_lost_device_is_replaced_by_an_equal_one_then_by_any(evaluator):
    first, unlike, equal = Watched(evaluator), Watched(evaluator, name="slower"), Watched(evaluator)
    pool = Pool([first, unlike, equal])
    pool.prepare(A)
    first.lost = True
    verdict = trials.judge(pool, A, "return leaky(x)")
    assert (verdict.status, verdict.notes, equal.judged, pool.devices) == ("ok", [], [A], 2)
    equal.lost = True
    verdict = trials.judge(pool, A, "return leaky(x)")
    assert verdict.status == "ok"
    assert f"name slower instead of {first.machine.name}" in verdict.notes[0]
    assert pool.machine_for(A) == unlike.machine
    unlike.lost = True
    with pytest.raises(MachineError, match=r"No device is left\. Its plug was pulled"):
        trials.judge(pool, A, "return leaky(x)")


@pytest.fixture
def three_gpus(monkeypatch):
    """Only the driver's list is made up."""
    gpus = [
        devices.Gpu(index=n, name="H100", uuid=f"GPU-{n}", memory_bytes=80 * GIB, capability="9.0", driver="1")
        for n in range(3)
    ]

    def show(setting):
        monkeypatch.setattr(devices, "list_gpus", lambda: devices.visible(gpus, setting))

    return show


@pytest.mark.parametrize(
    ("device", "setting", "uuids"),
    [("all", None, "012"), ("all", "2,0", "20"), ("all", "1,1", "1"), ("cuda:1, cuda:0", "2,1", "12")],
)
def test_several_devices(three_gpus, device, setting, uuids):
    three_gpus(setting)
    assert [devices.choose(name).uuid for name in devices.choose_several(device)] == [f"GPU-{n}" for n in uuids]


@pytest.mark.parametrize(
    ("device", "setting", "complaint"),
    [
        ("cuda:0,cuda:00", None, "names cuda:0 twice"),
        ("cuda:0,cuda:2", "1,2", r"no device cuda:2: found cuda:0 \(H100\), cuda:1"),
        ("cuda:0,cpu", None, "a list such as"),
        ("cuda:0,", None, "a list such as"),
        ("all", "", "found no NVIDIA GPU"),
    ],
)
def test_wrong_devices(three_gpus, device, setting, complaint):
    three_gpus(setting)
    with pytest.raises(UsageError, match=complaint), open_evaluator(device, EAGER):
        pass


@pytest.mark.parametrize(("device", "host_gib", "capacity"), [("cuda", 128, 13), ("all", 512, 39), ("all", 24, 12)])
def test_capacity_is_bound_by_the_device_or_the_shared_host(three_gpus, monkeypatch, device, host_gib, capacity):
    three_gpus(None)
    monkeypatch.setattr(local, "host_memory", lambda: host_gib * GIB)
    with open_evaluator(device, EAGER) as opened:
        assert opened.capacity == capacity


def test_without_the_ray_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UsageError, match=r"install .\.\[ray\]"), open_evaluator("cpu", EAGER, ray="not an address"):
        pass
