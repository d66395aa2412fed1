"""A scaled residual sum, a layer norm and a ReLU, in primitive operators that each pass over memory."""

import torch
from torch import nn

tokens, width = 6144, 2048


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x, residual):
        summed = residual + 0.5 * x
        centered = summed - summed.mean(-1, keepdim=True)
        variance = centered.pow(2).mean(-1, keepdim=True)
        normed = centered * torch.rsqrt(variance + 1e-5)
        return torch.relu(normed * self.weight + self.bias)


def get_inputs():
    return [torch.randn(tokens, width), torch.randn(tokens, width)]


def get_init_inputs():
    return [width]
