"""What makes the task's `Model` into `ModelNew`."""

import copy
from typing import Any, ClassVar

import torch
from torch import nn

from kernelagent.runs.export.runtime.dispatch import Dispatch
from kernelagent.runs.export.runtime.isolation import outside_inference_mode
from kernelagent.runs.export.runtime.program import Program


class DropIn(nn.Module):
    """Stands before `Model` among the bases, so the weights and `super().forward` are the reference's."""

    _exported: ClassVar[Program]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        program, users_dtype = self._exported, torch.get_default_dtype()
        with outside_inference_mode():
            arguments = copy.deepcopy((args, kwargs)) if program.takes(args, kwargs) else None
            torch.set_default_dtype(users_dtype if program.default_dtype == torch.float32 else program.default_dtype)
            try:
                super().__init__(*args, **kwargs)
            finally:
                torch.set_default_dtype(users_dtype)
        self._exported_dispatch = Dispatch(self, arguments)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = None if torch.compiler.is_exporting() else self._exported_dispatch(self, args, kwargs)
        return super().forward(*args, **kwargs) if output is None else output[0]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._forget_candidate()
        with outside_inference_mode():
            return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._forget_candidate()
        super()._load_from_state_dict(*args, **kwargs)

    def _forget_candidate(self) -> None:
        # There is none yet if `Model` moves or loads itself in its constructor.
        if dispatch := vars(self).get("_exported_dispatch"):
            dispatch.session = None
