"""Finds the GPUs, without starting CUDA."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pynvml
from pydantic import BaseModel

from kernelagent.errors import MachineError, UsageError
from kernelagent.sandbox.isolation.confinement.cgroups import host_memory
from kernelagent.sandbox.isolation.confinement.watchdog import all_pids

_PCI = Path("/sys/bus/pci/devices")
_DRIVER_SETTINGS = "/proc/driver/nvidia/params"
_NVIDIA, _DISPLAY_CLASS = b"0x10de", b"0x03"
_HIDE_ALL = ("", "-1")
_UNSHARED_MODES = {
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "EXCLUSIVE_PROCESS",
    pynvml.NVML_COMPUTEMODE_PROHIBITED: "PROHIBITED",
}


class Gpu(BaseModel):
    """A whole GPU, or a MIG slice of one."""

    index: int
    """Its N in `cuda:N`: in nvidia-smi's order, or that of `CUDA_VISIBLE_DEVICES` if set."""
    name: str
    uuid: str
    memory_bytes: int
    capability: str
    driver: str
    unshared_mode: str | None = None
    """Its compute mode, if two processes cannot use it at once."""


def list_gpus() -> list[Gpu]:
    """Empty too where the driver fails. `why_unusable` says why."""
    try:
        return visible(_installed(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    except pynvml.NVMLError:
        return []


def visible(gpus: list[Gpu], setting: str | None) -> list[Gpu]:
    """As CUDA reads `CUDA_VISIBLE_DEVICES`: indices or UUID prefixes, up to the first that names nothing new."""
    chosen = gpus if setting is None else []
    for word in [] if setting is None else map(str.strip, setting.split(",")):
        found = [gpu for gpu in gpus if word == str(gpu.index)][:1]  # Of a GPU's slices, the first.
        found += [gpu for gpu in gpus if word.startswith(("GPU-", "MIG-")) and gpu.uuid.startswith(word)]
        if len(found) != 1 or found[0] in chosen:
            break
        chosen += found
    return [gpu.model_copy(update={"index": index}) for index, gpu in enumerate(chosen)]


def choose(device: str) -> Gpu | None:
    """The GPU that `--device` names; None for the CPU. `auto` means the CPU only where there is no GPU to use."""
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,4}))?", device)):
        raise UsageError(f"--device takes auto, cpu, cuda or cuda:N, not {device!r}.")
    if device == "cpu":
        return None
    gpus = list_gpus()
    if (index := int(match[1] or 0)) < len(gpus):
        return _require_shared(gpus[index])
    if cause := why_unusable():
        raise MachineError(f"{cause} To write C++ for the CPU instead, pass --device cpu.")
    if device == "auto":
        return None
    found = ", ".join(f"cuda:{gpu.index} ({gpu.name})" for gpu in gpus) or "no NVIDIA GPU"
    raise UsageError(
        f"There is no device {device}: found {found}. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or pass --device cpu."
    )


def _require_shared(gpu: Gpu) -> Gpu:
    if gpu.unshared_mode:
        raise MachineError(
            f"cuda:{gpu.index} ({gpu.name}) is in the compute mode {gpu.unshared_mode}, and a candidate and its judge "
            f"are two processes. As root, run: nvidia-smi -i {gpu.uuid} -c DEFAULT. On a cluster, ask for a GPU in "
            "the shared mode."
        )
    return gpu


def why_unusable() -> str | None:
    """Why no GPU is listed though there is one. None too if the user hides them all."""
    if (setting := os.environ.get("CUDA_VISIBLE_DEVICES")) in _HIDE_ALL or list_gpus():
        return None
    try:
        if gpus := _installed():
            names = ", ".join(f"{gpu.index} ({gpu.uuid})" for gpu in gpus)
            return (
                f"CUDA_VISIBLE_DEVICES is {setting}, which names none of the GPUs here: {names}. Correct or unset it."
            )
        cause = "the driver offers none to this process. Ask the scheduler for one, or create a MIG slice if MIG is on."
    except pynvml.NVMLError as error:
        cause = f"its driver answers: {error}. Mend that until nvidia-smi works; a container needs --gpus."
        # Machines without a GPU give these two.
        if error.value not in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            return f"An NVIDIA GPU cannot be used: {cause}"
    return f"This machine has an NVIDIA GPU, but {cause}" if any(map(_is_gpu, _PCI.glob("*"))) else None


