"""Time notations and time zones."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from helpers import FIXED_FLOOR_EXPERIMENT, read_decisions, replay_text, write_file
from sample_logs import assert_reads_as_sample, format_sample_times, read_file_events, read_log

from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay import InputError

TIME_FORMATTERS = {
    "iso": lambda time: time.isoformat(),
    "offset": lambda time: (time + timedelta(hours=2)).strftime("%Y-%m-%dT%H:%M:%S+02:00"),
    "seconds": lambda time: f"{time.timestamp():.0f}",
    "fractional seconds": lambda time: f"{time.timestamp():.3f}",
    "milliseconds": lambda time: f"{time.timestamp():.0f}000",
    "microseconds": lambda time: f"{time.timestamp():.0f}000000",
    "nanoseconds": lambda time: f"{time.timestamp():.0f}000000000",
    "compact": lambda time: time.strftime("%Y%m%d%H%M%S"),
    "month name": lambda time: time.strftime("%d %b %Y %H:%M:%S"),
}
DAY_FIRST_FORMAT = "%d/%m/%Y %H:%M:%S"


@pytest.mark.parametrize("notation", TIME_FORMATTERS)
def test_time_is_the_same_in_every_notation(notation):
    assert_reads_as_sample(format_sample_times(TIME_FORMATTERS[notation]))


@pytest.mark.parametrize("date", ["2024-03-01", "1 Mar 2024", "01 March 2024", "Mar 1, 2024", "1-Mar-2024"])
def test_fractional_seconds_are_parsed_after_any_date_notation(date):
    summary = replay_text(f"time;price\n{date} 13:00:02.5;1\n{date} 13:00:02.909;1\n{date} 13:00:02.909125;1\n")
    expected = [datetime(2024, 3, 1, 13, 0, 2, microsecond, UTC) for microsecond in (500_000, 909_000, 909_125)]
    assert read_decisions(summary)["time"].to_pylist() == expected


@pytest.mark.parametrize("time_format", [DAY_FIRST_FORMAT, "%d-%m-%y"])
def test_ambiguous_date_is_an_error(time_format):
    with pytest.raises(InputError, match="day and month are never guessed"):
        replay_text(format_sample_times(lambda time: time.strftime(time_format)))


def test_log_time_format_resolves_an_ambiguous_date():
    content = format_sample_times(lambda time: time.strftime(DAY_FIRST_FORMAT))
    assert_reads_as_sample(content, time_format=DAY_FIRST_FORMAT)


def test_log_timezone_applies_to_times_without_an_offset():
    content = format_sample_times(lambda time: (time + timedelta(hours=9)).strftime("%Y-%m-%d %H:%M:%S"))
    assert_reads_as_sample(content, timezone="Asia/Tokyo")


def test_hour_segments_use_log_timezone():
    experiment = FIXED_FLOOR_EXPERIMENT | {"log": {"timezone": "America/New_York"}, "window": {"duration": "1d"}}
    summary = replay_text("time,price\n2026-01-01 10:00,1\n2026-01-01 23:30,1\n", experiment)
    assert ",23:00," in Path(summary["run"]["folder"], "segments.csv").read_text()


def read_times(cells, **config):
    events, _ = read_log("time;price\n" + "".join(f"{cell};1\n" for cell in cells), **config)
    return [datetime.fromtimestamp(time_us / 1e6, UTC).strftime("%Y-%m-%d %H:%M") for time_us in events["time"]]


@pytest.mark.parametrize(
    "text",
    [
        "2025-08-09 13:30:00.000 -0700",
        "2025-08-09 20:30:00.000 Z",
        "2025-08-09 20:30:00 +0000 UTC",
        "2025-08-09 13:30:00 -0700 PDT",
        "2025-08-09 20:30:00 UTC",
        "2025-08-09 22:30:00 GMT+2",
        "2025-08-09 09:30:00 PM",
        "2025-08-09-21:30:00",
        "2025-08-09 21:30:00 BST",
        "2025-08-09 22:30:00 Europe/Paris",
        "9 Aug 2025 22:30:00 +0200",
    ],
)
def test_warehouse_time_notation_gives_the_same_instant(text):
    assert read_times([text], timezone="Europe/London") == ["2025-08-09 20:30"]


@pytest.mark.parametrize("config", [{}, {"time_format": "%Y-%m-%d %H:%M:%S %Z"}])
def test_zone_abbreviation_is_rejected_until_log_timezone_defines_it(config):
    with pytest.raises(InputError, match=r"abbreviation.*log\.timezone"):
        replay_text("time,price\n2025-08-09 10:00:00 IST,1\n", FIXED_FLOOR_EXPERIMENT | {"log": config})
    assert read_times(["2025-08-09 10:00:00 IST"], timezone="Asia/Kolkata", **config) == ["2025-08-09 04:30"]


def test_serial_date_is_rejected_until_log_time_format_names_it():
    with pytest.raises(InputError, match="spreadsheet serial date"):
        replay_text("time,price\n45292.75,1\n")
    assert read_times(["45292.75"], time_format="serial", timezone="Europe/Paris") == ["2024-01-01 17:00"]
    assert read_times(["45292.75"], time_format="%s") == ["1970-01-01 12:34"]


def test_seconds_from_the_start_of_a_log_are_not_parsed_as_serial_dates():
    assert read_times([0, 43_200]) == ["1970-01-01 00:00", "1970-01-01 12:00"]


def test_ten_digit_times_use_one_notation_in_all_files():
    paths = [write_file("a.csv", "time,price\n2001010100,1\n"), write_file("b.csv", "time,price\n2001019999,1\n")]
    events, _ = read_file_events(paths, Experiment.parse({}))
    assert events["time"] == [2_001_010_100 * 10**6, 2_001_019_999 * 10**6]
