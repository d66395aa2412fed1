"""A float32 linear layer, for which TF32 matters."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4096, 4096)

    def forward(self, x):
        return torch.relu(self.linear(x)) * 0.25


def get_inputs():
    return [torch.randn(1024, 4096)]
