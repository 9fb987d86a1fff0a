"""The types of the durations and time zones in an experiment file."""

import re
from functools import cache
from importlib import resources
from typing import Annotated

from pydantic import AfterValidator

from bidreplay.engine.core.windows import MICROSECONDS_PER_DAY, MICROSECONDS_PER_HOUR, MICROSECONDS_PER_SECOND
from bidreplay.engine.errors import format_suggestion

_MICROSECONDS_PER_UNIT = {
    "s": MICROSECONDS_PER_SECOND,
    "m": 60 * MICROSECONDS_PER_SECOND,
    "h": MICROSECONDS_PER_HOUR,
    "d": MICROSECONDS_PER_DAY,
}


@cache
def _list_timezones() -> list[str]:
    # `zoneinfo.available_timezones` would open every file of the system's database.
    return resources.files("tzdata").joinpath("zones").read_text("utf-8").split()


def _validate_timezone(name: str) -> str:
    if name not in _list_timezones():
        suggestion = format_suggestion(name, _list_timezones())
        raise ValueError(f'it must be a time zone such as "Europe/Paris".{suggestion}')
    return name


def parse_duration_us(duration: str) -> int:
    """Parse a duration such as "15m" into microseconds. An invalid one gives 0."""
    match = re.fullmatch(r"([1-9]\d{0,5}) ?([smhd])", duration.lower())
    return int(match[1]) * _MICROSECONDS_PER_UNIT[match[2]] if match else 0


def _validate_duration(duration: str) -> str:
    if not parse_duration_us(duration):
        raise ValueError('it must be a duration such as "30s", "15m", "12h" or "7d"')
    return duration


Duration = Annotated[str, AfterValidator(_validate_duration)]
Timezone = Annotated[str, AfterValidator(_validate_timezone)]
