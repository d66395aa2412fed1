"""BERT-base with random weights: 32 padded sequences of 128 tokens in float16. It needs transformers."""

import torch
from transformers import BertConfig, BertModel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RANDOM = torch.Generator().manual_seed(0)
TOKENS = torch.randint(30522, (32, 128), generator=RANDOM).to(DEVICE)
MASK = (torch.arange(128) < torch.randint(64, 129, (32, 1), generator=RANDOM)).long().to(DEVICE)


def get_model():
    return BertModel(BertConfig()).to(DEVICE, torch.float16).eval()


def run(model):
    return model(TOKENS, attention_mask=MASK).last_hidden_state
