"""Rows of totals in every format, with the label in any column."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import write_file, write_rows
from sample_logs import format_json_lines, read_file_events

from bidreplay.engine.experiment.schema import Experiment

pytestmark = pytest.mark.parametrize("file_format", ["csv", "jsonl", "parquet"])


def read_prices(file_format, prices_and_sites):
    rows = [{"price": price, "site": site} for price, site in prices_and_sites]
    path = f"log.{file_format}"
    if file_format == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=2)
    elif file_format == "jsonl":
        write_file(path, format_json_lines(rows))
    else:
        write_rows(path, rows)
    events, counts = read_file_events(path, Experiment.parse({}))
    assert counts.read == counts.replayed
    return [price // 10**6 for price in events["low"]]


def test_total_rows_are_not_events(file_format):
    assert read_prices(file_format, [(1, "a"), (2, "b"), (3, "Subtotal"), (4, "c"), (7, "Total")]) == [1, 2, 4]


@pytest.mark.parametrize("sites", [("a", "Total", "b"), ("Total (UK)", "a", "Total (UK)"), ("a", "b", "total.com")])
def test_site_named_total_is_an_event(file_format, sites):
    assert read_prices(file_format, zip([1, 2, 3], sites, strict=True)) == [1, 2, 3]
