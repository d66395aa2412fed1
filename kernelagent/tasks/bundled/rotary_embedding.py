"""Rotary position embedding: slices, a concatenation and broadcast products."""

import torch
from torch import nn

batch, heads, length, head_size = 4, 16, 1024, 128


class Model(nn.Module):
    def __init__(self, length, head_size):
        super().__init__()
        rates = 10_000.0 ** (-torch.arange(0, head_size, 2) / head_size)
        angles = torch.outer(torch.arange(length), rates).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x):
        first, second = x.chunk(2, dim=-1)
        return x * self.cos + torch.cat([-second, first], dim=-1) * self.sin


def get_inputs():
    return [torch.randn(batch, heads, length, head_size)]


def get_init_inputs():
    return [length, head_size]
