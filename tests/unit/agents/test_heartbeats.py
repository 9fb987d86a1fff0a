"""`HeartbeatGenerator`: which partitions a heartbeat reports as read, and as of when."""

import pytest

from bidreplay.agents.live.heartbeats import HeartbeatGenerator, TopicProbe


def collect_check_times(high_watermarks_and_offsets):
    """Return the check time of partition 0 in each heartbeat, for probes at the times 0, 1, 2 and so on."""
    generator = HeartbeatGenerator("topic", "worker")
    return [
        generator.create_heartbeat(TopicProbe(time_ms, {0: high_watermark}), {0: offset}).check_times_ms.get(0)
        for time_ms, (high_watermark, offset) in enumerate(high_watermarks_and_offsets)
    ]


def test_heartbeat_reports_an_idle_partition_as_of_each_probe():
    assert collect_check_times([(5, 5), (5, 5)]) == [0, 1]


def test_heartbeat_reports_a_busy_partition_as_of_the_previous_probe():
    assert collect_check_times([(10, 9), (20, 19), (30, 29)]) == [None, 0, 1]


def test_heartbeat_omits_a_partition_while_a_transaction_is_open():
    assert collect_check_times([(5, 5), (8, 5), (12, 5), (15, 13), (15, 15)]) == [0, None, None, 1, 4]


def test_heartbeat_counts_partitions_that_are_not_assigned():
    heartbeat = HeartbeatGenerator("topic", "worker").create_heartbeat(TopicProbe(7, {0: 1, 1: 1, 2: 0}), {1: 1})
    assert (heartbeat.check_times_ms, heartbeat.partition_count, heartbeat.count_time_ms) == ({1: 7}, 3, 7)


@pytest.mark.parametrize(("outage_seconds", "expected_delay_seconds"), [(0, 0), (8, 8), (300, 15)])
def test_heartbeat_omits_an_idle_partition_until_producers_have_reconnected(outage_seconds, expected_delay_seconds):
    generator = HeartbeatGenerator("topic", "worker")
    probes = [TopicProbe(seconds * 1000, {0: 5}, 0 if seconds else outage_seconds * 1000) for seconds in range(20)]
    is_listed = [bool(generator.create_heartbeat(probe, {0: 5}).check_times_ms) for probe in probes]
    assert is_listed == [seconds >= expected_delay_seconds for seconds in range(20)]
