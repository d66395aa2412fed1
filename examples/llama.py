"""From a Llama model to a faster one. docs/your-model.md goes through the steps.

python examples/llama.py capture             prints the hotspots, and writes llama_task.py
kernelagent optimize llama_task.py
kernelagent export latest -o fast.py
python examples/llama.py compare fast.py     patches the model, compares its logits, and times it, also compiled
"""

import argparse
import collections
import copy
import importlib
import random
import statistics
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import kernelagent

WARM_UP = 4
GPU = {
    # The layers of Llama 3.2 1B, with a smaller vocabulary: 1.1 billion parameters.
    "config": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 32000},
    "heads": {"num_attention_heads": 32, "num_key_value_heads": 8},
    "batch": 8,
    "listed": [128, 512, 2048],
    "unlisted": [333, 1111, 1999],
}
CPU = {
    "config": {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 512},
    "heads": {"num_attention_heads": 4, "num_key_value_heads": 2},
    "batch": 2,
    "listed": [8, 32, 64],
    "unlisted": [13, 57],
}


def build_model(scale, device):
    torch.manual_seed(0)
    config = LlamaConfig(**scale["config"], **scale["heads"], rms_norm_eps=1e-5, use_cache=False)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, weight in model.named_parameters():
        if "norm" in name:  # They start at 1, which would hide a kernel that ignored them.
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    return model


def tokens(model, scale, length):
    return torch.randint(model.config.vocab_size, (scale["batch"], length), device=model.device)


def capture(model, scale, options):
    examples = [tokens(model, scale, length) for length in scale["listed"]]
    print(kernelagent.hotspots(model, examples))
    task = kernelagent.capture(model, options.module, examples, options.output, force=options.force)
    print(f"\nWrote {task}:\n\n{task.read_text()}")


def compare(model, scale, options):
    examples = [tokens(model, scale, length) for length in scale["unlisted"]]
    patched, exact = copy.deepcopy(model), copy.deepcopy(model).float()
    block = model.get_submodule(options.module)
    blocks = {"eager": block, "patched": patched.get_submodule(options.module)}
    models = {"eager": model, "patched": patched}
    calls = [call_of(block, model, ids) for ids in examples]
    # The model, which takes long to compile, is compiled for one length.
    first, graphed = examples[0], {}
    if not options.no_compile:
        graphed["reduce-overhead"] = compiled(model, first)

    names = load_export(options.export, options.wait).patch(patched, raise_on_fallback=True)
    print(f"Patched {len(names)} submodules.")
    matches = [compare_logits(models, exact, ids) for ids in examples]
    for ids, call in zip(examples, calls, strict=True):
        print_times(f"Block, length {ids.shape[1]}", race(blocks, call, 5 * options.rounds))
    for ids in examples:
        print_times(f"Model, length {ids.shape[1]}", race(models, ((ids,), {}), options.rounds))
    if not options.no_compile:
        ours = graphed["patched, reduce-overhead"] = compiled(patched, first)
        matches.append(compare_logits({"eager": model, "patched": ours}, exact, first, "Logits under reduce-overhead"))
        print_times(f"Model, length {first.shape[1]}", race(models | graphed, ((first,), {}), options.rounds))
        runs = count_runs(lambda: ours(first), lambda: blocks["patched"](*calls[0][0], **calls[0][1]), model, first)
        print(f"In a profile of the compiled model the kernel runs {runs} times, for {len(names)} patched submodules.")
        if runs < len(names):
            sys.exit("The kernel does not run in every layer.")
    if not all(matches):
        sys.exit("The patched model's logits do not match.")


def compiled(model, ids):
    counters = torch._dynamo.utils.counters
    counters.clear()
    run = torch.compile(model, mode="reduce-overhead", fullgraph=True, dynamic=False)
    for _ in range(WARM_UP):
        run(ids)
    graphs, skips = counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]
    print(f"Compiled to {graphs} graph.", flush=True)
    if graphs != 1 or (ids.is_cuda and skips):
        sys.exit("The model is not one CUDA graph.")
    return run