def _is_gpu(pci_device: Path) -> bool:
    return _read(f"{pci_device}/vendor").startswith(_NVIDIA) and _read(f"{pci_device}/class").startswith(_DISPLAY_CLASS)


def choose_several(device: str) -> list[str]:
    """The single devices that `--device` names, where it may also be `all` or a list."""
    if device == "all":
        choose("cuda")
        return [f"cuda:{gpu.index}" for gpu in list_gpus()]
    if re.fullmatch(r"auto|cpu|cuda", device):
        return [device]
    chosen: list[str] = []
    for word in map(str.strip, device.split(",")):
        if not re.fullmatch(r"cuda:[0-9]{1,4}", word) or not (gpu := choose(word)):
            raise UsageError(
                f"--device takes auto, cpu, cuda, cuda:N, a list such as cuda:0,cuda:1, or all, not {device!r}."
            )
        if (name := f"cuda:{gpu.index}") in chosen:
            raise UsageError(f"--device names {name} twice. A GPU measures one thing at a time, so name each once.")
        chosen.append(name)
    return chosen


def counters_are_restricted() -> bool:
    """By default, the driver shows its performance counters only to a process with CAP_PERFMON or CAP_SYS_ADMIN."""
    return b"RmProfilingAdminOnly: 1" in _read(_DRIVER_SETTINGS)


def busy_notes(gpu: Gpu | None) -> list[str]:
    """A warning if a program other than kernelagent is on the GPU. Ours take turns, through the lease."""
    if gpu is None:
        return []
    try:
        with _nvml():
            running = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid))
    except pynvml.NVMLError:
        return []
    if others := strangers([process.pid for process in running]):
        return [f"Another program is using this GPU (process {', '.join(map(str, others))}), so times may be off."]
    return []


def strangers(pids: list[int]) -> list[int]:
    """Those that are not kernelagent's.

    In a container the driver gives the host's ids, which name nothing here. Then only a surplus is a stranger.
    """
    ours = set(filter(_is_ours, all_pids()))
    others = [pid for pid in pids if pid not in ours and not _is_ending(pid)]
    return others if ours & set(pids) or len(others) > sum(map(_has_gpu_open, ours)) else []


def _is_ours(pid: int) -> bool:
    return b"kernelagent.sandbox." in _read(f"/proc/{pid}/cmdline")


def _is_ending(pid: int) -> bool:
    """The driver lists a process until its memory is freed, which is after its command line has gone."""
    return bool(_read(f"/proc/{pid}/stat")) and not _read(f"/proc/{pid}/cmdline")


def _has_gpu_open(pid: int) -> bool:
    return b"/dev/nvidia-uvm" in _read(f"/proc/{pid}/maps")


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError:
        return b""


@contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _installed() -> list[Gpu]:
    """With nvidia-smi's indices, which the slices of one GPU share."""
    with _nvml():
        handles = _handles(pynvml.nvmlDeviceGetHandleByIndex, pynvml.nvmlDeviceGetCount())
        return [_describe(index, whole, part) for index, whole in enumerate(handles) for part in _parts(whole)]


def _parts(whole: Any) -> list[Any]:
    """With MIG on, CUDA runs only on the slices, and the GPU itself may not even tell its memory."""
    if (_if_supported(pynvml.nvmlDeviceGetMigMode, whole) or [None])[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [whole]
    return _handles(
        partial(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, whole), pynvml.nvmlDeviceGetMaxMigDeviceCount(whole)
    )


def _handles(get: Callable[[int], Any], count: int) -> list[Any]:
    """The count includes empty places, and the devices of other jobs."""
    handles = []
    for index in range(count):
        with suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
            handles.append(get(index))
    return handles


def _describe(index: int, whole: Any, part: Any) -> Gpu:
    memory = _if_supported(pynvml.nvmlDeviceGetMemoryInfo, part)
    return Gpu(
        index=index,
        name=pynvml.nvmlDeviceGetName(part),
        uuid=pynvml.nvmlDeviceGetUUID(part),
        # With unified memory, as in a GB10, it has none of its own.
        memory_bytes=memory.total if memory and memory.total else host_memory(),
        capability="{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(whole)),
        driver=pynvml.nvmlSystemGetDriverVersion(),
        unshared_mode=_UNSHARED_MODES.get(_if_supported(pynvml.nvmlDeviceGetComputeMode, part)),
    )


def _if_supported(query: Callable[[Any], Any], handle: Any) -> Any:
    """None for what this device or driver does not tell."""
    with suppress(pynvml.NVMLError):
        return query(handle)
    return None
