"""Formats numbers and ranges for display."""

import re
from collections.abc import Callable, Sequence

from bidreplay.engine.metrics.schema import Bounds

MISSING_VALUE = "-"

Formatter = Callable[[float | None], str]


class BoundedFigure(str):
    """A range that contains the true value. A plain string is a measured figure."""

    __slots__ = ()
    css_class = "bounded"


class EstimatedFigure(str):
    """A figure that rests on a model of hidden prices or of the buyers' response."""

    __slots__ = ()
    css_class = "estimated"


class ScenarioFigure(str):
    """A figure under an assumption, which is neither a bound nor an estimate."""

    __slots__ = ()
    css_class = "scenario"


class VerdictBadge(str):
    """A verdict in a table's cell."""

    __slots__ = ()


def mark_figure(text: str, basis: str | None) -> str:
    """Return `text` as the kind of figure that the basis of a verdict or a breakdown implies."""
    if text in {"", MISSING_VALUE} or basis in {None, "exact"}:
        return text
    if basis in {"bounds", "lower bound"}:
        return BoundedFigure(text)
    return EstimatedFigure(text) if basis in {"estimate", "response"} else ScenarioFigure(text)


def format_amount(value: float | None) -> str:
    """Format a count or an amount of money, with more decimals for smaller magnitudes."""
    if value is None:
        return MISSING_VALUE
    magnitude = abs(value)
    if isinstance(value, int) or magnitude >= 1000:
        decimals = 0
    elif magnitude >= 100:
        decimals = 1
    elif magnitude >= 1 or magnitude == 0:
        decimals = 2
    elif magnitude >= 0.001:
        decimals = 3
    else:
        decimals = 6
    return f"{value:z,.{decimals}f}"


def format_percent(share: float | None) -> str:
    """Format a share of 1 as a percentage."""
    if share is None:
        return MISSING_VALUE
    decimals = 2 if 0 < abs(share) < 0.001 else 1
    return f"{share * 100:z,.{decimals}f}%"


def format_money(amount: float | None, currency: str | None) -> str:
    """Format an amount with its currency's code, if the log names one."""
    return f"{format_amount(amount)} {currency}" if currency else format_amount(amount)


def format_currency_name(currency: str | None) -> str:
    return currency or "the log's currency"


def format_range(bounds: Bounds, formatter: Formatter) -> str:
    """Format a range that may have no upper bound, such as "41.0-43.5%" or "-2.00 to 3.50"."""
    low, high = formatter(bounds["low"]), formatter(bounds["high"])
    if low == high:
        return low
    if bounds["high"] is None:
        return f"{low} or more"
    return f"{low} to {high}" if low.startswith("-") else f"{low.rstrip('%')}-{high}"


def format_signed_range(bounds: Bounds, formatter: Formatter) -> str:
    """Format a range of differences that may be unbounded on either side, such as "-1.0% to +2.5%"."""
    low, high = (
        None if bound is None else format_signed(bound, formatter) for bound in (bounds["low"], bounds["high"])
    )
    if low and high:
        return low if low == high else f"{low} to {high}"
    if low:
        return f"{low} or more"
    return f"{high} or less" if high else "unbounded"


def format_signed(difference: float, formatter: Formatter) -> str:
    """Format `difference` with a plus sign if it is positive and does not round to 0."""
    text = formatter(difference)
    return f"+{text}" if difference > 0 and not _is_zero(text) else text


def _is_zero(text: str) -> bool:
    return not re.search("[1-9]", text)


def format_approximate(count: float) -> str:
    """Format `count` to two significant digits."""
    rounded_count = float(f"{count:.2g}")
    return f"{rounded_count:,.0f}"


def format_metric_name(name: str) -> str:
    """Convert a metric's key to words."""
    return name.replace("_", " ")


def format_names(names: Sequence[str]) -> str:
    """Join `names` as in a sentence, such as "a, b and c"."""
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def format_change(low: float | None, high: float | None, formatter: Formatter, negative_word: str = "less") -> str:
    """Format a difference, or its range, in words such as "between 1.0% and 2.5% more". None is an open end.

    At least one end must be given. The result is empty if both round to 0.
    """

    def format_end(end: float | None) -> tuple[str, str] | None:
        if end is None or _is_zero(formatter(end)):
            return None
        return formatter(abs(end)), negative_word if end < 0 else "more"

    low_words, high_words = format_end(low), format_end(high)
    if low is None:
        return f"at best {' '.join(high_words)}" if high_words else f"the same or {negative_word}"
    if high is None:
        return f"at worst {' '.join(low_words)}" if low_words else "the same or more"
    if not (low_words and high_words):
        words = low_words or high_words
        return f"up to {' '.join(words)}" if words else ""
    if low_words == high_words:
        return " ".join(low_words)
    if low_words[1] != high_words[1]:
        return f"between {' '.join(low_words)} and {' '.join(high_words)}"
    smaller, larger = (low_words, high_words) if low > 0 else (high_words, low_words)
    return f"between {smaller[0]} and {' '.join(larger)}"


def capitalize_first(text: str) -> str:
    """Capitalize the first letter, and leave the others as they are."""
    return text[:1].upper() + text[1:]
