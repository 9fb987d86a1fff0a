"""A portfolio with every constraint, through a real broker and live."""

import pytest
from campaign_reference import write_market
from helpers import get_comparable_summary, read_decisions, wait_until, write_file
from kafka_helpers import consume_json, create_topic, select_policy_metrics, wait_for_live_totals, wait_until_ready

from bidreplay import agents, replay

EXPERIMENT = """\
auction.type = "second-price"
window.duration = "1d"
log = { columns = { conversion = "bought", pcvr = "pcvr" }, features = {} }

[bidders.shoes]
budget = [0.05, 0.1]
max_cpa = 0.02
flight = { start = 2026-03-04, end = 2026-03-06, budget = 0.2, timezone = "Asia/Tokyo" }
frequency_cap = { key = "user", impressions = 1, period = "1d" }
portfolio = "ours"

[bidders.hats]
policy = "linear"
value_per_conversion = 0.005
pctr = "inflated_pctr"
portfolio = "ours"
"""


@pytest.fixture
def local_summary():
    write_file("experiment.toml", EXPERIMENT)
    # The logs are from 2026, because a live event from the future is late.
    replay.train(write_market("training.parquet", -369, 3, seed=1), "experiment.toml", out="model")
    return replay.run(write_market("log.parquet", -366, 4, seed=2), "experiment.toml", "model")


def test_portfolio_through_kafka_matches_local_run(local_summary, broker, prefix):
    summary = agents.run("log.parquet", "experiment.toml", "model", kafka=broker.address, prefix=prefix)
    assert get_comparable_summary(summary) == get_comparable_summary(local_summary)
    assert read_decisions(summary) == read_decisions(local_summary)
    assert all(metrics["impressions"] for metrics in summary["bidders"].values())


def test_live_portfolio_matches_local_run(local_summary, start_worker, broker, prefix):
    source_topic = create_topic(broker, f"{prefix}-auctions")
    wait_until_ready(start_worker("-m", "model", "--live", source_topic))
    replay.publish("log.parquet", "experiment.toml", kafka=broker.address, live=source_topic)
    expected_totals = select_policy_metrics(local_summary)
    wait_until(lambda: len(consume_json(broker, f"{prefix}.decisions")) == 4000)
    live_bids = [decision["bids"] for decision in consume_json(broker, f"{prefix}.decisions")]
    local_rows = read_decisions(local_summary).to_pylist()
    assert live_bids == [{name: row[f"bid:{name}"] for name in local_summary["bidders"]} for row in local_rows]
    _, totals = wait_for_live_totals(broker, prefix, 4000)
    for key in ("impressions", "spend", "conversions", "expected_conversions"):
        assert totals["portfolios"]["ours"][key] == expected_totals["portfolios"]["ours"][key]
