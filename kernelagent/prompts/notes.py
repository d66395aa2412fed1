"""Chooses the technique notes, which are in templates/notes."""

from kernelagent.prompts.traits import Traits
from kernelagent.sandbox.languages.language import Language

_WORTH_A_NOTE = 0.03
"""Of eager's time. It is low, since a small share grows once the large ones are dealt with."""
_WORTH_A_KERNEL = 0.2
"""The share from which products are worth the long note on how to write them."""


def notes_for(traits: Traits, language: Language) -> list[str]:
    """Their names, the most useful first."""
    weights = _on_a_gpu(traits) if traits.gpu else _on_a_cpu(traits)
    weights["backward"] = 4 * traits.backward
    weights |= language.notes
    return sorted((name for name in weights if weights[name] >= _WORTH_A_NOTE), key=lambda name: -weights[name])


def _on_a_gpu(traits: Traits) -> dict[str, float]:
    """A heavy operator's main note counts double: it holds what a model is least likely to think of."""
    convolution = traits.share("convolution")
    # The notes on few rows and on experts say all that those need of matmuls and attention.
    matmul = traits.share("matmul", "attention") * (traits.many_rows and not traits.experts)
    attention = traits.share("attention") * traits.many_rows
    tensor_cores = traits.capability >= (8,) and not traits.double
    own_products = max(convolution * traits.half_convolutions, attention, traits.layers, traits.experts) * tensor_cores
    block = traits.layers or traits.experts or (traits.few_rows and traits.lead in ("matmul", "attention"))
    wgmma = traits.hopper and tensor_cores and max(own_products, matmul) >= _WORTH_A_KERNEL
    chained = traits.capability >= (9,) and (block or traits.launch_bound or wgmma)
    return {
        "experts": 3 * traits.experts,
        "few_rows": 2 * traits.share("matmul") * traits.few_rows,
        "layers": 2 * traits.layers,
        "split": 2 * matmul * traits.split,
        "convolution": 2 * convolution,
        "transposed": 1.5 * convolution * traits.transposed,
        "direct": 2.5 * convolution * traits.few_channels,
        "depthwise": 2 * traits.share("depthwise") + traits.share("pooling") * (not convolution),
        "attention": 2 * attention,
        "recurrent": 2 * traits.share("recurrent"),
        "scans": 2 * traits.share("scan"),
        "matmul": matmul * (not traits.double),
        "half": 0.5 * (traits.half or (not traits.exact and matmul + convolution > 0)),
        "launches": 0.5 * (traits.launch_bound or traits.lead == "recurrent"),
        "hopper": 0.48 * (traits.hopper and (wgmma or chained)),
        "wgmma": 0.47 * wgmma,
        "dependent_launch": 0.45 * chained,
        "memory": max(traits.share("pointwise"), 0.3) * (not block),
        "reductions": max(2 * traits.share("reduction"), 0.15 * ("reduction" in traits.shares)) * (not block),
        "rewrites": 0.25 * (traits.share("matmul", "attention", "convolution", "pooling") > 0 and not traits.half),
        "mma": min(own_products, 0.2),
        "generation": 0.1,
    }


def _on_a_cpu(traits: Traits) -> dict[str, float]:
    products = traits.share("matmul", "convolution", "depthwise", "recurrent")
    return {"cpu_loops": 1, "cpu_matmul": products, "attention": traits.share("attention"), "rewrites": products / 2}
