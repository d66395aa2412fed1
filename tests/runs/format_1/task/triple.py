import torch
from sizes import SIZE


class Model(torch.nn.Module):
    def forward(self, x):
        return 3 * x


def get_inputs():
    return [torch.randn(SIZE, SIZE)]


def get_init_inputs():
    return []
