"""Leads requests that would otherwise be alike to distinct ideas, the likeliest first."""

from kernelagent.prompts.brief import Goal
from kernelagent.prompts.traits import Traits

_SURE = "Go for the surest large gain, and get it right the first time."
_BOLD = "Other attempts take the safe route. Go for the floor."
_LESS = (
    "Other attempts compute what `Model` does, step by step. Look first for a rewrite that removes arithmetic or a "
    "large intermediate altogether. If there is none,"
)
_UNLESS = "If algebra removes the heavy operator, do that instead."

_FIRST = {
    "matmul": (
        f"{_SURE} Run the large matmuls through PyTorch in the fastest form that the precision allows, "
        f"and fuse all that lies between them into as few kernels as you can. {_UNLESS}",
        f"{_BOLD} Leave no pass around the matmuls that could be avoided: drive cuBLASLt yourself, with its epilogue "
        "and a tuned choice of algorithm, and read no byte of the weights twice where they are the limit. Fuse "
        "layers that are too small for a library into a kernel of your own.",
        f"{_LESS} cut the cost of the products themselves, as far as the error bound safely allows.",
    ),
    "convolution": (
        f"{_SURE} Leave large convolutions to cuDNN, in the layout and type in which it is fastest, and do all that "
        f"follows each in one pass of your own. {_UNLESS}",
        f"{_BOLD} Write the convolution yourself, on tensor cores if the precision allows, with the conversion of its "
        "input and all that follows fused in, so that no full-size intermediate reaches memory. In a deep network, "
        "do that for the layers that are furthest from their limit.",
        f"{_LESS} recast the convolution into a shape that the hardware likes better: as a matmul, or with phases, "
        "taps or neighbouring pixels stacked as channels.",
    ),
    "few_channels": (
        f"{_SURE} With so few channels, that is a direct convolution of your own with all that follows fused in, "
        f"unless its FLOPs would take too long at the float32 rate. {_UNLESS}",
        f"{_BOLD} Fuse as many layers as fit on the chip into one kernel, and put its products on tensor cores if "
        "float32 arithmetic would be the limit, with taps and channels together as the summed axis.",
        f"{_LESS} try the libraries at their best: channels padded or taps stacked as channels, and one fused pass "
        "after each layer.",
    ),
    "attention": (
        f"{_SURE} Use PyTorch's fused attention where it applies, run the other matmuls in the fastest form that the "
        "precision allows, and fuse all that lies between them.",
        f"{_BOLD} Write the attention kernel yourself, on tensor cores, reading and writing the very forms that its "
        "neighbours use.",
        f"{_LESS} remove every copy, transpose and separate pointwise pass around the products.",
    ),
    "recurrent": (
        f"{_SURE} Batch all that does not depend on the last step, fuse each step, and take the host out of the loop.",
        f"{_BOLD} Run the whole sequence in one persistent kernel that keeps its weights on the chip.",
        f"{_LESS} overlap the layers and directions, which need not wait for each other's last step.",
    ),
    "memory": (
        f"{_SURE} Fuse everything into as few passes as you can, ideally one, with wide and coalesced accesses.",
        f"{_BOLD} Read each byte exactly once, and keep as many loads in flight as the registers allow: much work for "
        "each thread, the next tile loaded while this one is used, and streaming stores (`__stcs`).",
        f"{_LESS} divide the work in another way than the obvious one: small independent pieces, a warp to each, with "
        "no barriers and full occupancy.",
    ),
    "cpu": (
        f"{_SURE} Leave large products to PyTorch, and fuse the rest into one parallel, vectorised pass. {_UNLESS}",
        f"{_BOLD} Work in blocks that stay in the cache through all the steps, with explicit vector code inside.",
        f"{_LESS} change the layout or the order of the loops, so that every inner loop is long and contiguous.",
    ),
}
_IMPROVE = (
    "Go for the surest saving: find the part that is furthest, in time, from what its own bytes and FLOPs need at "
    "the best rates that the precision allows, and fix that.",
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
    if traits.lead == "convolution" and traits.few_channels:
        return _FIRST["few_channels"]
    return _FIRST.get(traits.lead, _FIRST["memory"])
