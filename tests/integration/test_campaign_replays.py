"""Campaign settings from an experiment file to the summary, the decisions and the report."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from campaign_reference import write_market
from helpers import read_decisions, read_windows, replay_text, write_file
from rich.console import Console

from bidreplay import replay
from bidreplay.report.terminal.summary import render_summary

SECOND_PRICE = {"auction": {"type": "second-price"}}
CONVERSION_ROLES = {"log": {"columns": {"conversion": "bought", "pcvr": "pcvr"}, "features": {}}}
FOUR_EVENTS = """\
time,user,price,pctr,pcvr,other_pctr,click,bought
2027-03-04T00:00:00Z,a,10,0.5,0.5,0.25,1,1
2027-03-04T06:00:00Z,a,20,0.5,0.25,0.125,1,0
2027-03-04T12:00:00Z,b,30,0.25,0.5,,0,0
2027-03-04T18:00:00Z,,900,0.25,0.25,0.5,0,0
"""
RECORDING_BIDDER = """\
import json
from bidreplay.engine import own

class Recorder(own.Bidder):
    columns, step, uses_pcvr = ["user"], 4, True
    def start(self): return 0
    def bids(self, events, state): return 400 * events.pctr * events.pcvr
    def learn(self, state, feedback):
        with open("feedback.json", "w") as file:
            json.dump({name: values.tolist() for name, values in feedback.items()}, file)
        return state

class OwnCap(own.Bidder):
    def __init__(self, max_cpc): self.max_cpc = max_cpc
    def bids(self, events, state): return 1000 * self.max_cpc

class Greedy(own.Bidder):
    uses_pctr, step = False, 10
    def start(self): return 1.0
    def bids(self, events, state): return state
    def learn(self, state, feedback): return min(state * (0.7 if feedback["won"].mean() > 0.3 else 1.3), 100.0)
