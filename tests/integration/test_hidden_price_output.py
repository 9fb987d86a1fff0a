"""Tests how the terminal, the HTML report and `--require` present results that depend on hidden prices."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import replay_text, run_cli, write_file
from report_page import parse_number, read_table
from rich.console import Console

from bidreplay import replay
from bidreplay.report.terminal.summary import render_summary

# An impression is worth a CPM of 5. At prices around 2, a bid of 2.5 earns more than random bids, and 1 earns less.
EXPERIMENT_TOML = """
[auction]
type = "first-price"
[bidders.shaded]
policy = "column"
column = "2.5"
value_per_click = 0.5
[bidders.underbid]
policy = "column"
column = "1"
value_per_click = 0.5
"""
# The first bid won at a cost of 2. The second lost, so a bid of 4 may or may not win it.
TWO_BID_LOG = "bid,won,pctr\n2,1,0.5\n2,0,0.25\n"
ADAPTIVE_BIDDER_MODULE = """
from bidreplay.engine.own import Bidder

class Adaptive(Bidder):
    def start(self):
        return 4

    def bids(self, events, state):
        return state

    def learn(self, state, feedback):
        return state + 1
"""


def write_random_bid_log(path, seed, event_count=20_000):
    rng = np.random.default_rng(seed)
    bids, prices = rng.uniform(0.1, 6, event_count).round(2), rng.lognormal(0.7, 0.5, event_count)
    pq.write_table(pa.table({"bid": bids, "won": bids >= prices, "pctr": np.full(event_count, 0.01)}), path)
    return path


@pytest.fixture(scope="module")
def estimate_inputs(tmp_path_factory):
    """A log of randomized bids, and the directory of a model that was trained on an earlier one."""
    directory = tmp_path_factory.mktemp("estimate")
    experiment_path = directory / "experiment.toml"
    experiment_path.write_text(EXPERIMENT_TOML)
    model = replay.train(write_random_bid_log(directory / "1.parquet", 1), experiment_path, out=directory / "model")
    return write_random_bid_log(directory / "2.parquet", 2), model.path


def render_text(summary, width=1000):
    console = Console(color_system=None, width=width)
    with console.capture() as capture:
        console.print(render_summary(summary))
    return re.sub(" +", " ", capture.get())


@pytest.mark.parametrize(
    ("options", "expected_status", "expected_message"),
    [
        ("--require shaded", 3, "Pass --accept-estimate"),
        ("--require shaded --accept-estimate", 0, ""),
        ("--require underbid --accept-estimate", 3, "underbid was required to be better: likely worse"),
    ],
)
def test_require_accepts_likely_better_only_with_flag(estimate_inputs, options, expected_status, expected_message):
    log_path, model_path = estimate_inputs
    result = run_cli("run", log_path, "-m", model_path, *options.split())
    assert result.returncode == expected_status, result.stdout
    assert expected_message in result.stderr


def test_report_labels_estimates_and_likely_verdicts(page, estimate_inputs):
    log_path, model_path = estimate_inputs
    summary = replay.run(log_path, model=model_path, out="run")
    page.goto(Path("run/report.html").resolve().as_uri())
    assert page.locator(".recommendation h2").all_text_contents() == ["Test shaded live."]
    assert page.locator("#verdicts td .badge").all_text_contents() == ["Likely better", "Likely worse"]
    displayed_gain = parse_number(page.locator(".recommendation .estimated").text_content())
    assert displayed_gain == pytest.approx(summary["verdicts"]["bidders"]["shaded"]["difference"]["low"], abs=0.005)
    figures = [page.locator(f"#bidder-metrics {selector}").first for selector in ("td", ".bounded", ".estimated")]
    styles = [
        figure.evaluate("e => { const s = getComputedStyle(e); return s.fontStyle + s.backgroundColor }")
        for figure in figures
    ]
    assert len(set(styles)) == 3
    assert page.locator("#bidders .key li:visible").count() == 3
    displayed_spend = parse_number(read_table(page, "bidder-metrics")["shaded (estimate)"]["Spend"])
    assert displayed_spend == pytest.approx(summary["bidders"]["shaded"]["spend"], abs=0.005)
    assert page.locator("#bidder-metrics th", has_text="95% interval").count() == 2
    assert page.locator("#segments summary").count() == page.locator("#segments summary", has_text="(estimate)").count()


def test_terminal_shows_bounds_of_static_bidder_without_model():
    bidders = {"flat": {"policy": "column", "column": "4", "value_per_click": 1}}
    text = render_text(replay_text(TWO_BID_LOG, {"auction": {"type": "first-price"}, "bidders": bidders}))
    assert "flat (bounds) - 0.500-0.750 0.004-0.008 0.496-0.742" in text
    assert "for 2.0 to 4.0 times the spend" in text
    assert "bidreplay train EARLIER_LOG" in text


def test_narrow_terminal_truncates_no_name_or_value():
    bidders = {"flat": {"policy": "column", "column": "4", "value_per_click": 1}}
    text = render_text(replay_text(TWO_BID_LOG, {"auction": {"type": "first-price"}, "bidders": bidders}), width=50)
    assert "…" not in text
    assert text.count("flat (bounds)") > 1
    assert {"0.500-0.750", "0.004-0.008", "0.496-0.742"} <= set(text.split())


def test_terminal_shows_both_scenarios_of_adaptive_bidder_without_model():
    write_file("adaptive_bidder.py", ADAPTIVE_BIDDER_MODULE)
    experiment = '[auction]\ntype = "first-price"\n[bidders.adaptive]\npolicy = "adaptive_bidder:Adaptive"'
    summary = replay_text(TWO_BID_LOG, write_file("experiment.toml", experiment))
    text = render_text(summary)
    assert summary["verdicts"]["bidders"]["adaptive"]["doubt"] == "no price model"
    assert re.search(r"adaptive \n highest-price scenario 1 0.500 .*\n lowest-price scenario 2 0.750 ", text)
    assert "Across the two price scenarios, which are not bounds" in text
    assert "pass it with -m" in text
