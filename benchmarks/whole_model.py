"""Does an export of `accelerate` hold outside kernelagent? This imports only the workload and the export.

    python benchmarks/whole_model.py WORKLOAD.py fast.py [--autotune] [--bare-loop] [--set 'LENGTHS = [256]']

Each setting gets a process. They compile side by side, and are then timed in turns. The fastest patched setting is
held against the fastest plain one. --bare-loop is for a language model: it replays one CUDA graph for each token.
"""

import argparse
import collections
import importlib
import multiprocessing
import random
import runpy
import statistics
import sys
import time
from pathlib import Path

import torch

ROUNDS, MS_A_TURN = 15, 40
PROMPT, NEW_TOKENS = 32, 96


def apply(setting, model):
    if any(isinstance(module, torch.nn.Conv2d) for module in model.modules()):
        model.to(memory_format=torch.channels_last)
        torch.backends.cudnn.benchmark = True
    if setting.startswith("static cache"):
        from transformers import CompileConfig

        model.generation_config.cache_implementation = "static"
        model.generation_config.compile_config = CompileConfig(mode=setting.rpartition(" ")[2])
    elif setting == "each block":
        torch._dynamo.config.recompile_limit = 256
        for stack in [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]:
            if not any(isinstance(inner, torch.nn.ModuleList) for inner in list(stack.modules())[1:]):
                for block in stack:
                    block.compile()
    elif setting != "eager":
        model.compile(mode=setting)


def bare_loop(model):
    """With the cache's length of `generate`. Its prefill is not timed."""
    from transformers import StaticCache

    cache, token = StaticCache(model.config, PROMPT + NEW_TOKENS - 1), torch.ones(1, 1, dtype=torch.long, device="cuda")
    model(torch.ones(1, PROMPT, dtype=torch.long, device="cuda"), past_key_values=cache)
    lengths = [layer.cumulative_length for layer in cache.layers]

    @torch.compile(fullgraph=True)
    def step():
        token.copy_(model(token, past_key_values=cache).logits.argmax(-1))

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step(), step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        step()

    def run(_):
        for length in lengths:
            length.fill_(PROMPT)
        for _ in range(NEW_TOKENS - 1):
            graph.replay()

    return run


def kernels(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    times, counts = collections.Counter(), collections.Counter()
    for event in profile.events():
        if event.device_type.name == "CUDA":
            times[event.name[:70]] += event.device_time_total / 1000
            counts[event.name[:70]] += 1
    return [f"{ms:9.3f} ms {counts[name]:6} x {name}" for name, ms in times.most_common(10)]


@torch.no_grad()
def serve(line, options, setting, export):
    user = runpy.run_path(options.workload)
    exec(options.set, user["run"].__globals__)
    model, run, fast = user["get_model"](), user["run"], None
    if export:
        sys.path.insert(0, str(export.parent))
        (fast := importlib.import_module(export.stem)).patch(model)
    if setting == "bare loop":
        run = bare_loop(model)
    else:
        apply(setting, model)
    for _ in range(3):
        run(model)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    line.send(sum(weight.nbytes for weight in model.parameters()))
    while line.recv():
        run(model)
        times = []
        while sum(times) < MS_A_TURN:
            torch.cuda.synchronize()
            start = time.perf_counter()
            run(model)
            torch.cuda.synchronize()
            times.append(1000 * (time.perf_counter() - start))
        line.send(statistics.median(times))
    told = [f"peak memory {torch.cuda.max_memory_reserved() / 2**20:.0f} MiB", *kernels(lambda: run(model))]
    if fast and setting != "bare loop":
        with torch.compiler.set_stance("force_eager"):
            run(model)
        counts = fast.stats(model).values()
        served, missed = sum(x["served"] for x in counts), sum(sum(x["fallbacks"].values()) for x in counts)
        told.append(f"uncompiled, {served} of {served + missed} calls are served")
    line.send(told)


def read_rate():
    """Bytes a second, of the faster of a large sum and a large copy."""
    from triton.testing import do_bench

    source, target = torch.ones(2, 1 << 29, device="cuda")
    return 1000 * source.nbytes / min(do_bench(source.sum), do_bench(lambda: target.copy_(source)) / 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload")
    parser.add_argument("export", type=Path)
    parser.add_argument("--autotune", action="store_true", help="also max-autotune, which takes minutes")
    parser.add_argument("--bare-loop", action="store_true")
    parser.add_argument("--skip", nargs="+", default=[], help="settings that are known to be far behind")
    parser.add_argument("--set", default="", help="Python that changes the workload's globals, to time a part of it")
    options = parser.parse_args()
    modes = ["reduce-overhead", *["max-autotune"] * options.autotune]
    if ".generate(" in Path(options.workload).read_text():
        plain = [f"static cache, {mode}" for mode in modes]
        ways = [(setting, None) for setting in plain] + [(plain[0], options.export)]
    else:
        ways = [(setting, None) for setting in ["eager", "default", "each block", *modes]]
        ways += [(setting, options.export) for setting in ("eager", "reduce-overhead")]
    ways = [way for way in ways if way[0] not in options.skip] + [("bare loop", options.export)] * options.bare_loop
    context, lines, times = multiprocessing.get_context("spawn"), {}, {way: [] for way in ways}
    for way in ways:
        lines[way], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, options, *way)).start()
        theirs.close()
    weight_bytes = max(line.recv() for line in lines.values())
    for _ in range(ROUNDS):
        for way in random.sample(ways, len(ways)):
            lines[way].send(True)
            times[way].append(lines[way].recv())
    medians = {way: statistics.median(each) for way, each in times.items()}
    names = {way: f"{way[0]}{', patched' * bool(way[1])}" for way in ways}
    for way in ways:
        print(f"{names[way]}: {medians[way]:.3f} ms ({min(times[way]):.3f} to {max(times[way]):.3f})")
    if options.bare_loop:
        a_token, reading = medians.pop(ways[-1]) / (NEW_TOKENS - 1), 1000 * weight_bytes / read_rate()
        print(f"Bare loop: {a_token:.3f} ms a token; reading the weights takes {reading:.3f}: {reading / a_token:.0%}")
    best, ours = (min((way for way in medians if bool(way[1]) == is_ours), key=medians.get) for is_ours in (0, 1))
    print(f"{torch.cuda.get_device_name()}: {medians[best] / medians[ours]:.3f}x over {best[0]}, with {ours[0]}")
    for way, line in lines.items():
        line.send(False)
        print(names[way], *line.recv(), sep="\n    ", flush=True)


if __name__ == "__main__":
    main()
