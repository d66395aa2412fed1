"""Starts an actor for each device of the cluster."""

import sys
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kernelagent.errors import MachineError, UsageError
from kernelagent.sandbox.devices.cluster import actor
from kernelagent.sandbox.devices.cluster.messages import Answer, Join, Member, Open

_START_SECONDS = 120
_OPEN_SECONDS = 900
# Above any evaluator's capacity and slots: a call that waits for the device must not keep out another.
_CALLS_AT_ONCE = 1024


@dataclass
class Placed:
    handle: Any
    node: str
    member: Member


def place(join: Join) -> list[Placed]:
    nodes = ray.nodes()
    cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in nodes if node["Alive"]}
    kind = _kind(join.device)
    handles = _start(_one_per_gpu() if kind == "cuda" else _one_per_node(cpus))
    identities = [_identify(reference) for reference in [handle.identify.remote() for handle in handles]]
    sharing = Counter(node for node, _ in identities)
    openings = []
    for handle, (node, _) in zip(handles, identities, strict=True):
        threads = max(1, int(cpus.get(node, 1)) // sharing[node])
        request = Open(
            kind=kind, settings=join.settings, confined=join.confined, sharing=sharing[node], threads=threads
        )
        openings.append(handle.open.remote(request.model_dump_json()))
    return [
        Placed(handle, name, _member(opening, name))
        for handle, (_, name), opening in zip(handles, identities, openings, strict=True)
    ]


def _kind(device: str) -> Literal["cuda", "cpu"]:
    has_gpus = bool(ray.cluster_resources().get("GPU"))
    if device in ("cuda", "all") and not has_gpus:
        raise UsageError("The Ray cluster has no GPU. Check `ray status`, or pass --device cpu.")
    return "cuda" if has_gpus and device != "cpu" else "cpu"


def _one_per_gpu() -> list[dict[str, object]]:
    if not (free := int(ray.available_resources().get("GPU", 0))):
        raise MachineError("Other jobs hold every GPU of the Ray cluster. Check `ray status`, and try again later.")
    return [{"num_gpus": 1}] * free


def _one_per_node(cpus: dict[str, float]) -> list[dict[str, object]]:
    """A node that offers no CPU, as a head often does, is not meant for work."""
    if not (nodes := [node for node, count in cpus.items() if count]):
        raise MachineError("No node of the Ray cluster offers a CPU. Check `ray status`.")
    return [{"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)} for node in nodes]


def _start(places: list[dict[str, object]]) -> list[Any]:
    """They are not detached, so Ray ends them when this process dies."""
    ray.cloudpickle.register_pickle_by_value(sys.modules[actor.__name__])
    remote: Any = ray.remote(actor.Actor)
    return [remote.options(num_cpus=0, max_concurrency=_CALLS_AT_ONCE, **place).remote() for place in places]


def _identify(reference: Any) -> tuple[str, str]:
    node, name, digest = _get(reference, _START_SECONDS, "An actor on the Ray cluster")
    remedy = "Install the same kernelagent as here into the Python environment that runs Ray on every node."
    if digest is None:
        raise MachineError(f"The Ray node {name} lacks kernelagent. {remedy}")
    if digest != (ours := actor.code_digest()):
        raise MachineError(f"The Ray node {name} has another version of kernelagent ({digest}, not {ours}). {remedy}")
    return node, name


def _member(opening: Any, name: str) -> Member:
    answer = Answer.model_validate_json(_get(opening, _OPEN_SECONDS, f"The evaluator on the Ray node {name}"))
    if answer.failure:
        raise MachineError(f"On the Ray node {name}: {answer.failure.message}")
    return Member.model_validate(answer.result)


def _get(reference: Any, seconds: float, what: str) -> Any:
    try:
        return ray.get(reference, timeout=seconds)
    except TimeoutError:
        raise MachineError(f"{what} did not start in {seconds} s. Check `ray status`, and try again.") from None
    except RayError as error:
        raise MachineError(f"{what} did not start: {last_line(error)}") from None


def last_line(error: Exception) -> str:
    """Ray puts a remote traceback, or an actor's particulars, before the cause."""
    return str(error).strip().rpartition("\n")[2].strip()[:500]
