"""A workload that trains: its blocks, its comparison, and the output layer with its loss."""

import copy
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from exporting import PREPARATION, imported, rendered

import kernelagent
from kernelagent.models.acceleration.trial import _no_gain
from kernelagent.models.examples import Examples
from kernelagent.models.timeline import timeline
from kernelagent.models.workload import messages as m
from kernelagent.schema.preparation import Value
from kernelagent.schema.task import Task

EXAMPLE = Path(__file__).parents[2] / "examples/workloads/llama_lora.py"
SMALLER = {"128256": "512", "=2048": "=64", "8192": "128", "layers=16": "layers=3", "heads=32": "heads=8", "1024": "8"}
WORKLOAD = """import torch
from transformers import LlamaConfig, LlamaForCausalLM

scaler, optimizers = torch.amp.GradScaler("cpu", growth_interval=1), []

def get_model():
    model = LlamaForCausalLM(LlamaConfig(vocab_size=512, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
                                         num_attention_heads=2))
    for frozen in (model.model.embed_tokens, *(layer.mlp.up_proj for layer in model.model.layers)):
        frozen.requires_grad_(False)
    optimizers.append(torch.optim.AdamW(model.parameters(), 0.01))
    return model

def run(model):
    for tokens in torch.randint(512, (2, 2, 8)):
        with torch.autocast("cpu"):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.step(optimizers[-1])
        scaler.update()
        optimizers[-1].zero_grad()
    return loss
"""


@pytest.fixture
def runner(runner_of):
    return runner_of(WORKLOAD, entries=[""], trains=True, pretend=True)


def export_of(file, output, gradients):
    """With the task's own Model for a candidate."""
    source, task = file.read_text(), runpy.run_path(str(file))
    inputs, runtime = task["get_inputs"](), imported(rendered())

    def value(name, x):
        if isinstance(x, torch.Tensor):
            return Value(name=name, dtype=str(x.dtype)[6:], shape=list(x.shape), strides=list(x.stride()))
        return Value(name=name, dtype=type(x).__name__, literal=repr(x))

    known = {
        "inputs": [value(*each) for each in runtime.flat(inputs, "inputs").items()],
        "outputs": [value("output", output)],
        "autocast": "bfloat16",
        "gradients": ["inputs[0]", *gradients],
        "upstream": ["output"],
    }
    details = {"task": Task(filename=file.name, source=source), "preparation": PREPARATION.model_copy(update=known)}
    return imported(rendered(source + "ModelNew = Model\n", backward=True, **details))


def step(model, tokens, **more):
    model.zero_grad()
    with torch.autocast("cpu"):
        output = model(input_ids=tokens, labels=tokens.masked_fill(tokens < 99, -100), use_cache=False, **more)
    output.loss.backward()
    return output.loss, [weight.grad for weight in model.parameters() if weight.requires_grad]


def test_the_blocks_are_tasks_for_the_step_that_the_model_takes(runner, monkeypatch):
    monkeypatch.setattr("kernelagent.models.workload.serve.LEAST_SHARE", -1e9)  # No block is left out for its floor.
    found = runner.find_blocks(m.FindBlocks(time_ms=100, busy_ms=100, precision="strict"))
    blocks = {block.task: (block.instances, block.calls) for block in found.blocks}
    assert (blocks["llama_decoder_layer.py"], blocks["output_layer.py"], found.notes) == ((2, 4), (1, 2), [])
    assert type(runner._loaded.model.lm_head) is torch.nn.Linear
    exec(found.sources["llama_decoder_layer.py"], task := {})
    frozen = [name for name, x in task["Model"](*task["get_init_inputs"]()).named_parameters() if not x.requires_grad]
    assert (task["AUTOCAST"], task["NO_GRADIENT"], frozen) == (torch.bfloat16, [2], ["mlp.up_proj.weight"])


def test_a_calls_time_includes_its_backward_pass(clock):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))

    def tick(_, __, output):
        output.grad_fn.register_hook(lambda *_: clock.advance(2))
        clock.advance(1)

    model[1].register_forward_hook(tick)
    total, spans = timeline(Examples(model, lambda model: model(torch.ones(1, 2)).sum().backward()), model)
    assert (total, [span.ms for span in spans]) == (3000, [0, 3000, 0])