def count_runs(whole, block, unpatched, ids):
    """Of the kernels that only the patched block launches; on the CPU, of the export's operator."""
    seen = profiled(whole)
    if not ids.is_cuda:
        return sum(count for name, count in seen.items() if name.startswith("kernelagent::"))
    usual = profiled(lambda: unpatched(ids))
    return min((seen[name] // count for name, count in profiled(block).items() if name not in usual), default=0)


def profiled(call):
    kind = "CUDA" if torch.cuda.is_initialized() else "CPU"
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile:
        call()
        if kind == "CUDA":
            torch.cuda.synchronize()
    return collections.Counter(event.name for event in profile.events() if event.device_type.name == kind)


def call_of(block, model, ids):
    calls = []
    with block.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        model(ids)
    return calls[0]


def load_export(path, seconds):
    deadline = time.monotonic() + seconds
    while not path.exists():
        if time.monotonic() > deadline:
            sys.exit(f"There is no {path}. Write it with: kernelagent export latest -o {path}")
        time.sleep(0.2)
    sys.path.insert(0, str(path.parent))
    importlib.invalidate_caches()
    return importlib.import_module(path.stem)


def compare_logits(models, exact, ids, title="Logits"):
    """bfloat16 is itself inexact, so the patched model has to be about as near to float32 as the original is."""
    truth = exact(ids).logits
    errors = {name: float((run(ids).logits.float() - truth).norm() / truth.norm()) for name, run in models.items()}
    matches = errors["patched"] <= 1.25 * errors["eager"]
    told = ", ".join(f"{name} {error:.2e}" for name, error in errors.items())
    print(f"{title}, length {ids.shape[1]}: {'match' if matches else 'DIFFER'}. Relative error against float32: {told}")
    return matches


def race(contenders, call, rounds):
    """Milliseconds for one call, launches included. Each round runs all of them, in random order."""
    args, kwargs = call
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    times = {name: [] for name in contenders}
    for _ in range(WARM_UP + rounds):
        for name in random.sample(list(contenders), len(contenders)):
            wait()
            start = time.perf_counter()
            contenders[name](*args, **kwargs)
            wait()
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: each[WARM_UP:] for name, each in times.items()}


def print_times(title, times):
    def told(name):
        speedup = statistics.median(eager / own for eager, own in zip(times["eager"], times[name], strict=True))
        return f"{name} {statistics.median(times[name]):.3f} ms ({speedup:.2f}x)"

    print(f"{title}: {', '.join(map(told, times))}")


def main(arguments=None):
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    shared.add_argument("--module", default="model.layers.0.post_attention_layernorm", help="the submodule's path")
    shared.add_argument("--layers", type=int, help="fewer compile sooner")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    steps = parser.add_subparsers(required=True)
    first = steps.add_parser("capture", parents=[shared])
    first.add_argument("-o", "--output", default="llama_task.py")
    first.add_argument("--force", action="store_true", help="replace an existing file")
    first.set_defaults(step=capture)
    second = steps.add_parser("compare", parents=[shared])
    second.add_argument("export", type=Path)
    second.add_argument("--rounds", type=int, default=12, help="of timing, for each length")
    second.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    second.add_argument("--wait", type=float, default=0, help="seconds to wait for the export, once compiled")
    second.set_defaults(step=compare)
    options = parser.parse_args(arguments)

    scale = GPU if options.device == "cuda" else CPU
    if options.layers:
        scale = scale | {"config": scale["config"] | {"num_hidden_layers": options.layers}}
    with torch.no_grad():
        model = build_model(scale, options.device)
        where = torch.cuda.get_device_name() if options.device == "cuda" else "the CPU"
        print(f"{model.num_parameters():,} parameters on {where}, batch {scale['batch']}, torch {torch.__version__}.")
        try:
            options.step(model, scale, options)
        except kernelagent.KernelAgentError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
