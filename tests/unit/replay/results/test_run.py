"""Tests the DataFrames of a run directory against hand calculations and the stored files."""

import json
import math
import re
import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import write_file
from stored_samples import VERSION_DIRECTORIES

from bidreplay import replay
from bidreplay.engine.core.events import EventBatch
from bidreplay.replay.output.checksums import CHECKSUM_SUBJECTS, OutcomeChecksums

MANUAL_PATH = Path(__file__).parents[4] / "docs" / "notebooks.md"
EXACT_LOG = "id,price,site\na,1,x\nb,3,x\nc,4,=y\nd,6,=y\n"
EXACT_EXPERIMENT = {
    "auction": {"type": "first-price"},
    "window": {"events": 2},
    "report": {"by": ["site"]},
    "floors": {"<flat>": {"policy": "fixed", "floor": 2}},
    "bidders": {"five": {"policy": "column", "column": "5"}},
}
# The first bid won at a cost of 2. The second lost, so a bid of 4 may or may not win it.
HIDDEN_LOG = "bid,won,pctr\n2,1,0.5\n2,0,0.25\n"


def replay_and_open(text, experiment, out="run"):
    replay.run(write_file(f"{out}.csv", text), experiment, out=out)
    return replay.open_run(out)


@pytest.fixture(scope="module")
def exact_run(tmp_path_factory):
    return replay_and_open(EXACT_LOG, EXACT_EXPERIMENT, tmp_path_factory.mktemp("exact") / "run")


def test_policies_have_measured_totals_in_currency_and_cpm(exact_run):
    totals = exact_run.policies.set_index("policy")
    assert totals.loc["<flat>", ["revenue", "revenue_per_thousand", "fill"]].tolist() == [0.013, 3.25, 0.75]
    assert totals.loc["(logged)", "revenue"] == 0.014
    assert totals.loc["five", ["spend", "impressions"]].tolist() == [0.015, 3]
    assert not totals.filter(regex="_low|_high|_estimate|_prices").columns.size


def test_windows_have_one_row_for_each_policy_and_window(exact_run):
    revenues = exact_run.windows.query("side == 'floors'").pivot(index="window", columns="policy", values="revenue")
    assert revenues.to_dict("list") == {"(logged)": [0.004, 0.010], "<flat>": [0.003, 0.010]}


def test_segments_keep_values_that_csv_escapes(exact_run):
    segments = exact_run.segments.query("policy == '<flat>' and column == 'site'").set_index("value")
    assert segments["difference"].to_dict() == pytest.approx({"x": -0.001, "=y": 0})
    assert set(segments["basis"]) == {"exact"}


def test_read_decisions_selects_policies_columns_and_positions(exact_run):
    decisions = exact_run.read_decisions(policies="five", start=1, stop=3)
    assert decisions.to_dict("list") == {
        "position": [1, 2],
        "id": ["b", "c"],
        "bid:five": [5, 5],
        "cost:five": [0.005, 0.005],
    }
    assert exact_run.read_decisions("floor:<flat>").to_dict("list") == {"floor:<flat>": [2] * 4}


def test_iter_decisions_yields_batches_in_event_order(exact_run):
    assert [batch["id"].tolist() for batch in exact_run.iter_decisions("id", batch_size=3)] == [["a", "b", "c"], ["d"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policies": "fiv"}, 'policies names "fiv".*Did you mean "five"'),
        ({"columns": ["price"]}, 'columns names "price".*They have: position, id'),
        ({"stop": -1}, "stop must be an event position of at least 0, got -1"),
    ],
)
def test_read_decisions_rejects_invalid_selection(exact_run, arguments, message):
    with pytest.raises(replay.InputError, match=message):
        exact_run.read_decisions(**arguments)


def test_display_shows_totals_and_escapes_names(exact_run):
    assert "<td>&lt;flat&gt;</td>" in exact_run._repr_html_()
    assert re.search(r"4 first-price auctions.*<flat> .* 3\.25 +0\.013", repr(exact_run), re.DOTALL)


def test_hidden_prices_give_bounds_and_no_measured_column():
    experiment = {
        "auction": {"type": "first-price"},
        "window": {"events": 1},
        "bidders": {"four": {"policy": "column", "column": "4"}},
    }
    run = replay_and_open(HIDDEN_LOG, experiment)
    totals = run.policies.set_index("policy").loc["four"]
    assert totals[["spend_low", "spend_high"]].tolist() == [0.004, 0.008]
    assert math.isnan(totals["spend"])
    windows = run.windows.query("policy == 'four'")
    assert windows[["spend_low", "spend_high"]].to_numpy().tolist() == [[0.004, 0.004], [0, 0.004]]
    assert windows["spend"].isna().all()
    assert "cost_at_highest_prices:four" in run.decision_columns


def test_open_run_rejects_directory_without_summary():
    with pytest.raises(replay.InputError, match="is not a finished run"):
        replay.open_run(".")


