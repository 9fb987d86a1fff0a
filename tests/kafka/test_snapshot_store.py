"""The snapshot store on a real broker."""

import asyncio
import random

from aiokafka import AIOKafkaProducer
from kafka_helpers import create_topic

from bidreplay.agents.state.snapshot_store import Snapshot, SnapshotStore
from bidreplay.replay.transport.cluster import Cluster


def test_load_latest_returns_complete_snapshot_with_highest_offset(broker, prefix):
    cluster = Cluster(broker.address, prefix)
    topic = create_topic(broker, f"{prefix}.state")
    large_state = random.Random(0).randbytes(2_500_000)  # Incompressible, so it needs two overflow records.

    async def run_scenario():
        async with AIOKafkaProducer(bootstrap_servers=broker.address) as producer:

            async def send_records(topic, records):
                for key, headers, value in records:
                    await producer.send_and_wait(topic, value, key, headers=headers)

            async def send_only_overflow_records(topic, records):
                await send_records(topic, [record for record in records if not record.headers and record.value])

            store = SnapshotStore(cluster, topic, send_records)
            await store.save("sum/0", Snapshot(5, large_state[::-1]))
            await store.save("sum/0", Snapshot(9, large_state))
            await store.save("settle/0", Snapshot(2, b"small"))
            stalled_store = SnapshotStore(cluster, topic, send_records)
            await stalled_store.save("sum/0", Snapshot(7, b"stale"))
            crashing_store = SnapshotStore(cluster, topic, send_only_overflow_records)
            await crashing_store.save("sum/0", Snapshot(12, large_state[1:]))
            return await SnapshotStore(cluster, topic, send_records).load_latest()

    assert asyncio.run(run_scenario()) == {"sum/0": Snapshot(9, large_state), "settle/0": Snapshot(2, b"small")}
