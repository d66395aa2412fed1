"""The parts of the two formats that make a task. Their tolerances are left out, since the judge has its own."""

import keyword
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, model_validator

from kernelagent.schema.task import inside


def _identifier(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise ValueError(f"{name!r} cannot be the name of a Python variable")
    return name


Name = Annotated[str, AfterValidator(_identifier)]


class Axis(BaseModel):
    """One with neither a value nor an expression is set by each workload."""

    value: NonNegativeInt | None = None
    expression: str | None = None


class Operand(BaseModel):
    shape: list[str | int] | None
    """None for a Python number."""
    dtype: Name


class Definition(BaseModel):
    name: str = Field(min_length=1)
    axes: dict[Name, Axis]
    inputs: dict[Name, Operand]
    reference: str
    """Python source that defines `run`."""
    constraints: list[str] | None = None
    custom_inputs_entrypoint: Name | None = None

    @property
    def variables(self) -> list[str]:
        return [name for name, axis in self.axes.items() if axis.value is None and not axis.expression]


class Drawn(BaseModel):
    type: Literal["random", "custom"] = "random"


class Scalar(BaseModel):
    type: Literal["scalar"]
    value: bool | int | float


class Recorded(BaseModel):
    type: Literal["safetensors"]
    path: Annotated[str, AfterValidator(lambda path: inside(path.removeprefix("./")))]
    """From the root of the data set."""
    tensor_key: str


class Workload(BaseModel):
    axes: dict[str, NonNegativeInt]
    inputs: dict[str, Annotated[Drawn | Scalar | Recorded, Field(discriminator="type")]] = {}

    @model_validator(mode="before")
    @classmethod
    def _out_of_its_trace(cls, line: Any) -> Any:
        """flashinfer-bench wraps each."""
        return line.get("workload", line) if isinstance(line, dict) else line
