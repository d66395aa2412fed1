"""The user's side of benchmarks/export.py: uses ./fast.py in a Python that cannot import kernelagent."""

import copy
import ctypes
import gc
import json
import random
import runpy
import statistics
import sys
import time
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

SECONDS, FEWEST_ROUNDS = 5, 30


def main() -> None:
    task_file, precision = Path(sys.argv[1]), sys.argv[2]
    sys.modules["kernelagent"] = None
    sys.path[:0] = [".", str(task_file.parent)]
    warnings.filterwarnings("error", "ModelNew falls back")
    import fast

    device, training = fast.VERIFIED.device, fast.VERIFIED.mode == "train"
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = precision == "reduced"
    task = runpy.run_path(str(task_file))
    init_arguments = task.get("get_init_inputs", list)
    reference = task["Model"](*init_arguments()).to(device).train(training)
    model = fast.ModelNew(*init_arguments()).to(device).train(training)
    inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), list(task["get_inputs"]()))
    model(*copy.deepcopy(inputs))  # So that the checkpoint has packed weights to displace.
    for weight in reference.parameters():
        weight.mul_(1 + torch.rand_like(weight)).add_(0.01 * torch.randn_like(weight))
    torch.save(reference.state_dict(), "checkpoint.pt")
    model.load_state_dict(torch.load("checkpoint.pt"))

    figures = {"errors": errors(model, reference, inputs, device)}
    candidate = model._exported_dispatch.session.candidate
    print("ready", flush=True)
    sys.stdin.readline()  # Until the device is leased.
    times = timed({"eager": reference, "export": model, "bare": candidate._module}, inputs, device)
    figures |= {
        "speedup": paired(times["eager"], times["export"]),
        "over_bare": paired(times["export"], times["bare"]),
        "ms": statistics.median(times["export"]) / 1e6,
        "guard_us": guard_microseconds(model, candidate, inputs),
    }
    print(json.dumps(figures))


def errors(model, reference, inputs, device) -> dict[str, float]:
    expected = tree_leaves(reference(*copy.deepcopy(inputs)))

    def distance(function) -> float:
        pairs = zip(tree_leaves(function(*copy.deepcopy(inputs))), expected, strict=True)
        wide = [(got.double(), wanted.double()) for got, wanted in pairs if torch.is_tensor(got)]
        return float(torch.stack([torch.dist(got, wanted) / wanted.norm() for got, wanted in wide]).max())

    def parent(*args):
        output = model(*tree_map_only(torch.Tensor, torch.clone, args))
        return tree_map_only(torch.Tensor, lambda tensor: tensor * 1, output)

    found = {"new checkpoint": distance(model), "compiled parent": distance(torch.compile(parent))}
    if device == "cuda":
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)  # A kernel that ignored this stream would run before its inputs exist.
            found["side stream"] = distance(model)
    return found


def timed(models, inputs, device) -> dict[str, list[int]]:
    """As the judge times: rounds in random order, each call after a cache flush and between two synchronisations."""
    if device == "cuda":
        flush_bytes, synchronize = 4 * torch.cuda.get_device_properties(0).L2_cache_size, torch._C._cuda_synchronize
    else:
        flush_bytes, synchronize = 128 << 20, lambda: None
        for option, value in ((-4, 0), (-1, -1)):  # M_MMAP_MAX and M_TRIM_THRESHOLD: freed memory is reused.
            ctypes.CDLL(None).mallopt(option, value)
    flush = torch.empty(flush_bytes, dtype=torch.uint8, device=device).zero_
    times = {name: [] for name in models}
    gc.disable()
    end = time.monotonic() + SECONDS
    while len(times["eager"]) < FEWEST_ROUNDS or time.monotonic() < end:
        for name, model in random.sample(list(models.items()), len(models)):
            flush()
            synchronize()
            start = time.perf_counter_ns()
            output = model(*inputs)
            synchronize()
            times[name].append(time.perf_counter_ns() - start)
            del output
    return {name: all_of_them[3:] for name, all_of_them in times.items()}


def paired(these: list[int], those: list[int]) -> float:
    return statistics.median(this / that for this, that in zip(these, those, strict=True))


def guard_microseconds(model, candidate, inputs) -> float:
    """The median time of `forward` around a candidate that does nothing."""
    candidate.run = lambda *_: None
    times = []
    for _ in range(10_000):
        start = time.perf_counter_ns()
        model.forward(*inputs)
        times.append(time.perf_counter_ns() - start)
    return statistics.median(times) / 1e3


if __name__ == "__main__":
    main()
