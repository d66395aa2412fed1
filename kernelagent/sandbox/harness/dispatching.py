"""The base of the modes through which the judge watches a reference's operators."""

from torch.utils._python_dispatch import TorchDispatchMode


class EagerMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and guarding against that would import the compiler, which takes seconds."""
        return False
