"""Tests the HTML report, segments.csv and the detail records of a local replay."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from helpers import FIXED_FLOOR_EXPERIMENT, replay_text, run_cli, write_file, write_rows
from report_page import MARKUP, assert_page_matches_summary, write_report_inputs

from bidreplay import replay
from bidreplay.report.results import RunResults
from bidreplay.report.tables import build_tables


@pytest.fixture
def summary(publisher_logs):
    """The summary of a replay whose run directory is ./run."""
    return replay.run(write_report_inputs(publisher_logs), "experiment.toml", out="run")


@pytest.fixture
def four_event_summary():
    """The summary of a floor of 2, "flat", and a bid of 4, "bidder", over one window of four events."""
    rows = [
        {"time": "2025-01-01T23:30:00Z", "site": "a", "price": 4, "pctr": 0.5, "click": 1},
        {"time": "2025-01-01T23:40:00Z", "site": "b", "price": 1, "pctr": 0.5, "click": 0},
        {"time": "2025-01-02T00:10:00Z", "site": None, "price": 3, "pctr": 0.01, "click": 0},
        {"time": "2025-01-02T00:20:00Z", "site": "a", "price": 9, "pctr": 0.01, "click": 0},
    ]
    experiment = FIXED_FLOOR_EXPERIMENT | {
        "window": {"events": 4, "timezone": "Europe/Paris"},
        "bidders": {"bidder": {"policy": "column", "column": "4", "value_per_click": 2}},
    }
    return replay.run(write_rows("log.csv", rows), experiment, by=["site"])


def read_record(summary, kind, policy=None):
    records = json.loads(Path(summary["run"]["folder"], "metrics.json").read_text())
    return next(record for record in records if record["kind"] == kind and record.get("policy") == policy)


def test_report_displays_summary_without_network(page, summary):
    requested_urls = []
    page.context.set_offline(True)
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(Path("run/report.html").resolve().as_uri())
    assert_page_matches_summary(page, summary)
    assert requested_urls == [page.url]


@pytest.mark.usefixtures("summary")
def test_segments_csv_escapes_formulas():
    with Path("run/segments.csv").open(newline="") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert "'" + MARKUP in cells
    assert not any(cell.startswith("=") for cell in cells)


@pytest.mark.usefixtures("summary")
def test_report_command_regenerates_identical_page():
    report_path = Path("run/report.html")
    expected_html = report_path.read_text()
    report_path.unlink()
    assert run_cli("report", "run").stdout == "run/report.html\n"
    assert report_path.read_text() == expected_html


def test_report_rejects_corrupt_metrics_file(four_event_summary):
    run_directory = Path(four_event_summary["run"]["folder"])
    (run_directory / "metrics.json").write_text("[")
    with pytest.raises(replay.InputError, match="is damaged"):
        replay.report(run_directory)


def test_report_rejects_directory_without_a_run():
    with pytest.raises(replay.InputError, match="not a finished run"):
        replay.report(".")


def test_floor_detail_matches_hand_calculation(four_event_summary):
    detail = read_record(four_event_summary, "detail", "flat")
    expected_segments = {
        "site": [
            {"value": "a", "events": 2, "sold": 2, "revenue": 0.013},
            {"value": "b", "events": 1, "sold": 0, "revenue": 0},
            {"value": "", "events": 1, "sold": 1, "revenue": 0.003},
        ],
        "hour": [
            {"value": "00:00", "events": 2, "sold": 1, "revenue": 0.004},
            {"value": "01:00", "events": 2, "sold": 2, "revenue": 0.012},
        ],
    }
    # Every price is exact, so both bounds of the revenue are equal.
    assert detail["segments"] == {
        column: [row | {"revenue_high": row["revenue"], "shared_range": 0} for row in rows]
        for column, rows in expected_segments.items()
    }
    assert detail["curve"][49:51] == [0.016, 0.018]  # The bid of 1 rises to the floor of 2 at a shading of 0.5.


def test_bidder_detail_matches_hand_calculation(four_event_summary):
    detail = read_record(four_event_summary, "detail", "bidder")
    assert detail["curve"] == [0.004] * 6 + [0.008] * 6 + [0.012] * 12
    assert detail["segments"]["hour"][0] == {
        "value": "00:00",
        "events": 2,
        "impressions": 2,
        "clicks": 1,
        "expected_clicks": 1,
        "spend": 0.008,
        "revenue": 2,
        "expected_revenue": 2,
    }


def test_calibration_bins_match_hand_calculation(four_event_summary):
    expected_bins = [{"shown": 2, "predicted": 0.02, "actual": 0}, {"shown": 2, "predicted": 1, "actual": 1}]
    assert read_record(four_event_summary, "about")["trust"]["clicks"] == expected_bins


def test_diagnostics_count_unseen_values_by_feature():
    experiment = {"floors": {"a": {"policy": "quantile", "by": "site"}}}
    model = replay.train(write_file("old.csv", "price,site,os\n" + "1,a,x\n2,b,x\n" * 50), experiment, out="model")
    summary = replay.run(write_file("new.csv", "price,site,os\n1,a,x\n1,c,x\n1,d,x\n1,e,y\n"), model=model.path)
    assert read_record(summary, "about")["trust"]["unseen"] == {"site": 0.75, "os": 0.25}


def test_report_size_is_bounded_as_window_count_grows():
    rng = np.random.default_rng(0)
    log = pa.table({"price": rng.uniform(1, 9, 6000), "pctr": rng.random(6000), "site": np.arange(6000)})
    policies = {
        "floors": {"f": {"policy": "fixed", "floor": list(range(15))}},
        "bidders": {"b": {"policy": "linear", "value_per_click": 0.01, "budget": 0.005, "scale": list(range(1, 16))}},
    }

    def measure_report_bytes(window_size):
        summary = replay.run(log, policies | {"window": {"events": window_size}}, by=["site"])
        return Path(summary["run"]["folder"], "report.html").stat().st_size

    assert measure_report_bytes(10) < 1.2 * measure_report_bytes(40) < 1_000_000


@pytest.mark.parametrize(
    ("header", "rows"),
    [("price,pctr", ",0.1\n"), ("price,pctr,click", "0,0.1,0\n"), ("bid,won,pctr", "1,0,1\n1,1,1\n")],
    ids=["unsold", "zero price", "no price"],
)
@pytest.mark.parametrize("auction", ["first-price", "second-price"])
@pytest.mark.parametrize("repeat_count", [1, 30])
def test_report_has_only_finite_numbers_for_degenerate_log(header, rows, auction, repeat_count):
    bidders = {"b": {"policy": "column", "column": ["0", "5"], "budget": 1}, "c": {"policy": "column", "column": "1"}}
    experiment = FIXED_FLOOR_EXPERIMENT | {"auction": {"type": auction}, "window": {"events": 2}, "bidders": bidders}
    summary = replay_text(f"{header}\n{rows * repeat_count}", experiment)
    body = Path(summary["run"]["folder"], "report.html").read_text().partition("<main>")[2]
    tokens = set(body.replace('"', " ").replace("-", " ").split())
    assert not {"nan", "nan%", "inf", "inf%"} & tokens
    assert summary["verdicts"]["floors"]["flat"]["sentence"] in body


def test_report_names_policies_that_a_chart_leaves_out():
    bidders = {"capped": {"budget": [1, 2]}, "unlimited": {}}
    experiment = {"bidders": {name: {"policy": "column", "column": "4", **terms} for name, terms in bidders.items()}}
    summary = replay_text("price,pctr\n" + "1,0.1\n" * 10, experiment)
    notes = re.findall('<p class="note omitted">(.*?)</p>', Path(summary["run"]["folder"], "report.html").read_text())
    assert [note.rpartition(" ")[2] for note in notes] == ["unlimited.", "unlimited."]
    assert "capped[budget=1], capped[budget=2] and unlimited" in notes[1]


def test_bidder_table_shows_how_long_the_budget_lasted():
    # The budget pays for 99 of the window's 100 auctions.
    bidders = {"late": {"policy": "column", "column": "1", "budget": 0.099}}
    summary = replay_text("price,pctr\n" + "1,0.1\n" * 100, {"window": {"events": 100}, "bidders": bidders})
    table = build_tables(RunResults.from_summary(summary))["bidders"]
    assert summary["bidders"]["late"]["early_stop_rate"] == 1
    assert table.rows[0][table.headers.index("Budget\nlasted")] == "99.0%"


def test_interval_of_clicks_ends_at_total_loss():
    # The baseline's clicks come in a few bursts, so the margin of error exceeds their sum.
    rates = np.repeat([0.9 if block < 3 else 0.001 for block in range(16)], 16)
    bidders = {name: {"policy": "column", "column": bid, "budget": 1} for name, bid in [("all", "4"), ("none", "0")]}
    summary = replay.run(pa.table({"price": np.ones(256), "pctr": rates}), {"bidders": bidders})
    assert summary["verdicts"]["bidders"]["none"]["relative_interval"]["low"] == -1
