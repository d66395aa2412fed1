"""Blocks that take a cache of transformers': captured from `generate`, qualified, and served."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from exporting import imported, rendered

import kernelagent
from kernelagent.tasks.files import read_task

pytestmark = pytest.mark.filterwarnings("error:ModelNew falls back")

SMALL = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
GROUPED = SMALL | {"intermediate_size": 32, "num_key_value_heads": 1}
FAMILIES = {
    "llama": ("model.layers.0", GROUPED | {"transformers.js_config": {"dtype": "q4"}}),
    "mistral": ("model.layers.1", GROUPED | {"sliding_window": 32}),
    "gpt2": ("transformer.h.0", SMALL),
}
PROMPT = torch.tensor([[5, 9, 3, 7]])


def model_of(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family][1], initializer_range=0.2)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def generate(model, cache):
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(PROMPT, cache_implementation=cache, do_sample=False, pad_token_id=0, **options)


def exports_of(model, family, cache, evaluator):
    """Of the decode step and the prefill. The task itself stands in for a kernel."""
    kernelagent.capture(model, FAMILIES[family][0], lambda model: generate(model, cache), "step.py")
    for task in map(read_task, map(Path, ["step.py", "step_2.py"])):
        preparation = evaluator.prepare(task)
        evaluator.release(task)
        assert preparation.refusal is None
        yield imported(rendered(f"{task.source}\nModelNew = Model\n", task=task, preparation=preparation))


@pytest.mark.parametrize(
    "family, cache", [("llama", "static"), ("gpt2", "dynamic"), ("mistral", "static"), ("mistral", "dynamic")]
)
def test_every_layers_prefill_and_decode_steps_are_served(family, cache, evaluator):
    model = model_of(family)
    wanted, patched = generate(model, cache), copy.deepcopy(model)
    decode, prefill = exports_of(model, family, cache, evaluator)
    assert len(prefill.patch(patched)) == len(decode.patch(patched, raise_on_fallback=True)) == 3
    got = generate(patched, cache)
    torch.testing.assert_close(got.logits, wanted.logits)
    for ours, theirs in zip(got.past_key_values.layers, wanted.past_key_values.layers, strict=True):
        torch.testing.assert_close((ours.keys, ours.values), (theirs.keys, theirs.values))
        assert ours.get_seq_length() == theirs.get_seq_length() == 7
    assert [each["served"] for fast in (decode, prefill) for each in fast.stats(patched).values()] == [3] * 3 + [1] * 3
    if family == "llama":
        assert_one_graph_writes_the_cache(patched, model)


@torch.no_grad()
def assert_one_graph_writes_the_cache(patched, plain):
    ours, theirs = (transformers.StaticCache(plain.config, 7) for _ in range(2))
    patched(PROMPT, past_key_values=ours), plain(PROMPT, past_key_values=theirs)
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    for token in PROMPT[0, :3]:
        call = {"input_ids": token.view(1, 1), "attention_mask": torch.ones(1, 7)}
        torch.testing.assert_close(
            compiled(**call, past_key_values=ours).logits, plain(**call, past_key_values=theirs).logits
        )
    torch.testing.assert_close(ours.layers[2].keys, theirs.layers[2].keys)


def test_a_static_cache_is_drawn_at_every_position_with_its_mask():
    file = kernelagent.capture(model_of("llama"), "model.layers.0", lambda model: generate(model, "static"))
    task, lengths = runpy.run_path(str(file)), set()
    for _ in range(200):
        inputs = task["get_inputs"]()
        (cache,), mask = [each for each in inputs if isinstance(each, dict)], inputs[1]
        lengths.add(int(cache["length"]))
        assert mask.flatten().tolist() == [row <= cache["length"] for row in range(7)]
    assert lengths == set(range(7))


def test_a_whole_model_with_a_cache_is_explained():
    with pytest.raises(kernelagent.KernelAgentError, match="not a single layer"):
        kernelagent.capture(model_of("llama"), "model", lambda model: generate(model, "dynamic"))
