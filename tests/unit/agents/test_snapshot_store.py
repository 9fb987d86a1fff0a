"""The retry loop of the snapshot store. tests/kafka/test_snapshot_store.py covers the storage format."""

import asyncio
from unittest.mock import AsyncMock

import pytest
from aiokafka.errors import KafkaConnectionError, TopicAuthorizationFailedError

from bidreplay.agents.state.snapshot_store import Snapshot, SnapshotStore


def create_store(read_results):
    store = SnapshotStore(cluster=None, topic="state", send_records=None)
    store._read_snapshots = AsyncMock(side_effect=read_results)
    return store


def test_load_latest_logs_and_backs_off_while_broker_is_unavailable(monkeypatch, caplog):
    sleep = AsyncMock()
    monkeypatch.setattr(asyncio, "sleep", sleep)
    snapshots = {"sum/0": Snapshot(3, b"state")}
    store = create_store([KafkaConnectionError("refused")] * 6 + [snapshots])
    assert asyncio.run(store.load_latest()) == snapshots
    assert [call.args[0] for call in sleep.await_args_list] == [0.25, 0.5, 1, 2, 4, 4]
    assert len(caplog.messages) == 6
    assert caplog.messages[0] == "Cannot read state: KafkaConnectionError('refused'). Retrying in 0.25 s."


def test_load_latest_raises_error_that_is_not_retriable():
    with pytest.raises(TopicAuthorizationFailedError):
        asyncio.run(create_store([TopicAuthorizationFailedError("state"), {}]).load_latest())
