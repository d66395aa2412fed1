"""The first stage of an image model: convolution, batch norm, ReLU and pooling."""

import torch
from torch import nn

batch, channels, size = 16, 32, 128


class Model(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(3, channels, kernel_size=3, padding=1)
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, images):
        return nn.functional.max_pool2d(torch.relu(self.norm(self.conv(images))), 2)


def get_inputs():
    return [torch.randn(batch, 3, size, size)]


def get_init_inputs():
    return [channels]
