"""Makes figures coarse, since the user's values must not reach the task."""

from decimal import ROUND_DOWN, Context


def rounded(value: float) -> float:
    return float(f"{value:.2g}")


def towards_zero(value: float, digits: int = 2) -> float:
    """For the end of a range, beyond which the module may fail."""
    return float(Context(prec=digits, rounding=ROUND_DOWN).create_decimal(str(value)))


def is_round(value: int) -> bool:
    """As -100, 255 and 999 are. Such a number tells nothing of the data."""
    return any(size.bit_count() == 1 or len(str(size).rstrip("0")) == 1 for size in (abs(value), abs(value) + 1))
