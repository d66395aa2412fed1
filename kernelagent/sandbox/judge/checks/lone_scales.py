"""Is the candidate right when a weight that is a single number has its other sign, or has grown past 1?"""

from kernelagent.sandbox.harness.protocol import Loading
from kernelagent.sandbox.harness.weights import gather
from kernelagent.sandbox.judge.checks.examiner import Examiner, Failure
from kernelagent.schema.profile import Size


def failure(examiner: Examiner, size: Size) -> Failure | None:
    """Such a value goes to a second instance, or to the first if the candidate keeps that one's in a global."""
    examiner.size = size
    # The trial's own weights go first, so that they are the ones that a global keeps.
    if _failure_with(1, "new", examiner, size):
        return None
    failures = (_failure_of(kind, examiner, size) for kind in examiner.reference.scales.lone)
    return next(filter(None, failures), None)


def _failure_of(kind: str, examiner: Examiner, size: Size) -> Failure | None:
    how: Loading
    for how in ("beside", "in_place"):
        found = _failure_with(kind, how, examiner, size)
        # If it does not follow a change within the usual range either, the range is not the cause.
        if not found or not _failure_with(0.5, how, examiner, size):
            return found
    return None


def _failure_with(change: str | float, how: Loading, examiner: Examiner, size: Size) -> Failure | None:
    reference, worker = examiner.reference, examiner.worker
    with reference.lone_scales_changed(change):
        worker.load(gather(reference.model), how)
        drawn = examiner.try_draw(size, "negated")
        found = examiner.failure(drawn[0], examiner.call(*drawn), examiner.truth(*drawn)) if drawn else None
    if how == "beside":
        worker.rearrange("drop_second")
    elif how == "in_place":
        worker.load(gather(reference.model), how)
    examiner.bounds.clear()
    examiner.usual.clear()
    return found
