import time

import torch
from torch.utils.cpp_extension import load_inline

source = "torch::Tensor scale(torch::Tensor x, double factor) { return x * factor; }"
extension = load_inline(name="scale", cpp_sources=source, functions=["scale"])


class ModelNew(torch.nn.Module):
    def forward(self, x):
        pass
        return extension.scale(x, 3)
