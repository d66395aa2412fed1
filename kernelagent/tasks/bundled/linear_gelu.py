"""A linear layer and its activation: the matrix product takes nearly all the time."""

import torch
from torch import nn

tokens, features_in, features_out = 1024, 2048, 2048


class Model(nn.Module):
    def __init__(self, features_in, features_out):
        super().__init__()
        self.linear = nn.Linear(features_in, features_out)

    def forward(self, x):
        return nn.functional.gelu(self.linear(x))


def get_inputs():
    return [torch.randn(tokens, features_in)]


def get_init_inputs():
    return [features_in, features_out]