def test_read_decisions_rejects_missing_file(exact_run):
    copy = Path(shutil.copytree(exact_run.directory, "copy"))
    (copy / "decisions" / "part-0000.parquet").unlink()
    with pytest.raises(replay.InputError, match=r"damaged .*0 rows for 4 events"):
        replay.open_run(copy).read_decisions()


@pytest.mark.parametrize("directory", VERSION_DIRECTORIES, ids=lambda directory: directory.name)
def test_stored_run_opens_whole(directory):
    run = replay.open_run(directory / "run")
    summary = json.loads((directory / "run" / "summary.json").read_text())
    totals = run.policies.set_index("policy")
    assert set(totals.index) == {"(logged)", *summary["floors"], *summary["bidders"]}
    for name, metrics in summary["floors"].items():
        assert totals.loc[name, ["revenue_low", "revenue_high"]].tolist() == list(metrics["revenue"].values())
    assert len(run.windows) == pq.read_metadata(directory / "run" / "windows.parquet").num_rows
    amounts = totals.filter(regex=r"^(spend|revenue)(_low|_high|_estimate)?$")
    window_sums = run.windows.groupby("policy")[amounts.columns].sum(min_count=1)
    pd.testing.assert_frame_equal(window_sums, amounts, check_like=True, atol=1e-6)
    assert len(run.segments) == len(pd.read_csv(directory / "run" / "segments.csv"))
    assert set(run.verdicts["policy"]) == {*summary["verdicts"]["floors"], *summary["verdicts"]["bidders"]}
    assert run.read_decisions().shape == pq.read_table(directory / "run" / "decisions").shape


def test_comparison_gives_change_and_setting_on_same_events(exact_run):
    higher_floor = {"floors": {"<flat>": {"policy": "fixed", "floor": 4}}}
    comparison = replay.compare_runs(exact_run, replay_and_open(EXACT_LOG, EXACT_EXPERIMENT | higher_floor))
    assert comparison.has_same_events
    revenue = comparison.policies.set_index(["policy", "metric"]).loc["<flat>", "revenue"]
    assert revenue[["first", "second", "change"]].tolist() == pytest.approx([0.013, 0.010, -0.003])
    assert comparison.settings.to_numpy().tolist() == [["floors.<flat>.floor", 2, 4]]


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        (EXACT_LOG + "e,2,x\n", "The first has 4 events, and the second has 5"),
        (EXACT_LOG.replace("b,3", "z,3"), "Their event ids differ"),
        (EXACT_LOG.replace("b,3", "b,3.5"), "Their logged prices"),
    ],
)
def test_comparison_warns_on_different_events(exact_run, log, reason):
    with pytest.warns(UserWarning, match=f"not on the same events.*{reason}"):
        comparison = replay.compare_runs(exact_run, replay_and_open(log, EXACT_EXPERIMENT))
    assert not comparison.has_same_events
    assert reason in comparison._repr_html_()


def test_comparison_detects_swapped_prices_without_floor_policy_or_ids():
    experiment = {"bidders": EXACT_EXPERIMENT["bidders"]}
    runs = [replay_and_open(f"price\n{prices}\n", experiment, name) for name, prices in [("a", "1\n3"), ("b", "3\n1")]]
    with pytest.warns(UserWarning, match="Their logged prices differ"):
        replay.compare_runs(*runs)


def test_checksums_do_not_depend_on_batch_boundaries():
    batch = EventBatch(
        0, pa.record_batch({name: [1, 2, 3] for name in CHECKSUM_SUBJECTS} | {"unsold": [True, False, True]})
    )
    whole, split = OutcomeChecksums(), OutcomeChecksums()
    whole.add_batch(batch)
    split.add_batch(batch.slice_rows(0, 1))
    split.add_batch(batch.slice_rows(1))
    assert whole == split != OutcomeChecksums()


def test_comparison_gives_no_change_between_bounds():
    run = replay.open_run(VERSION_DIRECTORIES[0] / "run")
    changes = replay.compare_runs(run, run).policies.query("policy == 'hazard'").set_index("metric")["change"]
    assert changes["picp"] == 0
    assert changes[["revenue_low", "revenue_high"]].isna().all()


def test_comparison_rejects_different_currencies():
    runs = [replay_and_open(EXACT_LOG, EXACT_EXPERIMENT | {"log": {"currency": code}}, code) for code in ("USD", "EUR")]
    with pytest.raises(replay.InputError, match=r"is in USD, and .* is in EUR"):
        replay.compare_runs(*runs)


def test_manual_example_runs(capsys):
    variables = {}
    exec("".join(re.findall(r"```python\n(.*?)```", MANUAL_PATH.read_text(), re.DOTALL)), variables)
    assert "Both runs replayed the same 20,000 events." in capsys.readouterr().out
    assert (variables["highest_floor"], len(variables["worst_segments"])) == (2, 3)
