"""Triton, which compiles in the worker, as each kernel is first launched."""

from kernelagent.sandbox.languages.language import Language

_ONLY_FOR_CUDA = ("matmul", "mma", "hopper", "wgmma", "dependent_launch", "generation", "memory", "direct", "scans")
_KNOWN_GOOD = """\
import torch
import triton
import triton.language as tl


@triton.jit
def twice(x, y, count):  # {mark}
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(y + i, 2 * tl.load(x + i, mask=i < count), mask=i < count)


class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x := x.contiguous())
        twice[(triton.cdiv(x.numel(), 256),)](x, y, x.numel())
        return y
"""

TRITON = Language(
    name="triton",
    kind="cuda",
    title="Triton",
    how_to_build="its `@triton.jit` kernels",
    what_may_run="`forward` must launch a kernel of yours. PyTorch operators may do the rest. Use no `torch.compile`.",
    conventions="Use no `triton.autotune`: mark block sizes, `num_warps` and `num_stages` for tuning instead.",
    pitfalls=(
        "The extent of `tl.arange` is a power of two, so mask the rest. A kernel reads no Python global but a "
        "`tl.constexpr(...)`. Pass an extent that varies as a plain argument, or each value compiles anew.",
        "`tl.maximum`, `tl.minimum` and `tl.max` drop a NaN: use `tl.where`, or `propagate_nan=tl.PropagateNan.ALL` "
        "in the first two. Offsets are 32 bits wide unless you cast the program id.",
        '`tl.dot` rounds float32 operands to TF32 unless given `input_precision="tf32x3"` or `"ieee"`. Cast half '
        "types to float32 before `tl.exp`, `tl.sqrt` and the like.",
    ),
    notes=dict.fromkeys(_ONLY_FOR_CUDA, 0) | {"triton": 1},
    compilers="Triton",
    kernel_pattern=r"@(?:\w++\.)?jit\b(?!\.)|\btriton\.jit\(",
    known_good=_KNOWN_GOOD,
    watcher="kernelagent.sandbox.worker.triton_kernels:watch",
)
