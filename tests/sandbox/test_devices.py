"""GPUs that are out of reach here. The stand-in for NVML answers as the reports of their owners say it does."""

import os
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
from in_process import call
from sample_runs import NO_CODE, write_task
from scripted_server import ScriptedServer

from kernelagent.errors import MachineError
from kernelagent.sandbox.devices import gpus as devices
from kernelagent.sandbox.isolation.confinement.cgroups import host_memory
from kernelagent.sandbox.isolation.confinement.policy import GIB, Policy
from kernelagent.sandbox.isolation.processes.warm import Warm

NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = (
    pynvml.NVMLError(code)
    for code in (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_NOT_FOUND)
)


def gpu(uuid, memory=80 * GIB, **answers):
    memory = memory if isinstance(memory, Exception) else SimpleNamespace(total=memory)
    usual = {"Name": "H100", "UUID": uuid, "MemoryInfo": memory, "CudaComputeCapability": (9, 0)}
    return usual | {"MigMode": NOT_SUPPORTED, "ComputeMode": pynvml.NVML_COMPUTEMODE_DEFAULT} | answers


def sliced(*uuids):
    alone = {"CudaComputeCapability": NOT_SUPPORTED, "ComputeMode": NOT_SUPPORTED}
    slices = [NOT_FOUND, *(gpu(uuid, 10 * GIB, **alone) for uuid in uuids)]
    return gpu("GPU-parent", NO_PERMISSION, MigMode=[1, 1], MaxMigDeviceCount=len(slices), slices=slices)


def given(answer):
    if isinstance(answer, Exception):
        raise answer
    return answer


@pytest.fixture
def machine(monkeypatch):
    def have(*gpus, start=None, on_the_bus=True, setting=None):
        calls = {
            "Init": lambda: given(start and pynvml.NVMLError(start)),
            "Shutdown": lambda: None,
            "SystemGetDriverVersion": lambda: "580.1",
            "DeviceGetCount": lambda: len(gpus),
            "DeviceGetHandleByIndex": lambda index: given(gpus[index]),
            "DeviceGetMigDeviceHandleByIndex": lambda handle, index: given(handle["slices"][index]),
        }
        for query in [*gpu(""), "MaxMigDeviceCount"]:
            calls[f"DeviceGet{query}"] = lambda handle, query=query: given(handle[query])
        for name, function in calls.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", function)
        card = Path("pci/0000:01:00.0")
        card.mkdir(parents=True, exist_ok=True)
        (card / "vendor").write_text("0x10de\n")
        (card / "class").write_text("0x030200\n" if on_the_bus else "0x060400\n")
        monkeypatch.setattr(devices, "_PCI", card.parent)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if setting is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)

    return have


@pytest.mark.parametrize(
    ("setting", "found"),
    [(None, ["MIG-a", "MIG-b", "GPU-c"]), ("MIG-b", ["MIG-b"]), ("1", ["GPU-c"]), ("0", ["MIG-a"])],
)
def test_a_mig_slice_is_a_gpu(machine, setting, found):
    machine(sliced("MIG-a", "MIG-b"), gpu("GPU-c"), setting=setting)
    assert [(each.index, each.uuid) for each in devices.list_gpus()] == list(enumerate(found))
    chosen = devices.choose("auto")
    assert (chosen.capability, chosen.memory_bytes // GIB) == ("9.0", 10 if "MIG" in chosen.uuid else 80)


def test_the_warm_interpreter_does_not_start_cuda_for_a_mig_slice(tmp_path, monkeypatch):
    Path("asks.py").write_text(
        "import os, torch\ndef serve(channel):\n"
        "    print(os.environ['CUDA_VISIBLE_DEVICES'], 'started:', torch.cuda._is_in_bad_fork())\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}")
    with Warm("MIG-a") as warm, warm.spawn("asks:serve", Policy(gpu=True)) as child:
        assert child.ending().output.endswith("MIG-a started: False")


@pytest.mark.parametrize("memory", [NOT_SUPPORTED, 0])
def test_a_gpu_with_unified_memory_has_the_hosts(machine, memory):
    machine(gpu("GPU-a", memory))
    assert devices.choose("auto").memory_bytes == host_memory()


def test_the_gpus_of_other_jobs_are_passed_over(machine):
    machine(NO_PERMISSION, gpu("GPU-b"), setting="0")
    assert devices.choose("auto").uuid == "GPU-b"


UNUSABLE = {
    "version mismatch": ([], {"start": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "on_the_bus": False}),
    "Driver Not Loaded": ([], {"start": pynvml.NVML_ERROR_DRIVER_NOT_LOADED}),
    "a container needs --gpus": ([], {"start": pynvml.NVML_ERROR_LIBRARY_NOT_FOUND}),
    "GPU is lost": ([pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)], {}),
    "create a MIG slice": ([sliced()], {}),
    "CUDA_VISIBLE_DEVICES is 3, which names none": ([gpu("GPU-a")], {"setting": "3"}),
    "EXCLUSIVE_PROCESS.* nvidia-smi -i GPU-a -c DEFAULT": ([gpu("GPU-a", ComputeMode=3)], {}),
    "PROHIBITED": ([gpu("GPU-a", ComputeMode=2)], {}),
}


@pytest.mark.parametrize("cause", UNUSABLE)
def test_a_gpu_that_cannot_be_used_is_not_taken_for_no_gpu(machine, cause):
    gpus, state = UNUSABLE[cause]
    machine(*gpus, **state)
    for device in ("auto", "cuda"):
        with pytest.raises(MachineError, match=cause):
            devices.choose(device)
    assert devices.choose("cpu") is None


@pytest.mark.parametrize(
    "state",
    [
        {"start": pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "on_the_bus": False},
        {"start": pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "on_the_bus": False},
        {"start": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "setting": ""},
        {"setting": "-1"},
    ],
)
def test_without_a_gpu_or_with_all_hidden_auto_is_the_cpu(machine, state):
    machine(gpu("GPU-a"), **state)
    assert devices.choose("auto") is None


def test_an_exclusive_gpu_costs_no_token_and_doctor_names_it(machine):
    machine(gpu("GPU-a", ComputeMode=pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS))
    with ScriptedServer(NO_CODE) as server:
        status, _, errors = call("optimize", write_task(), "--model", "m", "--base-url", server.url)
    assert (status, server.requests, "EXCLUSIVE_PROCESS" in errors) == (4, [], True)
    status, output, _ = call("doctor", "--json")
    assert (status, "EXCLUSIVE_PROCESS" in output) == (4, True)
