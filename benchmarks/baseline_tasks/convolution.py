"""A float32 convolution with its epilogue."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(64, 128, 3, padding=1)

    def forward(self, x):
        return torch.relu(self.conv(x)) * 0.25


def get_inputs():
    return [torch.randn(64, 64, 64, 64)]
