"""`ResultConsumer`: which records count as progress of a replay. The consumer and the clock are simulated."""

from types import SimpleNamespace

import pytest
from kafka import TopicPartition

from bidreplay.engine.errors import ReplayFailedError
from bidreplay.engine.metrics.records import MetricsMessage
from bidreplay.replay import result_consumer
from bidreplay.replay.result_consumer import ResultConsumer
from bidreplay.replay.transport.topics import TopicSet

TOPICS = TopicSet("test", "fingerprint", None)


@pytest.fixture
def wait_for_records(monkeypatch):
    """A function that waits for position 100 with a stall timeout of 3 s, while one record arrives each second."""
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(result_consumer, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(result_consumer, "decode_metrics", lambda record: MetricsMessage("run", False, record))

    def wait(window_indices):
        records = [
            {"kind": "window", "side": "floors", "policy": "a", "window": {"index": index}} for index in window_indices
        ]
        records.append({"kind": "progress", "position": 100, "final": False})

        def poll(timeout_ms):
            clock.seconds += 1
            return {TopicPartition(TOPICS["metrics"], 0): [SimpleNamespace(key=b"run/key", value=records.pop(0))]}

        consumer = ResultConsumer(SimpleNamespace(poll=poll), TOPICS, "run", stall_timeout_seconds=3)
        consumer.wait_for_position(100)
        return consumer.position

    return wait


def test_wait_continues_while_new_window_records_arrive(wait_for_records):
    assert wait_for_records(range(20)) == 100


def test_wait_times_out_while_a_restarting_worker_repeats_its_window_records(wait_for_records):
    with pytest.raises(ReplayFailedError, match="timed out"):
        wait_for_records([0, 1] * 10)