def test_each_comparison_starts_alike_and_holds_the_loss_and_the_gradients(runner):
    model, file = runner._loaded.model, Path("outputs.pt")
    runner.record(m.Record(file=file))
    runner.time(m.Time(runs=2))
    found = runner.compare(m.Compare(file=file)).difference
    assert found.truth == "float32" and found.error == 0 < found.plain  # It is left in higher precision.
    with model.model.norm.register_full_backward_hook(lambda _, given, __: (given[0] * 1.1,)):
        assert (found := runner.compare(m.Compare(file=file)).difference).error > found.allowed
    with model.register_forward_hook(lambda _, __, output: SimpleNamespace(loss=output.loss + 0.1)):
        assert (found := runner.compare(m.Compare(file=file)).difference).error > found.allowed


def test_less_memory_is_a_gain_only_in_training_and_at_the_same_speed():
    def way(ms, peak_bytes, trains=True):
        return SimpleNamespace(times=[ms] * 8, peak_bytes=peak_bytes, trains=trains)

    assert [not _no_gain(way(1, 100), other) for other in (way(1, 70), way(1.1, 70), way(1, 99))] == [
        True,
        False,
        False,
    ]
    assert _no_gain(way(1, 100, trains=False), way(1, 70, trains=False))


def test_the_output_layer_is_patched_with_its_loss_and_logits_are_right_or_an_error(runner):
    model, tokens = runner._loaded.model, torch.randint(512, (2, 8))
    plain = copy.deepcopy(model)
    file = kernelagent.capture(model, "lm_head", runner._loaded.run, backward=True)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=0, rtol=0)
    fast = export_of(file, torch.ones(()), ["weight"])
    assert fast.patch(model) == ["lm_head"] and "kernelagent" not in file.read_text()
    for more in ({}, {"num_items_in_batch": torch.tensor(5)}, {"shift_labels": tokens}):
        torch.testing.assert_close(step(model, tokens, **more), step(plain, tokens, **more))
    assert fast.stats(model)["lm_head"] == {"served": 3, "fallbacks": {}}
    graphs = []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    torch.testing.assert_close(step(compiled, tokens), step(plain, tokens))
    assert "kernelagent" in graphs[0]
    with torch.autocast("cpu"):
        logits = model(tokens, labels=tokens).logits
    for use in (lambda x: x[0], lambda x: x.float(), torch.exp):
        with pytest.raises(AttributeError, match="computes no logits"):
            use(logits)
    with pytest.warns(match="falls back"):
        torch.testing.assert_close(model(tokens).logits, plain(tokens).logits)
        torch.testing.assert_close(model.eval()(tokens, labels=tokens).logits, plain(tokens).logits)
    fast.unpatch(model.train())
    torch.testing.assert_close(model(tokens, labels=tokens).logits, plain(tokens).logits)
    assert type(model.lm_head) is torch.nn.Linear and not model._forward_pre_hooks


def test_the_examples_layers_are_captured_and_patched_with_their_adapters():
    pytest.importorskip("peft")
    text = EXAMPLE.read_text().replace('"cuda" if', '"cpu" if')
    for large, small in SMALLER.items():
        text = text.replace(large, small)
    exec(text, example := {})
    model, tokens = example["get_model"](), torch.randint(512, (4, 8))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    plain, path = copy.deepcopy(model), "base_model.model.model.layers.1"
    file = kernelagent.capture(model, path, example["run"], backward=True)
    trained = [name for name, weight in model.get_submodule(path).named_parameters() if weight.requires_grad]
    fast = export_of(file, torch.ones(4, 8, 64, dtype=torch.bfloat16), trained)
    assert len(trained) == 14 and len(fast.patch(model, raise_on_fallback=True)) == 3
    torch.testing.assert_close(step(model, tokens), step(plain, tokens))
    assert [each["served"] > 0 for each in fast.stats(model).values()] == [True] * 3
    with model.disable_adapter(), pytest.raises(fast.Unverified, match="adapters"):
        step(model, tokens)
