"""RMS normalization as language models write it, in primitive operators."""

import torch
from torch import nn

tokens, width = 4096, 4096


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def get_inputs():
    return [torch.randn(tokens, width)]


def get_init_inputs():
    return [width]
