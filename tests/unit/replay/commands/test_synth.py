"""Reproducibility and argument validation of `synth`."""

import hashlib

import pytest

from bidreplay import replay


@pytest.mark.parametrize(
    ("layout", "expected_digest"),
    [("publisher", "0b0411c0ccc787ee"), ("ipinyou", "1af8fe71e2fa6324")],
)
def test_synth_writes_the_same_bytes_as_version_0_1_0(layout, expected_digest):
    _, second_day = replay.synth("logs", 200, days=2, layout=layout, seed=1)
    assert hashlib.sha256(second_day.read_bytes()).hexdigest()[:16] == expected_digest


def test_synth_output_is_determined_by_the_seed():
    [first_log] = replay.synth("first", 1001, seed=1)
    [repeated_log] = replay.synth("repeated", 1001, seed=1)
    [other_log] = replay.synth("other", 1001, seed=2)
    assert first_log.read_bytes() == repeated_log.read_bytes() != other_log.read_bytes()


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (
            {"layout": "byer"},
            'layout must be one of publisher, buyer, ipinyou, prebid, got "byer". Did you mean "buyer"',
        ),
        ({"file_format": "json"}, 'file_format must be one of csv, parquet, got "json"'),
        ({"days": 367}, "days must be between 1 and 366, got 367"),
        ({"days": 11}, "events must be between 11 .* got 10"),
        ({"seed": -1}, "seed must be at least 0, got -1"),
        ({"layout": "ipinyou", "file_format": "parquet"}, 'file_format cannot be "parquet"'),
    ],
)
def test_synth_names_the_invalid_argument(options, expected_message):
    with pytest.raises(replay.InputError, match=expected_message):
        replay.synth("logs", 10, **options)
