"""Times tasks under each of PyTorch's own settings, with no code of kernelagent's. It prints a JSON line for each.

python benchmarks/pytorch_best.py TASK... < /dev/null

It compiles at once, says so, and times them when its standard input ends.
"""

import json
import multiprocessing
import runpy
import statistics
import sys
import time

import torch


def graphed(model, inputs):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(*inputs)
    return graph.replay


def milliseconds(call):
    """What a caller waits, with a cold cache."""
    flush, times = torch.empty(256 << 20, dtype=torch.uint8, device="cuda"), []
    for _ in range(120):
        flush.zero_()
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[20:])


@torch.no_grad()
def measure(path, compiled, alone):
    """The tasks compile side by side, and are timed alone."""
    torch.backends.cudnn.benchmark = True
    task = runpy.run_path(path)
    model, inputs = task["Model"]().cuda().eval(), [tensor.cuda() for tensor in task["get_inputs"]()]
    models = {
        "eager": model,
        "compile": torch.compile(model),
        "max-autotune": torch.compile(model, mode="max-autotune-no-cudagraphs"),
    }
    for each in models.values():
        each(*inputs)
    torch.cuda.synchronize()
    compiled.wait()
    compiled.wait()  # For the word to begin.
    with alone:
        times = {name: milliseconds(lambda each=each: each(*inputs)) for name, each in models.items()}
        times |= {f"{name}+graph": milliseconds(graphed(each, inputs)) for name, each in models.items()}
        print(json.dumps({"task": path, "ms": times}), flush=True)


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(len(sys.argv), timeout=900), context.Lock()
    processes = [context.Process(target=measure, args=(path, *shared)) for path in sys.argv[1:]]
    for process in processes:
        process.start()
    shared[0].wait()
    print("compiled", flush=True)
    sys.stdin.read()
    shared[0].wait()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
