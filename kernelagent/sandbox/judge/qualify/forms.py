"""How do shapes, strides and integer arguments follow from the size? Fitted exactly to every size that was tried."""

import itertools
import math
from typing import NamedTuple

from kernelagent.schema.preparation import Form, Formula, Value
from kernelagent.schema.profile import Size

_MOST_KEYWORDS = 4
"""In one product."""


class Sample(NamedTuple):
    size: Size
    values: list[Value]


def fit_forms(samples: list[Sample]) -> list[Form]:
    tables = [{value.name: value for value in sample.values} for sample in samples]
    forms = []
    for name in tables[0]:
        seen = [(sample.size, table[name]) for sample, table in zip(samples, tables, strict=True) if name in table]
        if seen[0][1].shape is not None:
            forms.append(_tensor_form(name, seen))
        elif len({value.literal for _, value in seen}) > 1:
            forms.append(Form(name=name, value=_integer_formula(seen)))
    return forms


def _tensor_form(name: str, seen: list[tuple[Size, Value]]) -> Form:
    layouts = [(size, value.shape or [], value.strides or []) for size, value in seen]
    axes = range(len(layouts[0][1]))
    if any(len(shape) != len(axes) for _, shape, _ in layouts):
        return Form(name=name, shape=[None for _ in axes], strides=[None for _ in axes])
    return Form(
        name=name,
        shape=[fit([(size, shape[axis]) for size, shape, _ in layouts]) for axis in axes],
        strides=[fit([(size, steps[axis]) for size, shape, steps in layouts if shape[axis] > 1]) for axis in axes],
        contiguous=all(
            shape[axis] <= 1 or steps[axis] == math.prod(shape[axis + 1 :])
            for _, shape, steps in layouts
            for axis in axes
        ),
    )


def _integer_formula(seen: list[tuple[Size, Value]]) -> Formula | None:
    points = [(size, int(value.literal)) for size, value in seen if value.dtype == "int" and value.literal]
    return fit(points) if len(points) == len(seen) else None


def fit(points: list[tuple[Size, int]]) -> Formula | None:
    """The one with the fewest keywords that gives every point."""
    if len({number for _, number in points}) <= 1:
        return Formula(offset=points[0][1] if points else 1)
    (first, start), varying = points[0], [key for key in points[0][0] if len({size[key] for size, _ in points}) > 1]
    other, end = next(point for point in points if point[1] != start)
    for count in range(1, _MOST_KEYWORDS + 1):
        for keywords in itertools.combinations_with_replacement(varying, count):
            here, there = (math.prod(size[keyword] for keyword in keywords) for size in (first, other))
            factor = (end - start) // (there - here) if here != there else 0
            formula = Formula(keywords=list(keywords), factor=factor, offset=start - factor * here)
            if all(formula.at(size) == number for size, number in points):
                return formula
    return None
