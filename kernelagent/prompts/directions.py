"""Leads requests that would otherwise be alike to distinct ideas, the likeliest first."""

from kernelagent.prompts.brief import Goal
from kernelagent.prompts.traits import Traits

_FLOOR = "Go for the floor."
_OTHER = "Other attempts write the heavy kernels themselves."
_LESS = (
    "Other attempts compute what `Model` does, step by step. Look first for a rewrite that removes arithmetic or a "
    "large intermediate altogether. If there is none,"
)
_UNLESS = "If algebra removes the heavy operator, do that instead."

_FIRST = {
    "matmul": (
        f"{_FLOOR} Run the large matmuls in the fastest form that the precision allows, and leave no pass around them "
        f"that an epilogue, cuBLASLt's or your own, could absorb. {_UNLESS}",
        f"{_LESS} cut the cost of the products themselves, as far as the error bound safely allows.",
        "Other attempts call a library for the products. Write them yourself, on tensor cores if the precision allows, "
        "with the conversion of the operands and all that follows fused in.",
    ),
    "layers": (
        f"{_FLOOR} Write the matmuls yourself, at the full rate of the tensor cores, with all that lies between them "
        f"in their epilogues, and as few kernels as the dependencies allow. {_UNLESS}",
        f"{_OTHER} Take the libraries at their best: cuBLASLt with its epilogues and a tuned choice of algorithm, "
        "independent matmuls side by side, and one kernel of yours for all that lies between two of their calls.",
        "Other attempts write all the matmuls or none. Write just those whose epilogue saves the most, or that fill "
        "the GPU worst, and fuse across a boundary that others would leave: two products in one kernel, or attention "
        "with its neighbours.",
    ),
    "few_rows": (
        f"{_FLOOR} Write a kernel for each matmul, with the weights loaded straight into registers and all the small "
        "steps folded in, and keep the memory busy from one kernel to the next.",
        f"{_FLOOR} Other attempts load weights into registers. Give each kernel one block on each multiprocessor, "
        "which streams its even share through a ring of asynchronous copies in under half of the shared memory, so "
        "that the next kernel fills its own ring meanwhile.",
        "Other attempts launch a kernel for each matmul. Remove boundaries: merge steps that need no exchange across "
        "the grid, or run one persistent kernel whose loads of weights run ahead across its barriers.",
    ),
    "experts": (
        f"{_FLOOR} Route on the device, and write two persistent grouped matmuls with the gather, the activation and "
        "the routing weights fused in.",
        f"{_FLOOR} Other attempts use large persistent blocks. Use small tiles, with several blocks on each "
        "multiprocessor, so that uneven experts balance themselves.",
        "Other attempts run the two matmuls apart. Let a block carry a slice of an expert's hidden layer through both, "
        "and make the routing as short as it can be.",
    ),
    "convolution": (
        f"{_FLOOR} Write the convolution yourself, on tensor cores if the precision allows, with the conversion of its "
        "input and all that follows fused in, so that no full-size intermediate reaches memory. In a deep network, "
        f"do that for the layers that are furthest from their limit. {_UNLESS}",
        f"{_LESS} recast the convolution into a shape that the hardware likes better: as a matmul, or with phases, "
        "taps or neighbouring pixels stacked as channels.",
        f"{_OTHER} Leave large convolutions to cuDNN, in the layout and type in which it is fastest, and do all that "
        "follows each in one pass of your own.",
    ),
    "few_channels": (
        f"{_FLOOR} Fuse as many layers as fit on the chip into one kernel, and put its products on tensor cores if "
        f"float32 arithmetic would be the limit, with taps and channels together as the summed axis. {_UNLESS}",
        "Other attempts use tensor cores. Write a direct convolution with all that follows fused in, and with as many "
        "outputs for each thread as the registers hold.",
        f"{_LESS} try the libraries at their best: channels padded or taps stacked as channels, and one fused pass "
        "after each layer.",
    ),
    "attention": (
        f"{_FLOOR} Write the attention kernel yourself, on tensor cores, reading and writing the very forms that its "
        "neighbours use.",
        f"{_OTHER} Use PyTorch's fused attention where it applies, run the other matmuls in the fastest form that the "
        "precision allows, and fuse all that lies between them.",
        f"{_LESS} remove every copy, transpose and separate pointwise pass around the products.",
    ),
    "recurrent": (
        f"{_FLOOR} Run the whole sequence in one persistent kernel that keeps its weights on the chip.",
        "Other attempts run one kernel. Batch all that does not depend on the last step, and fuse each step.",
        f"{_LESS} overlap the layers and directions, which need not wait for each other's last step.",
    ),
    "memory": (
        f"{_FLOOR} Read each byte exactly once, and keep as many loads in flight as the registers allow: much work for "
        "each thread, the next tile loaded while this one is used, and streaming stores (`__stcs`).",
        f"{_LESS} divide the work in another way than the obvious one: small independent pieces, a warp to each, with "
        "no barriers and full occupancy.",
    ),
    "cpu": (
        f"{_FLOOR} Work in blocks that stay in the cache through all the steps, with explicit vector code inside.",
        f"{_OTHER} Leave large products to PyTorch, and fuse the rest into one parallel, vectorised pass. {_UNLESS}",
        f"{_LESS} change the layout or the order of the loops, so that every inner loop is long and contiguous.",
    ),
}
_IMPROVE = (
    "Find the kernels that are furthest, in time, from what their own bytes and FLOPs need at the best rates that the "
    "precision allows, and fix all of those.",
    "Other attempts polish this design. Change its structure: fuse across the boundary where the most bytes go "
    "through memory, even if that replaces a library call with code of your own. If it is one pass already, divide "
    "the work among threads in another way.",
    "Other attempts speed up the work that it does. Make it do less: an algebraic rewrite, narrower intermediates, or "
    "cheaper arithmetic within the error bound.",
)
_FURTHER = (
    "Change the layout of the data, such as that of the intermediates, to suit the slowest step.",
    "Hide latency: load the next piece while computing this one, and let independent steps overlap.",
    "Move the line between library calls and your own code, in whichever direction has not been tried.",
    "Find the simplest design that could be faster: fewer stages, less synchronisation, less index arithmetic.",
    "Think of two quite different designs, and combine the best part of each.",
)
_REPAIR = (
    "Keep the idea, and its speed.",
    "Keep the idea, but replace the part that fails with a simpler way to do the same.",
)


def direction_for(goal: Goal, number: int, traits: Traits) -> str:
    choices = _choices(goal, traits)
    if number < len(choices):
        return choices[number]
    further = choices[-1:] if goal == "repair" else _FURTHER
    choice = further[(number - len(choices)) % len(further)]
    return f"This is try {number + 1} at this step, so avoid the obvious. {choice}"


def _choices(goal: Goal, traits: Traits) -> tuple[str, ...]:
    if goal != "first":
        return _REPAIR if goal == "repair" else _IMPROVE
    if not traits.gpu:
        return _FIRST["cpu"]
    if traits.experts:
        return _FIRST["experts"]
    if traits.lead in ("matmul", "attention") and traits.few_rows and not traits.many_rows:
        return _FIRST["few_rows"]
    if traits.layers:
        return _FIRST["layers"]
    if traits.lead == "convolution" and traits.few_channels:
        return _FIRST["few_channels"]
    return _FIRST.get(traits.lead, _FIRST["memory"])
