from unittest.mock import Mock

import pytest
from kafka.errors import MessageSizeTooLargeError

from bidreplay.replay.transport.producer import BoundedProducer


def send_values(futures, max_pending_count):
    """Send one record for each of `futures` through a mock client with three partitions."""
    client = Mock()
    client.partitions_for.return_value = {2, 0, 1}
    client.send.side_effect = futures
    producer = BoundedProducer(client, "topic", timeout_seconds=5, max_pending_count=max_pending_count)
    producer.send_records([([], b"value")] * len(futures))
    return producer, client


def test_send_records_rotates_over_partitions():
    _, client = send_values([Mock() for _ in range(5)], max_pending_count=5)
    assert [call.kwargs["partition"] for call in client.send.call_args_list] == [0, 1, 2, 0, 1]


def test_send_records_waits_only_for_oldest_sends_above_limit():
    futures = [Mock() for _ in range(5)]
    send_values(futures, max_pending_count=2)
    assert [future.get.called for future in futures] == [True, True, True, False, False]


def test_wait_for_acknowledgments_raises_when_earlier_send_failed():
    failed_future = Mock()
    failed_future.get.side_effect = MessageSizeTooLargeError
    producer, _ = send_values([failed_future, Mock()], max_pending_count=2)
    with pytest.raises(MessageSizeTooLargeError):
        producer.wait_for_acknowledgments()
