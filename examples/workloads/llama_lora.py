"""Llama-3.2-1B with random weights: one LoRA training step on 4 x 1,024 tokens. It needs transformers and peft."""

import functools

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, LENGTH = 4, 1024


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
    # Both factors are random, as they are after some training. PEFT starts one at zero, and so the other's gradient.
    adapters = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    with torch.device(DEVICE):
        return get_peft_model(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), adapters).train()


@functools.cache
def optimizer_of(model):
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-4, fused=True)


def run(model):
    tokens = torch.randint(model.config.vocab_size, (BATCH, LENGTH), device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer_of(model).step()
    optimizer_of(model).zero_grad()
    return loss.detach()
