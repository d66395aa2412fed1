"""Bound by launches: 24 small residual blocks in float16."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = (nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 256), nn.GELU()) for _ in range(24))
        self.blocks = nn.ModuleList(blocks).half()

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


def get_inputs():
    return [torch.randn(64, 256, dtype=torch.float16)]
