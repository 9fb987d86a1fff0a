"""Experiments that do not fit the notice topics of a live run are refused when a worker starts."""

import pytest

from bidreplay import replay
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay.ingest.live_join import JoiningReader

FLOORS = {"floors": {"flat": {"policy": "fixed", "floor": 2}}}
BIDDERS = {"bidders": {"b": {"policy": "linear", "value_per_click": 1, "budget": 1}}}


@pytest.mark.parametrize(
    ("tables", "notice_types", "message"),
    [
        ({"log": {"losses": "losses.csv"}}, ["wins"], "Add --losses TOPIC, or remove log.losses"),
        ({"log": {"columns": {"click": "clicked"}}}, ["clicks"], 'sets log.columns.click to "clicked"'),
        ({"log": {"where": "\"clicks.country\" = 'FR'"}}, ["clicks"], 'reads "clicks.country"'),
        ({"log": {"columns": {"conversion": "sale"}}}, ["conversions"], "--conversions supplies it too"),
        ({"log": {"columns": {"id": "a || b"}}}, ["wins"], "notices are joined on a field"),
        ({"floors": {"f": {"policy": "column", "column": "wins.price"}}}, ["wins"], "not known before the auction"),
        (BIDDERS | {"window": {"duration": "1s"}}, ["conversions"], "86,400 windows would wait for conversions"),
    ],
)
def test_joining_reader_refuses_experiment_that_does_not_fit_notice_topics(tables, notice_types, message):
    with pytest.raises(InputError, match=message):
        JoiningReader("requests", Experiment.parse(FLOORS | tables), None, notice_types)


@pytest.mark.parametrize(
    ("topics", "message"),
    [
        ({"wins": "w"}, "--wins applies only to live traffic"),
        ({"live": "r", "wins": "n", "losses": "n"}, '--wins and --losses both name "n"'),
        ({"live": "r", "clicks": "a b"}, "--clicks must be a topic name"),
    ],
)
def test_topics_refuses_invalid_notice_topics(topics, message):
    with pytest.raises(InputError, match=message):
        replay.topics(FLOORS, **topics)


def test_join_topics_retain_records_for_longer_than_their_buffers_span():
    topic_set = replay.topics(FLOORS | {"join": {"conversion_timeout": "7d"}}, live="r", clicks="c", conversions="v")
    retentions_ms = {spec.name: spec.configs.get("retention.ms") for spec in topic_set.internal}
    assert retentions_ms[topic_set["impressions"]] > (24 + 1) * 3_600_000
    assert retentions_ms[topic_set["clicked"]] > (24 + 1 + 7 * 24) * 3_600_000
