"""Writes docs/json.md from the records' own fields and docstrings: python docs/generate_json.py"""

import ast
import inspect
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from kernelagent.agent.batch.export import BatchExported
from kernelagent.agent.doctor import Diagnosis
from kernelagent.export.writing import Exported
from kernelagent.runs.batch.record import Manifest
from kernelagent.runs.batch.result import BatchReplay, BatchResult
from kernelagent.runs.batch.workload import Accelerated
from kernelagent.runs.exchange import Reply, Request
from kernelagent.runs.record import Bench, Header, Plan, SweepPoint
from kernelagent.runs.result import Replay, Result
from kernelagent.schema.verdict import Verdict

PAGE = Path(__file__).with_name("json.md")
PRINTED = (Verdict, Result, Replay, BatchResult, BatchReplay, Accelerated, Exported, BatchExported, Diagnosis)
STORED = (Header, Plan, Request, Reply, SweepPoint, Bench, Manifest)
TEXT = """# JSON

`python docs/generate_json.py` writes this page from the code. With `--json`, standard output has one object a line.
Each record lists its plain fields first. Parentheses give a field's values, or the record that it holds.

- `check` prints a Verdict for each candidate.
- `optimize`, `batch`, `resume`, `demo`, `show` and `runs` print a Result or a BatchResult.
- `accelerate` prints an Accelerated, and so do `resume`, `export`, `show` and `runs` for its runs.
- `optimize --dry-run` prints a Result with `requests` and `preparation`.
- `show RUN ID` prints a Plan with its `request`, `reply`, `code`, `verdict`, `recheck`, `trace` and `variants`.
- `replay` prints a Replay, `export` an Exported, `doctor` a Diagnosis, and `report` a `path`.

## Printed

{printed}

## Stored in a [run's folder](reference.md#runs)

{stored}
"""

Record = type[BaseModel]


def render() -> str:
    printed = nested(PRINTED)
    stored = [record for record in nested(STORED) if record not in printed]
    return TEXT.format(
        printed="\n\n".join(explained(record) for record in printed),
        stored="\n".join(f"- **{record.__name__}**: {', '.join(fields(record).values())}" for record in stored),
    )


def explained(record: Record) -> str:
    """A record that extends a printed one shows only what it adds."""
    base = record.__base__ if record.__base__ in PRINTED else None
    own = {name: shown for name, shown in fields(record).items() if not (base and name in base.model_fields)}
    meanings = docstrings(record)
    plain = [f"a {base.__name__}"] if base else []
    plain += [shown for name, shown in own.items() if name not in meanings]
    lines = [f"- {shown}: {meanings[name]}" for name, shown in own.items() if name in meanings]
    return "\n".join([f"**{record.__name__}**: {', '.join(plain)}".rstrip(), *lines])


def fields(record: Record) -> dict[str, str]:
    """Each by its name, with the values that it takes or the record that it holds."""
    shown = {}
    for name, field in record.model_fields.items():
        types = list(parts(field.annotation))
        kinds = [f"`{value}`" for each in types if get_origin(each) is Literal for value in get_args(each)]
        kinds += [each.__name__ for each in types if is_record(each) and each.__name__.lower() != name.rstrip("s")]
        shown[name] = f"`{name}` ({', '.join(kinds)})" if kinds else f"`{name}`"
    return shown | {name: f"`{name}`" for name in record.model_computed_fields}


def docstrings(record: Record) -> dict[str, str]:
    classes = [each for each in reversed(record.__mro__) if each.__module__.startswith("kernelagent")]
    return {
        field.target.id: " ".join(text.value.value.split())
        for each in classes
        for field, text in itertools.pairwise(ast.parse(inspect.getsource(each)).body[0].body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def nested(records: Iterable[Record]) -> list[Record]:
    found = []
    for record in records:
        types = (each for field in record.model_fields.values() for each in parts(field.annotation))
        found += [record, *nested(filter(is_record, types))]
    return list(dict.fromkeys(found))


def parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from parts(argument)


def is_record(annotation: Any) -> bool:
    return inspect.isclass(annotation) and issubclass(annotation, BaseModel)


if __name__ == "__main__":
    PAGE.write_text(render())
