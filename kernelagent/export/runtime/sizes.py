"""Works out from a call's inputs which size of the verified range it is, and what they must then look like."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from kernelagent.export.runtime.facts import Form, Formula, Layout, Size, Verified
from kernelagent.export.runtime.program import Program
from kernelagent.sandbox.harness.values import leaves

_Products = list[tuple[list[str], int]]
"""Keywords, and what they must multiply to."""


def sizes_of(verified: Verified, given: dict[str, Any]) -> Iterator[Size]:
    """The sizes in the range that give the dimensions which have formulas. `batch * seq` alone leaves several."""
    products = []
    for name, value in given.items():
        for formula, number in _observations(verified.forms.get(name, Form()), value):
            if isinstance(formula, Formula):
                products.append((formula.keywords, (number - formula.offset) // formula.factor))
    limit = math.inf if verified.max_product is None else verified.max_product
    return (size for size in _solutions(verified.spans, products, {}) if math.prod(size.values()) <= limit)


def _observations(form: Form, value: Any) -> list[tuple[int | Formula | None, int]]:
    if isinstance(value, Tensor) and form.shape and value.dim() == len(form.shape) and not value.is_nested:
        return list(zip(form.shape, value.shape, strict=True))
    return [(form.value, value)] if type(value) is int else []


def _solutions(spans: dict[str, range], products: _Products, size: Size) -> Iterator[Size]:
    if len(size) < len(spans):
        keyword = list(spans)[len(size)]
        for value in _possible(keyword, products) or spans[keyword][:1]:
            if value in spans[keyword]:
                yield from _solutions(spans, products, size | {keyword: value})
    elif all(math.prod(size[keyword] for keyword in keywords) == product for keywords, product in products):
        yield size


def _possible(keyword: str, products: _Products) -> list[int]:
    if alone := [product for keywords, product in products if keywords == [keyword]]:
        return alone[:1]
    multiple = math.gcd(*(product for keywords, product in products if keyword in keywords))
    small = [divisor for divisor in range(1, math.isqrt(multiple) + 1) if multiple % divisor == 0]
    return small + [multiple // divisor for divisor in reversed(small)]


def layouts_at(program: Program, size: Size) -> dict[str, Layout] | None:
    """Of the inputs, and of the outputs that have formulas. None if an input's can't be told."""
    verified, layouts = program.verified, {}
    for name, layout in (verified.inputs | verified.outputs).items():
        found = _computed(layout, verified.forms[name], size) if name in verified.forms else layout
        if found is None and name in verified.inputs and (found := _drawn(program, name, size)) is None:
            return None
        if found is not None:
            layouts[name] = found
    return layouts


def _computed(layout: Layout, form: Form, size: Size) -> Layout | None:
    if form.shape is None:
        value = _evaluated([form.value], size)
        return layout._replace(literal=repr(value[0])) if value else None
    if (shape := _evaluated(form.shape, size)) is None:
        return None
    if form.contiguous:
        return Layout(layout.dtype, shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    strides = None if form.strides is None else _evaluated(form.strides, size)
    return None if strides is None else Layout(layout.dtype, shape, strides)


def _evaluated(formulas: list[int | Formula | None], size: Size) -> list[int] | None:
    numbers = [each.at(size) if isinstance(each, Formula) else each for each in formulas if each is not None]
    return numbers if len(numbers) == len(formulas) else None


def _drawn(program: Program, name: str, size: Size) -> Layout | None:
    """Where no formula fits, the task is asked."""
    example, dtype = example_at(program, size), program.verified.inputs[name].dtype
    if name not in example:
        return None
    if isinstance(value := example[name], Tensor):
        return Layout(dtype, list(value.shape), list(value.stride()))
    return Layout(dtype, literal=repr(value))


def example_at(program: Program, size: Size) -> dict[str, Any]:
    return dict(leaves(program.example(**size) or [], "inputs"))


def describe_range(verified: Verified) -> str:
    parts = [
        f"{keyword} from {span[0]} to {span[-1]}" + (f" in steps of {span.step}" if span.step > 1 else "")
        for keyword, span in verified.spans.items()
    ]
    return ", ".join(parts + ([f"their product at most {verified.max_product}"] if verified.max_product else []))
