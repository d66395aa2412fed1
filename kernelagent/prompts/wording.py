"""How figures and code are written in a prompt."""

import re

from kernelagent.schema.baselines import title
from kernelagent.schema.profile import Kernel, Operator, Size


def ms(milliseconds: float) -> str:
    return f"{milliseconds:.4g} ms" if milliseconds >= 1 else f"{milliseconds:.3g} ms"


def percent(part: float, whole: float = 1) -> str:
    return f"{part / whole if whole else 0:.0%}"


def amount(count: float, unit: str) -> str:
    power = next((power for power in (4, 3, 2, 1) if count >= 0.9995 * 1000**power), 0)
    return f"{float(f'{count / 1000**power:.3g}'):g} {('', 'k', 'M', 'G', 'T')[power]}{unit}"


def peaks(baselines: dict[str, int]) -> str:
    return ", ".join(f"{title(name)} {amount(count, 'B')}" for name, count in baselines.items())


def size(keywords: Size) -> str:
    return ", ".join(f"{name}={value}" for name, value in keywords.items())


def achieved(operator: Operator) -> str:
    done = [(operator.flops, "FLOP/s"), (operator.bytes, "B/s")] if operator.ms > 0 else []
    rates = [amount(1000 * count / operator.ms, unit) for count, unit in done if count]
    return f" ({', '.join(rates)})" if rates else ""


def named(kernel: Kernel) -> str:
    name = " ".join(kernel.name.replace("`", "").split())[:120]
    return f"`{name}`" + (f", {kernel.calls} times" if kernel.calls > 1 else "")


def clipped(text: str, limit: int) -> str:
    """Keeps both ends: a compiler's first error is at the top, and a traceback's cause at the bottom."""
    if len(text) <= limit:
        return text
    return f"{text[: limit * 2 // 3]}\n[...]\n{text[len(text) - limit // 3 :]}"


def fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall(r"`{3,}", text))])
    return f"{fence}{language}\n{text.strip()}\n{fence}"


FILTERS = {each.__name__: each for each in (ms, percent, amount, peaks, size, achieved, named, clipped, fenced)}
