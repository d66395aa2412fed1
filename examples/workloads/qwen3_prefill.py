"""Qwen3-1.7B with random weights: prefills of 256 and 2,048 tokens, which fill a cache. It needs transformers."""

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LENGTHS = [256, 2048]


def get_model():
    config = Qwen3Config(
        vocab_size=151936,
        hidden_size=2048,
        intermediate_size=6144,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        rope_parameters={"rope_type": "default", "rope_theta": 1000000.0},
        tie_word_embeddings=True,
    )
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def run(model):
    prompts = [torch.randint(model.config.vocab_size, (1, length), device=DEVICE) for length in LENGTHS]
    return [model(prompt, use_cache=True, logits_to_keep=1).logits.clone() for prompt in prompts]
