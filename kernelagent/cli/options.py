"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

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
Dtype = Annotated[
    Literal["float32", "float16", "bfloat16"] | None, Option(help="Cast the model and its floating inputs to it.")
]
Baseline = Annotated[
    Literal["best", "both", "eager"] | None,
    Option(help="both leaves out max-autotune, and eager torch.compile too.  [default: best; for check, both]"),
]
FrozenWeights = Annotated[
    bool, Option("--frozen-weights", help="Allow packed or folded weights, which do not follow later changes.")
]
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
Offline = Annotated[
    bool, Option("--offline", help="Write the requests to files, for a batch API or a chat, and exit 3.")
]
Replies = Annotated[
    list[Path] | None,
    Option(
        metavar="PATH",
        help="Offline: a result file, or a folder of those and of ID.md files. Otherwise a folder's files answer in "
        "name order; for a batch it holds a folder for each task.",
    ),
]

Hints = Annotated[list[str] | None, Option(metavar="TEXT", help="Advice for the model, in every prompt. May repeat.")]
Templates = Annotated[Path | None, Option(metavar="DIR", help="Your own prompt templates.")]
StartFrom = Annotated[
    list[Path] | None, Option(metavar="CANDIDATE.py", help="Judge it first, and build on it. May repeat.")
]

Weights = Annotated[
    Path | None, Option(metavar="FILE", help="Check on these weights too: safetensors or a checkpoint.")
]
WeightsPrefix = Annotated[str | None, Option(metavar="KEY", help="What the task's keys start with in that file.")]
Inputs = Annotated[
    Path | None, Option(metavar="FILE", help="Check on these inputs too. Neither file is stored or sent.")
]

Attempts = Annotated[int | None, Option(metavar="N", help="Replies for the run, or each task; 10 in a new one.")]
Variants = Annotated[
    int | None, Option(metavar="N", help="Tuned variants to try, likewise; 16 in a new one, 0 for none.")
]
MaxCost = Annotated[float | None, Option(metavar="USD", help="Send no request once the run or batch has cost this.")]
MaxMinutes = Annotated[float | None, Option(metavar="M", help="Stop once the run or batch has searched this long.")]
TaskCost = Annotated[float | None, Option(metavar="USD", help="As --max-cost, for each task of a batch.")]
TaskMinutes = Annotated[float | None, Option(metavar="M", help="As --max-minutes, for each task of a batch.")]
MaxRequests = Annotated[int | None, Option(metavar="N", help="A batch's requests under way at once; 16 in a new one.")]

RunDir = Annotated[Path | None, Option(metavar="DIR", help="Where to store the run; by default, under ./runs.")]
Json = Annotated[bool, Option("--json", help="Standard output is JSON only; progress goes to standard error.")]
