"""A workload: one of OLMoE-1B-7B's mixtures of experts, with random weights, on 512 tokens. It needs transformers."""

import torch
from transformers import AutoModel, OlmoeConfig

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def get_model():
    config = OlmoeConfig(
        hidden_size=2048, intermediate_size=1024, num_experts=64, num_experts_per_tok=8, num_hidden_layers=1
    )
    with torch.device(DEVICE):
        return AutoModel.from_config(config, dtype=torch.bfloat16).layers[0].mlp.eval()


def run(model):
    return model(torch.randn(1, 512, 2048, dtype=torch.bfloat16, device=DEVICE))
