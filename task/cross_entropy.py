"""The loss of each token over a large vocabulary, with integer labels."""

import torch
from torch import nn

tokens, vocabulary = 512, 32_000


class Model(nn.Module):
    def forward(self, logits, labels):
        return nn.functional.cross_entropy(logits, labels, reduction="none")


def get_inputs():
    return [torch.randn(tokens, vocabulary), torch.randint(vocabulary, (tokens,))]


def get_init_inputs():
    return []
