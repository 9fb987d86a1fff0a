"""Tests of finding the log files in a directory or a glob pattern."""

import gzip
from pathlib import Path

import pytest
from sample_logs import read_file_events

from bidreplay.engine.core.columns import ColumnGroup
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay import InputError
from bidreplay.replay.ingest.formats.ipinyou import CORE_COLUMNS
from bidreplay.replay.ingest.log import LogReader


def write_tree(files):
    for name, content in files.items():
        path = Path("logs", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def format_part(event_id):
    return f"id,price\n{event_id},1\n"


def read_ids(source="logs"):
    return read_file_events(source, Experiment.parse({}))[0]["id"]


@pytest.mark.parametrize("source", ["logs", "logs/*", "logs/**", "logs/**/*"])
def test_every_data_file_is_read_once_and_no_other_file(source):
    write_tree(
        {
            "1.csv": format_part("a"),
            "2.json": '{"id": "b", "price": 1}\n',
            "3/4/5.csv": format_part("c"),
            "3/empty.csv.gz": gzip.compress(b""),
            "3/zero": "",
            "_SUCCESS": "{}",
            ".1.csv.crc": b"crc\0",
            "1.csv.md5": "abc",
            "manifest": '{"entries": []}',
            "floors.json": '{"schema": {}}',
            "_temporary/0/6.csv": format_part("unfinished"),
        }
    )
    assert read_ids(source) == ["a", "b", "c"]


def test_run_directory_inside_a_log_directory_is_not_read():
    write_tree(
        {"1.csv": format_part("a"), "runs/1/summary.json": "{}", "runs/1/metrics.json": "[]", "runs/1/a.csv": "a"}
    )
    assert read_ids() == ["a"]


def test_hidden_file_is_named_in_a_warning(caplog):
    write_tree({"1.csv": format_part("a"), "_2.csv": format_part("b")})
    assert read_ids() == ["a"]
    assert "_2.csv is not read" in caplog.text


def test_partition_directories_become_columns():
    write_tree({"Site=a%2Fb/1.csv": format_part("a"), "Site=__HIVE_DEFAULT_PARTITION__/1.csv": format_part("b")})
    events, _ = read_file_events("logs", Experiment.parse({}), ["site"])
    assert dict(zip(events["id"], events[ColumnGroup.FEATURE.format_name("site")], strict=True)) == {
        "a": "a/b",
        "b": None,
    }


@pytest.mark.parametrize(
    ("copy_name", "copy"), [("day.csv.gz", gzip.compress(format_part("a").encode())), ("day (1).csv", format_part("a"))]
)
def test_second_copy_of_a_file_is_rejected(copy_name, copy):
    write_tree({"day.csv": format_part("a"), copy_name: copy})
    with pytest.raises(InputError, match="Remove one"):
        read_ids()
    assert read_ids("logs/*y.csv") == ["a"]


@pytest.mark.parametrize("source", ["logs", "logs/data/*/*.csv"])
@pytest.mark.parametrize(
    ("metadata_name", "table_format"),
    [("data/_delta_log/0.json", "Delta"), ("data/.hoodie/x", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_table_with_a_transaction_log_is_rejected(source, metadata_name, table_format):
    write_tree({"data/d=1/1.csv": format_part("a"), "data/d=1/2.csv": format_part("b"), metadata_name: "{}"})
    with pytest.raises(InputError, match=table_format):
        read_ids(source)


@pytest.mark.parametrize(
    ("columns", "expected"), [({}, True), ({"sold": "price > 50"}, False), ({"won": "price < 50"}, False)]
)
def test_ipinyou_log_has_only_exact_prices_unless_an_outcome_is_remapped(tmp_path, columns, expected):
    values = dict.fromkeys(CORE_COLUMNS, "1") | {"time": "20130606000104192"}
    path = tmp_path / "imp.20130606.txt"
    path.write_text("\t".join(values.values()))
    log = LogReader.open(path, Experiment.parse({"log": {"columns": columns}}))
    assert log.schema.has_only_exact_prices == expected
