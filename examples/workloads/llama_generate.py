"""Llama-3.2-1B with random weights: 96 tokens after a prompt of 32. It needs transformers."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def get_model():
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
        tie_word_embeddings=True,
    )
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def run(model):
    prompt = torch.randint(model.config.vocab_size, (1, 32), device=DEVICE)
    return model.generate(prompt, do_sample=False, min_new_tokens=96, max_new_tokens=96, pad_token_id=0)