"""


def replay_market(tables, day_count=10):
    experiment = SECOND_PRICE | CONVERSION_ROLES | tables
    model = replay.train(write_market("training.parquet", -4, 3, seed=1), experiment, out="model")
    # The experiment comes from the model, which stores dates as text.
    return replay.run(write_market("log.parquet", -1, day_count, seed=2), model=model.path)


def test_model_does_not_store_the_keys_of_a_frequency_cap():
    bidder = {"policy": "paced", "budget": 1, "frequency_cap": {"key": "user", "impressions": 1}}
    experiment = SECOND_PRICE | CONVERSION_ROLES | {"bidders": {"capped": bidder}}
    replay.train(write_market("training.parquet", -4, 1, seed=1), experiment, out="model")
    assert not [name for name in pq.read_schema("model/sample.parquet").names if "user" in name]


def test_conversion_metrics_and_own_pctr_match_hand_calculation():
    bidder = {"policy": "linear", "value_per_conversion": 0.4}
    bidders = {"shared": bidder, "own": bidder | {"pctr": "other_pctr"}}
    summary = replay_text(FOUR_EVENTS, SECOND_PRICE | CONVERSION_ROLES | {"bidders": bidders})
    decisions, metrics = read_decisions(summary), summary["bidders"]["shared"]
    assert decisions["bid:shared"].to_pylist() == [100, 50, 50, 25]
    assert decisions["bid:own"].to_pylist() == [50, 12.5, 0, 50]
    expected = {"conversions": 1, "expected_conversions": 0.5, "cpa": 0.06, "expected_cpa": 0.12, "revenue": 0.4}
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    assert metrics["expected_profit"] == pytest.approx(0.4 * 0.5 - 0.06)
    assert summary["bidders"]["own"]["expected_conversions"] == 0.125


def test_flight_that_starts_on_thursday_spends_its_lifetime_budget_once_in_weekly_windows():
    flight = {"start": np.datetime64("2027-03-04").item(), "end": "2027-03-10", "budget": 1.0}
    summary = replay_market({"window": {"duration": "7d"}, "bidders": {"paced": {"flight": flight}}})
    assert 0.98 < summary["bidders"]["paced"]["spend"] <= 1
    # Four of the seven days are in the first week.
    assert read_windows(summary)["spend"].to_pylist() == pytest.approx([4 / 7, 3 / 7], rel=0.05)
    assert summary["bidders"]["paced"]["expected_clicks"] > 0.97 * summary["bidders"]["paced"]["hindsight_clicks"]


def test_flight_carries_unspent_money_forward_up_to_the_window_budget():
    flight = {"start": "2027-03-04", "end": "2027-03-07", "budget": 0.8}
    bidder = {"flight": flight, "where": "time < '2027-03-04' OR time >= '2027-03-05'"}
    bidders = {"free": bidder, "capped": bidder | {"budget": 0.22}}
    spends = read_windows(replay_market({"window": {"duration": "1d"}, "bidders": bidders}, 6))["spend"].to_pylist()
    assert [spend > 0.8 / 4 for spend in spends[0::2]] == [False, False, True, True, True, False]
    assert sum(spends[0::2]) == pytest.approx(0.8, rel=0.01)
    assert spends[1::2] == pytest.approx([0, 0, 0.22, 0.22, 0.22, 0], abs=0.005)


def test_verdicts_use_conversions_and_count_them_if_rates_differ():
    campaign = {"budget": 0.2, "objective": "conversions"}
    linear = {"policy": "linear", "budget": 0.2, "value_per_conversion": 1}
    bidders = {
        "linear": linear,
        "paced": campaign,
        "inflated": campaign | {"pctr": "inflated_pctr", "baseline": "paced"},
    }
    verdicts = replay_market({"window": {"events": 1000}, "bidders": bidders})["verdicts"]["bidders"]
    assert (verdicts["paced"]["measure"], verdicts["paced"]["verdict"]) == ("expected_conversions", "better")
    assert (verdicts["inflated"]["measure"], verdicts["inflated"]["verdict"]) == ("conversions", "not enough evidence")


def test_portfolios_appear_in_summary_terminal_and_report():
    cap = {"key": "user", "impressions": 2, "period": "1d"}
    campaign = {"budget": 0.1, "max_cpa": 0.05, "frequency_cap": cap}
    static = {"policy": "linear", "budget": 0.1, "value_per_conversion": 1}
    bidders = {f"s{index}": static | {"portfolio": "static"} for index in range(2)}
    bidders |= {f"p{index}": campaign | {"portfolio": "<ours>"} for index in range(2)}
    summary = replay_market({"window": {"events": 1000}, "bidders": bidders})
    whole, members = summary["portfolios"]["<ours>"], [summary["bidders"][name] for name in ("p0", "p1")]
    for key in ("impressions", "spend", "conversions", "expected_conversions", "budget"):
        assert whole[key] == pytest.approx(sum(metrics[key] for metrics in members))
    assert summary["verdicts"]["portfolios"]["<ours>"]["verdict"] == "better"
    decisions = read_decisions(summary)
    assert not (np.asarray(decisions["bid:p0"].is_valid()) & np.asarray(decisions["bid:p1"].is_valid())).any()

    console = Console(width=200, record=True)
    console.print(render_summary(summary))
    text = " ".join(console.export_text().split())
    assert f"<ours> {whole['impressions']:,} " in text
    assert "CPA at most 0.05" in text
    html = Path(summary["run"]["folder"], "report.html").read_text()
    assert all(part in html for part in ("portfolio-metrics", "2 per user in 1d", "&lt;ours&gt;"))
    assert "<ours>" not in html


@pytest.mark.parametrize("constraint", ["", 'portfolio = "ours"'], ids=["alone", "in-portfolio"])
def test_custom_bidder_feedback_has_time_budget_rates_and_columns(constraint):
    write_file("campaign_bidders.py", RECORDING_BIDDER)
    experiment = f"""
        auction.type = "second-price"
        log.columns.pcvr = "pcvr"
        window.duration = "1d"
        [bidders.recorder]
        policy = "campaign_bidders:Recorder"
        budget = 1.0
        pctr = "other_pctr"
        {constraint}
    """
    replay_text(FOUR_EVENTS, write_file("experiment.toml", experiment))
    feedback = json.loads(Path("feedback.json").read_text())
    assert feedback["time"] == [1_804_118_400 + 21_600 * index for index in range(4)]
    assert feedback["window_elapsed"] == [0, 0.25, 0.5, 0.75]
    assert feedback["remaining_budget"] == [0.99] * 4
    assert feedback["user"] == ["a", "a", "b", None]
    assert feedback["pctr"] == [0.25, 0.125, 0, 0.5]
    assert feedback["bid"] == [50, 12.5, 0, 50]


def test_custom_bidder_keeps_constructor_parameter_that_is_named_like_a_goal():
    write_file("campaign_bidders.py", RECORDING_BIDDER)
    experiment = '[bidders.own]\npolicy = "campaign_bidders:OwnCap"\nmax_cpc = 0.025'
    summary = replay_text(FOUR_EVENTS, write_file("experiment.toml", experiment))
    assert read_decisions(summary)["bid:own"].to_pylist() == [25] * 4
    assert "goal" not in summary["bidders"]["own"]


@pytest.mark.parametrize("auction", ["first-price", "second-price"])
@pytest.mark.parametrize("constraint", ["", 'portfolio = "ours"'], ids=["alone", "in-portfolio"])
def test_published_bids_without_price_model_stay_within_budget_at_true_prices(auction, constraint):
    rng = np.random.default_rng(0)
    prices, logged_bids = rng.lognormal(0, 0.5, 1000).round(3), rng.uniform(0.2, 1, 1000).round(3)
    is_won = logged_bids >= prices
    pq.write_table(
        pa.table({"bid": logged_bids, "won": is_won, "price": pa.array(prices, mask=~is_won)}), "log.parquet"
    )
    write_file("campaign_bidders.py", RECORDING_BIDDER)
    experiment = (
        f'auction.type = "{auction}"\n[bidders.a]\npolicy = "campaign_bidders:Greedy"\nbudget = 0.3\n{constraint}'
    )
    summary = replay.run("log.parquet", write_file("experiment.toml", experiment))
    bids = read_decisions(summary)["bid:a"].to_numpy()
    true_spend = np.where(bids >= prices, bids if auction == "first-price" else prices, 0).sum() / 1000
    assert summary["bidders"]["a"]["prices"] == "highest"
    assert 0 < true_spend <= 0.3
