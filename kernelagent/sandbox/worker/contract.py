"""The parts of the contract that only the worker can see. Each check raises `Breach`."""

import weakref

import torch
from torch import Tensor

from kernelagent.sandbox.harness.protocol import Call
from kernelagent.sandbox.harness.values import Inputs, Outputs, fingerprint

_MOST_WATCHED = 16


class Breach(Exception):
    pass


def global_settings() -> dict[str, object]:
    backends = torch.backends
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    on_gpu = torch.cuda.is_initialized()
    return {
        "the float32 matmul precision (allow_tf32)": _precision("cuda", "matmul"),
        "cuDNN's float32 precision (allow_tf32)": (_precision("cuda", "conv"), _precision("cuda", "rnn")),
        "oneDNN's float32 precision": (_precision("mkldnn", "matmul"), _precision("mkldnn", "conv")),
        "reduced-precision reductions": (
            matmul.allow_fp16_reduced_precision_reduction,
            matmul.allow_bf16_reduced_precision_reduction,
            matmul.allow_fp16_accumulation,
        ),
        "cudnn.benchmark": cudnn.benchmark,
        "cudnn.enabled": cudnn.enabled,
        "cudnn.deterministic": cudnn.deterministic,
        "mkldnn.enabled": backends.mkldnn.enabled,
        "the attention back ends": (
            backends.cuda.flash_sdp_enabled(),
            backends.cuda.mem_efficient_sdp_enabled(),
            backends.cuda.math_sdp_enabled(),
            backends.cuda.cudnn_sdp_enabled(),
        ),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "the default dtype": torch.get_default_dtype(),
        "the number of threads": torch.get_num_threads(),
        "gradient mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": (torch.is_autocast_enabled("cuda"), torch.is_autocast_enabled("cpu")),
        "the default device, or another torch function mode": torch._C._len_torch_function_stack(),
        "the dispatch mode": torch._C._len_torch_dispatch_stack(),
        "the current stream": on_gpu and torch.cuda.current_stream().cuda_stream,
    }


def check_settings(before: dict[str, object]) -> None:
    if changed := [name for name, value in global_settings().items() if value != before[name]]:
        raise Breach(
            f"It changes PyTorch's global settings, and so the rest of its user's program: {'; '.join(changed)}. "
            "Leave them as they are."
        )


def check_layouts(inputs: Inputs, call: Call, mutable: list[int]) -> None:
    for index, (tensor, slot) in enumerate(zip(inputs.tensors, call.inputs, strict=True)):
        if index not in mutable and (list(tensor.shape), list(tensor.stride())) != (slot.shape, slot.strides):
            raise Breach("It reshapes its caller's input in place. Use a view instead.")


def check_finished(outputs: Outputs, delivered: Outputs) -> None:
    """`delivered` was copied on the caller's stream as the call returned."""
    if any(fingerprint(output) != fingerprint(delivered[name]) for name, output in outputs.items()):
        raise Breach(
            "Its output was still being written after forward returned. Make the caller's stream wait for every "
            "side stream, and join every thread."
        )


class EarlierOutputs:
    """Checks that outputs stay as they were returned.

    The last is held, as a caller would hold it, and so are two early ones if there is room. The rest are watched for as
    long as the candidate itself keeps their memory, which shows up a ring of buffers of any length.
    """

    def __init__(self, *, tight: bool) -> None:
        self._to_hold = () if tight else (1, 4)
        self._calls = 0
        self._held: dict[int, Outputs] = {}
        self._watched: list[_Watched] = []

    @property
    def last(self) -> Outputs:
        return self._held.get(self._calls if self._calls in self._to_hold else 0, {})

    def check_and_add(self, outputs: Outputs) -> None:
        if any(output.overwritten() for output in self._watched):
            raise Breach(
                "A later call overwrites an output that was already returned. Return a new tensor from each call "
                "(clone a static buffer)."
            )
        alive = [output for output in self._watched if output.storage() is not None]
        self._watched = alive[:_MOST_WATCHED] + [_Watched(tensor) for tensor in outputs.values()]
        self._calls += 1
        self._held[self._calls if self._calls in self._to_hold else 0] = outputs


class _Watched:
    def __init__(self, tensor: Tensor) -> None:
        self.storage = weakref.ref(tensor.untyped_storage())
        self._dtype, self._layout = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())
        self._was = self._fingerprint()

    def overwritten(self) -> bool:
        return self._fingerprint() not in (self._was, None)

    def _fingerprint(self) -> list[int] | None:
        if (storage := self.storage()) is None:
            return None
        return fingerprint(torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._layout))


def _precision(backend: str, operator: str) -> str:
    value = torch._C._get_fp32_precision_getter(backend, operator)
    return "ieee" if value == "none" else value
