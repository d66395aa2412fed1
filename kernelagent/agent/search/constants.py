"""The constants that a candidate declares for tuning, as in `BLOCK = 256  # tune: 128, 256, 512`."""

import re
from dataclasses import dataclass, field

MAX_VALUES = 8
MAX_LINE = 400

_VALUE = r"(?:-?\d[\w.]*(?:(?<=[eE])-\d+f?)?|[Tt]rue|[Ff]alse)"
_DECLARATION = re.compile(
    rf"""(?: \#define \s+ (?P<macro>\w+) \s+ | \b(?P<name>\w+) (?:\s*:\s*\w+)? \s*=\s* )
    \(? (?P<value>{_VALUE}) \)? [\s;,]*
    (?:\#|//) \s* tune: \s* (?P<values>{_VALUE} (?:\s*,\s*{_VALUE})*)""",
    re.VERBOSE | re.ASCII,
)


@dataclass
class Constant:
    value: str
    others: list[str]
    """The values to try."""
    places: list[int] = field(default_factory=list)
    """Where in the code its value begins. Lines that declare it alike change together."""


def constants_in(code: str) -> dict[str, Constant]:
    """In the order of the file. A second constant of the same name is `NAME#2`."""
    found: dict[str, Constant] = {}
    for line in re.finditer(r"^.*tune:.*$", code, re.MULTILINE):
        if len(line[0]) > MAX_LINE or _is_comment(line[0]) or not (declared := _DECLARATION.search(line[0])):
            continue
        value, listed = declared["value"], dict.fromkeys(re.split(r"\s*,\s*", declared["values"]))
        others = [other for other in listed if other != value][:MAX_VALUES]
        name = key = declared["macro"] or declared["name"]
        count = 1
        while key in found and (found[key].value, found[key].others) != (value, others):
            count += 1
            key = f"{name}#{count}"
        found.setdefault(key, Constant(value, others)).places.append(line.start() + declared.start("value"))
    return found


def with_values(code: str, values: dict[str, str]) -> str:
    edits = [
        (place, constant.value, values[name])
        for name, constant in constants_in(code).items()
        if name in values
        for place in constant.places
    ]
    for place, old, new in sorted(edits, reverse=True):
        code = code[:place] + new + code[place + len(old) :]
    return code


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith(("#", "//")) and not line.lstrip().startswith("#define")
