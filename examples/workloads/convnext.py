"""ConvNeXt-T with random weights: a batch of 64 images in float16. It needs transformers."""

import torch
from transformers import ConvNextConfig, ConvNextForImageClassification

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IMAGES = torch.randn(64, 3, 224, 224, generator=torch.Generator().manual_seed(0)).to(DEVICE, torch.float16)


def get_model():
    # The usual layer scale of 1e-6 would hide every block's work from the output until it is trained.
    config = ConvNextConfig(num_labels=1000, layer_scale_init_value=0.5)
    return ConvNextForImageClassification(config).to(DEVICE, torch.float16).eval()


def run(model):
    return model(IMAGES).logits
