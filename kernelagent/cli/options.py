"""The options that several commands share, in groups. `agent/options.py` checks their values."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from kernelagent.sandbox import languages

Text = str | None
Count = int | None
Amount = float | None
File = Path | None

_DEVICES = "auto|cpu|all|cuda[:N],..."


class Author:
    model: Annotated[Text, Option(metavar="NAME", help="Its name at the endpoint; or KERNELAGENT_MODEL.")] = None
    base_url: Annotated[Text, Option(metavar="URL", help="An OpenAI-compatible endpoint; or OPENAI_BASE_URL.")] = None
    temperature: Annotated[Amount, Option(metavar="T", help="Left to the server unless set.")] = None
    max_tokens: Annotated[Count, Option(metavar="N", help="The most for one reply, reasoning included.")] = None
    reasoning_effort: Annotated[Text, Option(metavar="LEVEL", help="Such as low or high, if the model reasons.")] = None
    context: Annotated[Count, Option(metavar="N", help="The model's context in tokens; prompts are cut to fit.")] = None
    extra_body: Annotated[Text, Option(metavar="JSON", help="Further fields for each request, as an object.")] = None
    offline: Annotated[
        bool, Option("--offline", help="Write the requests to files, for a batch API or a chat, and exit 3.")
    ] = False
    replies: Annotated[
        list[Path] | None,
        Option(
            metavar="PATH",
            help="Offline: a result file, or a folder of those and of ID.md files. Otherwise a folder's files answer "
            "in name order; for a batch it holds a folder for each task.",
        ),
    ] = None


class Steering:
    hint: Annotated[list[str] | None, Option(metavar="TEXT", help="Advice, put in every prompt. May repeat.")] = None
    templates: Annotated[File, Option(metavar="DIR", help="Your own prompt templates.")] = None
    language: Annotated[
        languages.Choice | None, Option(help="What kernels are asked for on a GPU.  [default: cuda]")
    ] = None


class StartFrom:
    start_from: Annotated[
        list[Path] | None, Option(metavar="CANDIDATE.py", help="Judge it first, and build on it. May repeat.")
    ] = None


class Budget:
    attempts: Annotated[Count, Option(metavar="N", help="Replies: 10 for a new run or each task, 24 for a model.")] = (
        None
    )
    variants: Annotated[Count, Option(metavar="N", help="Tuned variants, likewise; 16 in a new one, or 0.")] = None
    max_cost: Annotated[Amount, Option(metavar="USD", help="Send no request once it has cost this in all.")] = None
    max_minutes: Annotated[Amount, Option(metavar="M", help="Stop once it has searched this long in all.")] = None


class BatchBudget:
    task_cost: Annotated[Amount, Option(metavar="USD", help="As --max-cost, for each task of a batch.")] = None
    task_minutes: Annotated[Amount, Option(metavar="M", help="As --max-minutes, for each task of a batch.")] = None
    max_requests: Annotated[Count, Option(metavar="N", help="A batch's requests at once; 16 in a new one.")] = None


class Samples:
    samples: Annotated[
        Count, Option(metavar="N", help="Independent searches of each task, for pass@k. Makes optimize a batch.")
    ] = None


class Baseline:
    baseline: Annotated[
        Literal["best", "both", "eager"] | None,
        Option(
            help="eager: only that. both: torch.compile too. best: max-autotune too.  "
            "[default: best; for check, both; for demo, eager]"
        ),
    ] = None


class Accuracy(Baseline):
    precision: Annotated[
        Literal["strict", "reduced"],
        Option(help="strict: as accurate as the reference. reduced: TF32, fp16 and bf16 arithmetic is allowed inside."),
    ] = "strict"
    frozen_weights: Annotated[
        bool, Option("--frozen-weights", help="Allow packed or folded weights, which do not follow later changes.")
    ] = False
    timeout: Annotated[
        Amount, Option(metavar="S", help="For one candidate's running, not its building or queueing.  [default: 60]")
    ] = None


class Judging(Accuracy):
    mode: Annotated[Literal["eval", "train"], Option(help="The module's mode in a forward pass.")] = "eval"
    backward: Annotated[
        bool, Option("--backward", help="Check and time a forward and a backward pass, in train mode.")
    ] = False
    dtype: Annotated[
        Literal["float32", "float16", "bfloat16"] | None, Option(help="Cast the model and its floating inputs to it.")
    ] = None


class Tensors:
    weights: Annotated[File, Option(metavar="FILE", help="Also check on these: safetensors or a checkpoint.")] = None
    weights_prefix: Annotated[Text, Option(metavar="KEY", help="What the task's keys start with in that file.")] = None
    inputs: Annotated[File, Option(metavar="FILE", help="Also check on these. Neither file is stored or sent.")] = None


class OneDevice:
    device: Annotated[
        str, Option(metavar="auto|cpu|cuda[:N]", help="auto takes the GPU, or the CPU if there is none.")
    ] = "auto"
    unconfined: Annotated[
        bool, Option("--unconfined", help="Run generated code even where this kernel cannot confine it fully.")
    ] = False


class Devices(OneDevice):
    device: Annotated[
        str, Option(metavar=_DEVICES, help="auto takes one GPU, or the CPU if there is none; all, every GPU.")
    ] = "auto"
    ray: Annotated[Text, Option(metavar="ADDRESS", help="Judge on the devices of a running Ray cluster.")] = None


class StoredDevices(Devices):
    device: Annotated[str, Option(metavar=_DEVICES, help="auto takes the kind of device that the run used.")] = "auto"


class Workload:
    workload: Annotated[
        File, Option(metavar="FILE", help="For a run of accelerate that was begun on another machine: its workload.")
    ] = None


class RunDir:
    run_dir: Annotated[File, Option(metavar="DIR", help="Where to store the run; by default, under ./runs.")] = None


class Json:
    json: Annotated[bool, Option("--json", help="Only JSON on standard output; progress on standard error.")] = False
