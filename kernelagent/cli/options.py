"""The options that several commands share."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from kernelagent.errors import UsageError

if TYPE_CHECKING:
    from kernelagent.agent.options import Author
    from kernelagent.runs.batch.record import Limits

TaskFile = Annotated[Path, Argument(metavar="TASK.py", help="Defines Model, get_inputs and get_init_inputs.")]
RunName = Annotated[str, Argument(metavar="RUN", help="A run's folder, the start of its name under ./runs, or latest.")]

Device = Annotated[str, Option(metavar="auto|cpu|cuda[:N]", help="auto takes the GPU, or the CPU if there is none.")]
Devices = Annotated[
    str,
    Option(
        metavar="auto|cpu|all|cuda[:N],...", help="auto takes one GPU, or the CPU if there is none; all, every GPU."
    ),
]
RunDevices = Annotated[
    str, Option(metavar="auto|cpu|all|cuda[:N],...", help="auto takes the kind of device that the run used.")
]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Judge on the devices of a running Ray cluster.")]
Precision = Annotated[
    Literal["strict", "reduced"],
    Option(help="strict: as accurate as the reference. reduced: TF32, fp16 and bf16 arithmetic is allowed inside."),
]
Mode = Annotated[Literal["eval", "train"], Option(help="The module's mode. Forward only, under no_grad.")]
Baseline = Annotated[Literal["both", "eager"], Option(help="eager leaves out torch.compile, which is slow to start.")]
Timeout = Annotated[
    float | None, Option(metavar="S", help="For one candidate's running, not its building or queueing.  [default: 60]")
]
Unconfined = Annotated[
    bool, Option("--unconfined", help="Run generated code even where this kernel cannot confine it fully.")
]

Model = Annotated[str | None, Option(metavar="NAME", help="The model's name at the endpoint; or KERNELAGENT_MODEL.")]
BaseUrl = Annotated[str | None, Option(metavar="URL", help="An OpenAI-compatible endpoint; or OPENAI_BASE_URL.")]
Temperature = Annotated[float | None, Option(metavar="T", help="Left to the server unless set.")]
MaxTokens = Annotated[int | None, Option(metavar="N", help="The most that one reply may take, reasoning included.")]
Effort = Annotated[str | None, Option(metavar="LEVEL", help="Such as low or high, for a model that reasons.")]
Context = Annotated[int | None, Option(metavar="N", help="The model's context in tokens; prompts are cut to fit.")]
ExtraBody = Annotated[str | None, Option(metavar="JSON", help="Further fields for each request, as a JSON object.")]
Replies = Annotated[Path | None, Option(metavar="PATH", help="Take the replies from a folder's files, in name order.")]

Attempts = Annotated[int | None, Option(metavar="N", help="Replies for the whole run; 10 in a new one.")]
MaxCost = Annotated[float | None, Option(metavar="USD", help="Send no request once the whole run has cost this.")]
MaxMinutes = Annotated[float | None, Option(metavar="M", help="Stop once the whole run has searched this long.")]
TaskCost = Annotated[float | None, Option(metavar="USD", help="As --max-cost, for each task of a batch.")]
TaskMinutes = Annotated[float | None, Option(metavar="M", help="As --max-minutes, for each task of a batch.")]
MaxRequests = Annotated[int | None, Option(metavar="N", help="A batch's requests under way at once; 16 in a new one.")]

RunDir = Annotated[Path | None, Option(metavar="DIR", help="Where to store the run; by default, under ./runs.")]
Json = Annotated[bool, Option("--json", help="Standard output is JSON only; progress goes to standard error.")]


def limits(
    attempts: int | None,
    max_cost: float | None,
    max_minutes: float | None,
    task_cost: float | None,
    task_minutes: float | None,
    max_requests: int | None,
) -> "Limits":
    from kernelagent.agent.options import checked
    from kernelagent.runs.batch.record import Limits

    return checked(
        Limits,
        attempts=attempts,
        max_cost=max_cost,
        max_minutes=max_minutes,
        task_cost=task_cost,
        task_minutes=task_minutes,
        max_requests=max_requests,
    )


def author(
    model: str | None,
    base_url: str | None,
    temperature: float | None,
    max_tokens: int | None,
    reasoning_effort: str | None,
    context: int | None,
    extra_body: str | None,
    replies: Path | None,
) -> "Author":
    from kernelagent.agent.options import Author, checked
    from kernelagent.runs.exchange import EndpointSettings

    try:
        fields = None if extra_body is None else json.loads(extra_body)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--extra-body takes a JSON object, such as '{{\"top_p\": 0.9}}': {error}.") from None
    endpoint = checked(
        EndpointSettings,
        model=model,
        base_url=base_url,
        temperature=temperature,
        max_tokens=max_tokens,
        reasoning_effort=reasoning_effort,
        context=context,
        extra_body=fields,
    )
    return Author(endpoint=endpoint, replies=replies)
