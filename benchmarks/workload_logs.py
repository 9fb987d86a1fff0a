"""Generates a log in each format for workloads.py. A log that exists is reused."""

import duckdb
from harness import generate_ipinyou_log
from optimize_step import generate_week

from bidreplay import replay

COPY_OPTIONS_BY_SUFFIX = {
    "parquet": "FORMAT parquet",
    "csv.gz": "HEADER, COMPRESSION gzip",
    "csv.zst": "HEADER, COMPRESSION zstd",
    "jsonl": "FORMAT json",
}
OPENRTB_COLUMNS = """
    time,
    {'id': id, 'at': 1, 'site': {'domain': channel, 'page': page}, 'device': {'os': os, 'geo': {'region': region}},
        'imp': [{'id': '1', 'tagid': ad_unit, 'bidfloor': floor, 'banner': {'w': 300, 'h': 250}}]} AS request,
    if(sold = 1, {'id': id, 'seatbid': [{'bid': [{'impid': '1', 'price': price}, {'impid': '1', 'price': second}]}]},
        NULL) AS response
"""
AD_MANAGER_COLUMNS = """
    epoch_us(time) AS TimeUsec2, id AS KeyPart, ad_unit AS AdUnitId, os AS OS, true_top_bid AS BidPrice,
    floor AS BidSellerReservePrice, if(sold = 1, 'Winner', 'Floor') AS BidRejectionReason
"""


def generate_log(directory, event_count, layout="publisher"):
    """Return a day of `event_count` requests. The `buyer` layout has side files of wins, clicks and conversions."""
    log_directory = directory / f"{layout}-{event_count}"
    if layout == "ipinyou":
        return generate_ipinyou_log(log_directory, event_count)
    if not log_directory.exists():
        replay.synth(log_directory, event_count, layout=layout, seed=1)
    return log_directory / "day-1.csv"


def generate_prebid_week(directory, row_count):
    """Return the directories of the logs and of the loop, for a floor test of `row_count` bid rows."""
    return generate_week(directory / f"prebid-{row_count}", row_count)


def convert_log(directory, event_count, name, copy_options, columns="*"):
    """Return the file `name`, to which DuckDB has copied `columns` of the publisher's log."""
    path = directory / f"formats-{event_count}" / name
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        partial_path = path.with_name("partial")
        source = generate_log(directory, event_count)
        duckdb.sql(f"COPY (SELECT {columns} FROM read_csv('{source}')) TO '{partial_path}' ({copy_options})")
        partial_path.rename(path)
    return path
