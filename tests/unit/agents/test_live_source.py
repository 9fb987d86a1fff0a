"""The checks on a live topic and its records, and the consumer group that reads it."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import write_rows
from typer.testing import CliRunner

from bidreplay import agents, replay
from bidreplay.agents.live.source import SourceTopic, get_source_group
from bidreplay.agents.plan_cache import PlanCache
from bidreplay.agents.steps.live_scorer import LiveScorer
from bidreplay.cli import app
from bidreplay.engine.core.columns import STATUS_COLUMN
from bidreplay.engine.errors import InputError
from bidreplay.engine.pipeline.deduplicate import RecordStatus
from bidreplay.replay.experiment_loader import load_experiment_and_model
from bidreplay.replay.ingest.stream import TOMBSTONE, LiveReader, SourceRecords
from bidreplay.replay.transport.topics import TopicSet

FIXED_FLOOR = {"floors": {"a": {"policy": "fixed", "floor": 1}}}


def create_scorer(tables, model=None):
    plan_cache = PlanCache(*load_experiment_and_model(tables, model))
    return LiveScorer(
        plan_cache, LiveReader("auctions", plan_cache.experiment, plan_cache.model_info), "run", "auctions"
    )


def score_values(scorer, values):
    """Return the status of each record."""
    zeros = np.zeros(len(values), np.int64)
    scored = scorer.score_records(SourceRecords(zeros, np.arange(len(values)), zeros, values))
    return scored.batch.rows[STATUS_COLUMN].to_pylist()


def encode_prices(price, count):
    return [json.dumps({"time": 1_700_000_000, "price": price}).encode()] * count


def test_scorer_filters_tombstones_at_the_start_of_a_topic():
    scorer = create_scorer(FIXED_FLOOR)
    assert score_values(scorer, [TOMBSTONE] * 20) == [RecordStatus.FILTERED] * 20
    assert score_values(scorer, encode_prices(2, 1)) == [RecordStatus.REPLAYED]


def test_scorer_refuses_a_topic_that_has_only_tombstones_and_another_format():
    with pytest.raises(InputError, match="none of the 10 records"):
        score_values(create_scorer(FIXED_FLOOR), [TOMBSTONE, b"binary"] * 10)


def test_scorer_refuses_prices_in_another_unit_than_the_models():
    tables = {"floors": {"a": {"policy": "quantile"}}}
    replay.train(write_rows("log.csv", [{"price": 1 + index % 3} for index in range(300)]), tables, out="model")
    assert set(score_values(create_scorer(tables, "model"), encode_prices(3, 200))) == {RecordStatus.REPLAYED}

    scorer = create_scorer(tables, "model")
    score_values(scorer, encode_prices(200, 60))
    with pytest.raises(InputError, match=r'mean price in the topic "auctions" is 200, .* mean price of 2'):
        score_values(scorer, encode_prices(200, 60))


def test_runs_on_different_clusters_read_one_source_in_different_groups():
    def get_group(address, state_topic_id):
        cluster = SimpleNamespace(address=address, describe_topic=lambda _: SimpleNamespace(id=state_topic_id))
        source = SourceTopic(SimpleNamespace(address="source"), "auctions", "id", {})
        return get_source_group(cluster, TopicSet("prefix", "fingerprint", "auctions"), source)

    assert len({get_group("first", "a"), get_group("second", "b"), get_group("source", "c")}) == 3
    assert get_group("first", "a") == get_group("another name of first", "a")


@pytest.mark.parametrize("command", ["serve", "topics", "publish"])
def test_command_refuses_a_second_live_topic(command):
    result = CliRunner().invoke(app, [command, "--live", "a", "--live=b"])
    assert result.exit_code == 2
    assert "--live takes one topic" in result.output


def test_serve_refuses_a_floors_file_in_another_currency_before_it_connects():
    rules = {"currency": "EUR", "schema": {"fields": ["size"]}, "values": {"*": 2}}
    tables = {"log": {"currency": "USD"}, "floors": {"a": {"policy": "prebid", "rules": rules}}}
    with pytest.raises(InputError, match='the topic "auctions" mix EUR and USD'):
        agents.serve(tables, kafka="127.0.0.1:1", live="auctions")
