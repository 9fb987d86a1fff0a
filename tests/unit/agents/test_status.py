"""Tests the durations in a worker's status, and the status topic's tolerance of failures."""

from types import SimpleNamespace

import pytest

from bidreplay.agents.checkpointing import StepPosition
from bidreplay.agents.status import StepTimer
from bidreplay.engine.errors import InputError
from bidreplay.replay.transport.status_topic import create_status_topic, decode_status


def test_step_is_stalled_only_while_it_has_unread_records():
    timer = StepTimer(offset_sum=0, last_read_seconds=0, last_current_seconds=0)
    samples = [(10, 5, 0), (100, 5, 0), (140, 5, 3), (142, 6, 2)]
    statuses = [timer.measure_step(StepPosition(1, offset, lag, now), now) for now, offset, lag in samples]
    durations = [(status["idle_seconds"], status["stalled_seconds"]) for status in statuses]
    assert durations == [(0, 0), (90, 0), (130, 40), (0, 0)]


def test_lag_is_unknown_when_its_measurement_is_old():
    assert StepTimer(0, 0, 0).measure_step(StepPosition(1, 0, 7, lag_time_seconds=0), 60)["lag"] is None


def test_refused_status_topic_gives_warning_and_no_error(caplog):
    def refuse_topics(topics):
        raise InputError("Kafka does not let this user create it.")

    assert create_status_topic(SimpleNamespace(prefix="test", create_topics=refuse_topics)) is None
    assert "cannot show the state of the workers. Kafka does not let this user create it." in caplog.text


@pytest.mark.parametrize("value", [None, b"?", b"[]", b'{"version": 1}'])
def test_decode_status_skips_foreign_record(value):
    assert decode_status(value) is None
