"""The sentences that the terminal and the HTML report share, so that they can't disagree."""

import re
import shlex

from kernelagent.runs.exchange import Usage
from kernelagent.runs.record import Attempt, Budget, Plan, Run
from kernelagent.schema.baselines import BaselineTimes, title
from kernelagent.schema.verdict import Timing, Verdict

LACKS = {
    "stream": "does not follow its caller's stream",
    "capture": "cannot be captured in a CUDA graph",
    "instances": "is wrong beside a second instance with other weights",
    "weights": "keeps the weights that it first saw, so its export needs frozen=True",
    "nan": "hides a NaN that the reference hands on",
}
STOPS = {
    "attempts": "Every attempt of the budget is used.",
    "cost": "The cost budget is spent.",
    "minutes": "The time budget is spent.",
    "replies": "The stored replies ran out.",
    "floor": "The best candidate is near the floor that the device's rates set, so the search stopped early.",
    "stalled": "Nothing has improved for a good while, so the search stopped early.",
    "waiting": "The run is waiting for replies.",
    None: "The run is under way, or was cut short.",
}

# Control characters but for tab and newline, the marks that reorder text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a model or a task must not move the cursor, set the clipboard or read as other than it is."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def command(verb: str, *arguments: object) -> str:
    """A command line that can be pasted into a shell."""
    return shlex.join(["kernelagent", verb, *map(str, arguments)])


def milliseconds(time: float | None) -> str:
    if time is None:
        return "-"
    return f"{time:.0f} ms" if time >= 100 else f"{time:#.3g} ms"


def speedup(timing: Timing) -> str:
    return f"{timing.speedup:.2f}x over {title(timing.baseline)} ({timing.low:.2f} to {timing.high:.2f})"


def headline(verdict: Verdict) -> str:
    """Of a correct candidate."""
    assert verdict.timing
    return speedup(verdict.timing) + (
        f", {verdict.speedup.tf32:.2f}x with TF32 allowed" if verdict.speedup.tf32 else ""
    )


def times(verdict: Verdict) -> str:
    return milliseconds(verdict.time_ms) + f" ({milliseconds(verdict.graph_ms)} in a graph)" * bool(verdict.graph_ms)


def surcharges(verdict: Verdict) -> list[str]:
    """What its time holds beyond a call on the task's own inputs."""
    signed = "It is slower on signed inputs than on the task's own, so its time is on those."
    strides = "Its time includes a copy of its output to the reference's strides."
    return [signed] * verdict.timing.signed + [strides] * verdict.timing.restrided if verdict.timing else []


def shortcomings(verdict: Verdict) -> list[str]:
    """What keeps it from being a drop-in, and so where an export runs the reference."""
    return [f"It {LACKS[name]}." for name in verdict.lacks]


def gist(verdict: Verdict) -> str:
    """One line: the times of a correct candidate, or the start of the cause."""
    if verdict.status == "ok" and verdict.timing:
        return f"{times(verdict)}, {headline(verdict)}" + ", no drop-in" * (verdict.drop_in is False)
    words = " ".join(verdict.message.split())
    return words if len(words) <= 160 else words[:157] + "..."


def goal(plan: Plan) -> str:
    if plan.goal == "given":
        return "given"
    return f"{plan.goal} {plan.parent}" if plan.parent else "first try"


def constants(values: dict[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def sweep(attempt: Attempt) -> list[str]:
    """A line for each variant that was tried."""
    return [
        f"{constants(variant.constants)}: {variant.result.status}, {gist(variant.result)}"
        for variant in attempt.variants
    ]


def state(attempt: Attempt) -> str:
    if attempt.result:
        return attempt.result.status
    return "not judged" if attempt.reply or not attempt.asked else "no reply"


def baselines(measured: BaselineTimes) -> str:
    return ", ".join(f"{title(name)} {milliseconds(time)}" for name, time in measured.notable_ms.items())


def budget(limits: Budget) -> str:
    cost = f"${limits.max_cost:g}" if limits.max_cost else "no cost limit"
    time = f"{limits.max_minutes:g} minutes" if limits.max_minutes else "no time limit"
    variants = f"{limits.variants} tuning variant{'s' * (limits.variants != 1)}" if limits.variants else "no tuning"
    return f"{limits.attempts} attempt{'s' * (limits.attempts != 1)}, {cost}, {time}, {variants}"


def spent(usage: Usage) -> str:
    if not (usage.input_tokens or usage.output_tokens or usage.cost_usd):
        return "no tokens"
    cost = "price not known" if usage.cost_usd is None else f"${usage.cost_usd:.4f}"
    return f"{'about ' * usage.estimated}{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out, {cost}"


def outcome(run: Run) -> list[str]:
    """Whether PyTorch was beaten, then what a reader needs in order to weigh that."""
    best = run.best
    if not (best and best.result and (timing := best.result.timing)):
        return ["No candidate was correct." if any(each.judged for each in run.attempts) else "Nothing was judged."]
    if timing.low > 1:
        claim = "PyTorch was beaten"
    elif timing.is_slower:
        claim = "PyTorch was not beaten; the best correct candidate is slower"
    else:
        claim = "PyTorch was not beaten; the best correct candidate is as fast, within noise"
    taken = f"Attempt {best.id} takes {times(best.result)}; {baselines(timing)}."
    lines = [f"{claim}: {headline(best.result)}.", taken + " torch.compile was not timed." * (not timing.compile_ms)]
    lines += surcharges(best.result) + shortcomings(best.result)
    if best.result.drop_in is False:
        lines.append("No candidate was a drop-in, so this is the fastest correct one.")
    if best.constants:
        lines.append(f"It is attempt {best.parent}, tuned to {constants(best.constants)}.")
    if not best.result.speedup.tf32 and (tf32 := run.preparation.baselines_ms.get("eager+tf32")):
        lines.append(f"For comparison, eager with TF32, which may be less accurate, takes {milliseconds(tf32)}.")
    if best.recheck:
        return [*lines, "These figures are from a second check of the winner, on a new seed."]
    return [*lines, "The winner gets its second check when the search ends."]
