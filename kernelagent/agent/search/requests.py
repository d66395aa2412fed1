"""Turns a round's plans into stored requests."""

from collections.abc import Iterator

from kernelagent.agent.observer import Observer
from kernelagent.agent.search.constants import with_values
from kernelagent.prompts.brief import Brief, Tried
from kernelagent.prompts.prompt import prompts_for
from kernelagent.runs import wording
from kernelagent.runs.exchange import Message, Request
from kernelagent.runs.record import Attempt, Plan, Run
from kernelagent.runs.store import Store
from kernelagent.sandbox.evaluator import Evaluator

CHARACTERS_PER_TOKEN = 3


def store_round(store: Store, plans: list[Plan], observer: Observer) -> list[Attempt]:
    """All are stored before any is sent, so that the round is the same one after a kill."""
    attempts = []
    for plan in plans:
        request = requests_for(store.run, plan)[0]
        note_omissions(store.run, plan, request, observer)
        attempts.append(store.save_request(plan, request))
    return attempts


def store_traces(store: Store, plans: list[Plan], evaluator: Evaluator, observer: Observer) -> None:
    """Those that the round's requests will tell of."""
    run = store.run
    if run.bench.trace is None:
        observer.stage("Tracing the best baseline's kernels")
        store.save_bench(run.bench.model_copy(update={"trace": evaluator.trace(run.task)}))
    shown = [id for plan in plans if plan.goal == "improve" for id in (plan.parent, plan.partner) if id]
    for attempt in map(run.attempt, shown):
        if attempt.trace is None:
            observer.stage(f"Attempt {attempt.id}: tracing its kernels")
            store.save_trace(attempt, evaluator.trace(run.task, attempt.code))


def requests_for(run: Run, plan: Plan) -> list[Request]:
    """The request for `plan`, then ever shorter ones for when it does not fit the model's context."""
    number = 1 + sum(attempt.asked and attempt.number < plan.number for attempt in run.attempts)
    conversations = [
        [Message(role="system", content=prompt.system), Message(role="user", content=prompt.user)]
        for prompt in prompts_for(brief_for(run, plan))
    ]
    return _leaving_room([Request(id=plan.id, number=number, messages=each) for each in conversations], run)


def brief_for(run: Run, plan: Plan) -> Brief:
    before = run.model_copy(update={"attempts": [each for each in run.attempts if each.round < plan.round]})
    earlier = [tried for attempt in before.attempts for tried in _tried(attempt, before)]
    return Brief(
        task=run.task,
        settings=run.settings,
        machine=run.machine,
        preparation=run.preparation,
        earlier=earlier,
        parent=next((tried for tried in earlier if tried.id == plan.parent), None),
        partner=next((tried for tried in earlier if tried.id == plan.partner), None),
        best=before.best.id if before.best else None,
        direction=plan.direction,
        trace=run.bench.trace,
        hints=run.header.steering.hints,
        templates=run.header.steering.templates,
        language=run.header.steering.language,
    )


def _tried(attempt: Attempt, run: Run) -> Iterator[Tried]:
    """It, and those of its variants that did not become attempts."""
    if not (attempt.judged and attempt.result):
        return
    yield Tried(
        id=attempt.id,
        code=attempt.code,
        verdict=attempt.result,
        parent=attempt.parent,
        tuned=wording.constants(attempt.constants) or None,
        given=attempt.goal == "given",
        blocked=bool(attempt.reply and attempt.reply.blocked) and attempt.code is None,
        trace=attempt.trace,
    )
    kept = [other.constants for other in run.attempts if other.parent == attempt.id]
    for place, variant in enumerate(attempt.variants, 1):
        if variant.constants not in kept:
            yield Tried(
                id=f"{attempt.id}.{place}",
                code=with_values(attempt.code or "", variant.constants),
                verdict=variant.result,
                parent=attempt.id,
                tuned=wording.constants(variant.constants),
            )


def _leaving_room(requests: list[Request], run: Run) -> list[Request]:
    """Those that leave a good part of a known context to the reply, or else the shortest."""
    endpoint = run.header.endpoint
    if not (endpoint and endpoint.context):
        return requests
    room = CHARACTERS_PER_TOKEN * (
        endpoint.context - min(endpoint.max_tokens or endpoint.context, endpoint.context // 2)
    )
    return [request for request in requests if length(request) <= room] or requests[-1:]


def note_omissions(run: Run, plan: Plan, request: Request, observer: Observer) -> None:
    """Tells of what the user would expect the request to hold, and it does not."""
    text, steering = "\n".join(message.content for message in request.messages), run.header.steering
    code = run.parent_code(plan)
    # The user's templates may leave it out on purpose.
    if code and not steering.templates and code.strip() not in text:
        observer.note(
            "A candidate is too long for the model's context, so a new one is asked for in place of its repair or "
            "improvement. To build on it, raise --context or lower --max-tokens."
        )
    if steering.templates and not all(hint in text for hint in steering.hints):
        observer.note("Your templates leave the hints out, so the model does not see them. Add {{ hints }} to one.")


def length(request: Request) -> int:
    return sum(len(message.content) for message in request.messages)
