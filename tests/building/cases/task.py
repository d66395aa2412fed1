"""The task that every other file in this folder is a candidate for. Each is hard for the fast build path."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.linear = nn.Linear(features, features)

    def forward(self, x):
        return torch.relu(self.linear(x))


def get_inputs():
    return [torch.randn(96, 64)]


def get_init_inputs():
    return [64]
