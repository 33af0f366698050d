"""Number and list formatting."""

import math


def format_value(value: float, scale: float) -> str:
    """Format `value` with enough decimals for three significant digits of `scale`."""
    decimal_places = min(6, max(1, 2 - math.floor(math.log10(abs(scale) or 1))))
    return f"{value:z,.{decimal_places}f}"


def format_cost(value: float, digits: int = 3) -> str:
    """Format steps or seconds to `digits` significant digits, and infinity as "never"."""
    if math.isinf(value):
        return "never"
    rounded_value = float(f"{value:.{digits}g}")
    return f"{rounded_value:,.0f}" if rounded_value >= 100 else f"{rounded_value:g}"


def join_words(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]
