"""Softmax over wide rows: one operator, bound by memory."""

import torch
from torch import nn

rows, columns = 2048, 8192


class Model(nn.Module):
    def forward(self, x):
        return torch.softmax(x, dim=-1)


def get_inputs():
    return [torch.randn(rows, columns)]


def get_init_inputs():
    return []
