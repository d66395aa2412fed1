"""Opens the evaluator that `--device` and `--ray` ask for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from kernelagent.errors import UsageError
from kernelagent.sandbox.devices.cluster.remote import join_cluster
from kernelagent.sandbox.devices.gpus import choose_several
from kernelagent.sandbox.devices.local import LocalEvaluator
from kernelagent.sandbox.devices.pool import Pool
from kernelagent.sandbox.evaluator import Evaluator
from kernelagent.schema.settings import JudgeSettings, UserData


@contextmanager
def open_evaluator(
    device: str,
    settings: JudgeSettings,
    *,
    confined: bool = True,
    ray: str | None = None,
    data: UserData | None = None,
) -> Iterator[Evaluator]:
    """With `ray`, the address of a running cluster, `device` chooses among the cluster's devices."""
    if ray is not None:
        if data and (data.weights or data.inputs):
            raise UsageError(
                "--weights and --inputs cannot be used with --ray: your tensors never leave this machine. "
                "Search on the cluster without them, then check the winner here with them."
            )
        with join_cluster(ray, device, settings, confined=confined) as remote:
            yield Pool(remote)
        return
    names = choose_several(device)
    with ExitStack() as stack:
        local = [
            stack.enter_context(LocalEvaluator(name, settings, confined=confined, sharing=len(names), data=data))
            for name in names
        ]
        yield local[0] if len(local) == 1 else Pool(local)
