"""Causal attention that writes out its whole matrix of scores."""

import torch
from torch import nn

batch, heads, length, head_size = 4, 12, 512, 64


class Model(nn.Module):
    def forward(self, query, key, value):
        scores = query @ key.transpose(-2, -1) * query.size(-1) ** -0.5
        future = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1)
        return torch.softmax(scores.masked_fill(future, float("-inf")), dim=-1) @ value


def get_inputs():
    return [torch.randn(batch, heads, length, head_size) for _ in range(3)]


def get_init_inputs():
    return []
