"""Formats times and counts for the status of a run."""

from datetime import datetime

_SECONDS_BY_UNIT = {"days": 86_400, "h": 3600, "min": 60}


def format_duration(seconds: float) -> str:
    """Format a duration in the largest unit of which it has at least two, such as "90 s" or "3 min"."""
    for unit, unit_seconds in _SECONDS_BY_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds // unit_seconds:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def format_clock_time(time: float, now: float) -> str:
    """Format a Unix time in the local time zone, with its date unless that is today."""
    local_time = datetime.fromtimestamp(time).astimezone()
    is_today = local_time.date() == datetime.fromtimestamp(now).date()
    return f"{local_time:%H:%M:%S %Z}" if is_today else f"{local_time:%Y-%m-%d %H:%M:%S %Z}"


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Format a count with its noun, whose plural defaults to `singular` and an "s"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
