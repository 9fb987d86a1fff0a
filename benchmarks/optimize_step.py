"""Measures `optimize` and `analyze` on a week of bid rows, beside DuckDB's bare read and grouping of the same files."""

import shutil
import time

import duckdb
from harness import measure_command, parse_options, print_table

from bidreplay import replay

DAY_COUNT = 7
BIDS_PER_REQUEST = 6
GROUP_QUERY = """
    SELECT count(*), sum(price) FROM (
        SELECT max(cpm) FILTER (status = 'rendered') AS price, any_value(COLUMNS(* EXCLUDE (auctionId, adUnitCode)))
        FROM read_csv($pattern, types = {'floorValue': 'DOUBLE', 'modelVersion': 'VARCHAR'})
        GROUP BY auctionId, adUnitCode)
"""


def generate_week(directory, row_count):
    """Generate a day without a test and six days under the first step's file, unless they exist."""
    if not (directory / "logs/test").exists():
        shutil.rmtree(directory, ignore_errors=True)
        daily_count = -(-row_count // BIDS_PER_REQUEST // DAY_COUNT)
        replay.synth(directory / "logs/before", daily_count, layout="prebid")
        replay.optimize(directory / "logs", out=directory / "loop")
        options = {"days": DAY_COUNT - 1, "first_day": 2, "floors": directory / "loop/floors.json"}
        replay.synth(directory / "logs/test", daily_count * (DAY_COUNT - 1), layout="prebid", **options)
    return directory / "logs", directory / "loop"


def main():
    options = parse_options(__doc__, "optimize_step", rows=[300_000, 10_000_000])
    output_directory = options.out / "output"
    rows = []
    for row_count in options.rows:
        logs, loop = generate_week(options.out / str(row_count), row_count)
        start = time.perf_counter()
        duckdb.sql(GROUP_QUERY, params={"pattern": str(logs / "*/*.csv")}).fetchall()
        duckdb_seconds = time.perf_counter() - start
        for command in ("optimize", "analyze"):
            shutil.rmtree(output_directory, ignore_errors=True)
            if command == "optimize":
                shutil.copytree(loop, output_directory)
            seconds, memory_bytes = measure_command(command, logs, "-o", output_directory)
            cells = [f"{seconds:.1f}", f"{seconds / duckdb_seconds:.1f}", f"{memory_bytes / 1e9:.2f}"]
            rows.append([f"`{command}`", f"{row_count:,}", *cells])
    print_table("Floor tests", ["Command", "Bid rows", "Seconds", "Times DuckDB", "Peak memory (GB)"], rows)


if __name__ == "__main__":
    main()
