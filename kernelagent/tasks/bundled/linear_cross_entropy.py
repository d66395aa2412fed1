"""A language model's output layer with its loss. With --backward, the logits and their gradient fill most of memory."""

import torch
from torch import nn

tokens, width, vocabulary = 8192, 256, 8192


class Model(nn.Module):
    def __init__(self, width, vocabulary):
        super().__init__()
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, hidden, labels):
        return nn.functional.cross_entropy(self.head(hidden).float(), labels)


def get_inputs():
    return [torch.randn(tokens, width), torch.randint(vocabulary, (tokens,))]


def get_init_inputs():
    return [width, vocabulary]
