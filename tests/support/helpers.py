"""Writes test inputs, runs the product through its public interfaces, and reads its outputs."""

import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq
from cli_process import CliProcess

from bidreplay import replay

CLI_COMMAND = [sys.executable, "-m", "bidreplay.cli"]
FIXED_FLOOR_EXPERIMENT = {"floors": {"flat": {"policy": "fixed", "floor": 2}}}


def run_cli(*arguments, timeout=200):
    process = CliProcess(*arguments)
    outputs = process.communicate(timeout)
    return subprocess.CompletedProcess(process.args, process.poll(), *outputs)


def write_file(name, content):
    """Write `content`, which is text or bytes, and return the file's path."""
    path = Path(name)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_rows(name, rows):
    """Write dictionaries as unquoted CSV, with None as an empty cell, and return the file's path."""
    lines = [",".join(rows[0])]
    lines += [",".join("" if cell is None else str(cell) for cell in row.values()) for row in rows]
    return write_file(name, "\n".join(lines) + "\n")


def rewrite_log(path, name, **columns):
    """Copy the CSV log at `path` to the Parquet file `name`, with `columns` replaced. A column of None is dropped."""
    table = arrow_csv.read_csv(path)
    all_columns = dict(zip(table.column_names, table.columns, strict=True)) | columns
    pq.write_table(pa.table({key: column for key, column in all_columns.items() if column is not None}), name)
    return name


def read_column(path, name):
    return arrow_csv.read_csv(path)[name].to_numpy()


def replay_text(text, experiment=FIXED_FLOOR_EXPERIMENT, name="log.csv"):
    """Write `text` as a log, replay it and return the summary."""
    return replay.run(write_file(name, text), experiment)


def get_comparable_summary(summary):
    """Return the part of a summary that must be equal for equivalent runs."""
    return {key: value for key, value in summary.items() if key not in {"run", "experiment"}}


def read_decisions(summary):
    return pq.read_table(Path(summary["run"]["folder"], "decisions"))


def read_windows(summary):
    return pq.read_table(Path(summary["run"]["folder"], "windows.parquet"))


def wait_until(condition, timeout=90, poll_interval=0.05):
    """Poll until `condition()` is true, and fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was not met within {timeout} s"
        time.sleep(poll_interval)
