"""Starts an actor for each device of the cluster."""

import sys
from collections import Counter
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kernelagent.errors import MachineError, UsageError
from kernelagent.sandbox.devices.cluster import actor
from kernelagent.sandbox.devices.cluster.messages import Answer, Member, Open

_START_SECONDS = 120
_OPEN_SECONDS = 900
# Above any evaluator's capacity and slots: a call that waits for the device must not keep out another.
_CALLS_AT_ONCE = 1024


@dataclass
class Placed:
    handle: Any
    node: str
    member: Member


def place(terms: Open) -> list[Placed]:
    cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}
    on_gpus = terms.device != "cpu" and ray.cluster_resources().get("GPU")
    if terms.device in ("cuda", "all") and not on_gpus:
        raise UsageError("The Ray cluster has no GPU. Check `ray status`, or pass --device cpu.")
    # They are not detached, so Ray ends them when this process dies.
    ray.cloudpickle.register_pickle_by_value(sys.modules[actor.__name__])
    remote: Any = ray.remote(num_cpus=0, max_concurrency=_CALLS_AT_ONCE)(actor.Actor)
    handles = [remote.options(**where).remote() for where in (_one_per_gpu() if on_gpus else _one_per_node(cpus))]
    identities = [_identify(reference) for reference in [handle.identify.remote() for handle in handles]]
    sharing, openings = Counter(node for node, _ in identities), []
    for handle, (node, name) in zip(handles, identities, strict=True):
        own = terms.model_copy(update={"device": "cuda" if on_gpus else "cpu", "sharing": sharing[node]})
        threads = max(1, int(cpus.get(node, 1)) // sharing[node])
        openings.append((handle, name, handle.open.remote(own.model_dump_json(), threads)))
    return [Placed(handle, name, _member(opening, name)) for handle, name, opening in openings]


def _one_per_gpu() -> list[dict[str, object]]:
    if not (free := int(ray.available_resources().get("GPU", 0))):
        raise MachineError("Other jobs hold every GPU of the Ray cluster. Check `ray status`, and try again later.")
    return [{"num_gpus": 1}] * free


def _one_per_node(cpus: dict[str, float]) -> list[dict[str, object]]:
    """A node that offers no CPU, as a head often does, is not meant for work."""
    if not (nodes := [node for node, count in cpus.items() if count]):
        raise MachineError("No node of the Ray cluster offers a CPU. Check `ray status`.")
    return [{"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)} for node in nodes]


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
    if answer.error:
        raise MachineError(f"On the Ray node {name}: {answer.error[1]}")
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
