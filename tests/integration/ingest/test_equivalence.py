"""Property tests: the same rows give the same results in any format, in any number of files, and from a live topic."""

import csv
import json
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from helpers import get_comparable_summary
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_logs import read_file_events

from bidreplay import replay
from bidreplay.replay.experiment_loader import load_experiment
from bidreplay.replay.ingest.stream import LiveReader, SourceRecords

FIELDS = ("id", "time", "micros", "floor", "sold", "ad_unit", "country")
RULES = {"schema": {"fields": ["adUnitCode"]}, "values": {"21700000001": 1.25, "7": 0.5, "*": 2}}
EXPERIMENT = {
    "log": {"columns": {"price": "micros / 1e6"}, "where": "country IS NULL OR country <> 'FR'"},
    "report": {"by": ["ad_unit || '/' || coalesce(country, '')"]},
    "window": {"events": 3},
    "floors": {"flat": {"policy": "fixed", "floor": 1.5}, "rules": {"policy": "prebid", "rules": RULES}},
}
OPTIONAL_VALUES = st.tuples(
    st.none() | st.integers(1_000_000, 4_000_000),
    st.sampled_from([None, 7, 21_700_000_001]),
    st.sampled_from([None, "NA", "FR", "US"]),
)


@st.composite
def draw_parts(draw):
    """Draw rows in time order, split into parts that may be empty or have columns with no value."""
    values = [*draw(st.lists(OPTIONAL_VALUES, max_size=9)), (2_000_000, 7, "US")]
    rows = [
        dict(zip(FIELDS, (f"e{index}", 1_750_000_000 + index, micros, 1, micros is not None, *rest), strict=True))
        for index, (micros, *rest) in enumerate(values)
    ]
    boundaries = sorted(draw(st.lists(st.integers(0, len(rows)), min_size=1, max_size=3)))
    return [rows[start:stop] for start, stop in zip([0, *boundaries], [*boundaries, len(rows)], strict=True)]


def encode_json(row):
    return json.dumps({name: value for name, value in row.items() if value is not None})


def write_csv(path, rows, null_marker=""):
    with path.open("w", newline="") as file:
        cells = [[null_marker if value is None else value for value in row.values()] for row in rows]
        csv.writer(file).writerows([FIELDS, *cells])


def write_parquet(path, rows):
    columns = {name: pa.array([row[name] for row in rows]) for name in FIELDS}
    if columns["ad_unit"].null_count:  # As pandas does.
        columns["ad_unit"] = columns["ad_unit"].cast(pa.float64())
    pq.write_table(pa.table(columns), path)


WRITERS = {
    "csv": write_csv,
    "hive csv": lambda path, rows: write_csv(path, rows, r"\N"),
    "json": lambda path, rows: path.write_text("".join(encode_json(row) + "\n" for row in rows)),
    "parquet": write_parquet,
}


def write_log(parts, formats):
    directory = Path(mkdtemp(dir="."))
    for index, (rows, log_format) in enumerate(zip(parts, formats, strict=False)):
        WRITERS[log_format](directory / f"part-{index}", rows)
    return directory


def replay_log(parts, formats):
    summary = replay.run(write_log(parts, formats), EXPERIMENT)
    return get_comparable_summary(summary), Path(summary["run"]["folder"], "segments.csv").read_text()


def join_parts(parts):
    return [row for part in parts for row in part]


@settings(max_examples=8)
@given(draw_parts(), st.lists(st.sampled_from(list(WRITERS)), min_size=4, max_size=4))
def test_summary_is_the_same_for_one_file_or_many_in_every_format(parts, mixed_formats):
    rows = join_parts(parts)
    expected = replay_log([rows], ["csv"])
    selected_micros = [row["micros"] or 0 for row in rows if row["country"] != "FR"]
    assert expected[0]["baselines"]["logged"]["revenue"]["low"] == sum(selected_micros) / 1e9

    assert replay_log(parts, mixed_formats) == expected
    for log_format in WRITERS:
        assert replay_log([rows], [log_format]) == expected
        assert replay_log(parts, [log_format] * len(parts)) == expected


@settings(max_examples=25)
@given(draw_parts())
def test_live_reader_gives_the_events_of_a_file_for_any_batches(parts):
    experiment = load_experiment(EXPERIMENT)
    expected, _ = read_file_events(write_log([join_parts(parts)], ["csv"]), experiment)

    reader = LiveReader("topic", experiment, None)
    batches = []
    for rows in filter(None, parts):
        zeros = np.zeros(len(rows), np.int64)
        records = SourceRecords(zeros, np.arange(len(rows)), zeros, [encode_json(row).encode() for row in rows])
        batches.append(reader.convert_records(records)[0].events)

    assert pa.concat_batches(batches).select(list(expected)).to_pydict() == expected


@settings(max_examples=15)
@given(st.permutations(["1,5", "1.250", "2.000", "3"]), st.integers(1, 3))
def test_decimal_mark_is_the_same_for_any_split(prices, boundary):
    directory = Path(mkdtemp(dir="."))
    for name, part in {"a.csv": prices[:boundary], "b.csv": prices[boundary:]}.items():
        (directory / name).write_text("price;site\n" + "".join(f"{price};x\n" for price in part))
    events, _ = read_file_events(directory, load_experiment({}))
    assert sorted(events["low"]) == [1_500_000, 3_000_000, 1_250_000_000, 2_000_000_000]
