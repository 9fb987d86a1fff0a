"""Checks the assumptions that agents/faust_internals.py makes about Faust, on a real broker."""

import asyncio

import faust
import pytest
from faust.types import TP
from kafka_helpers import send_records

from bidreplay.agents import faust_internals
from bidreplay.agents.worker import create_faust_app
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay.transport.cluster import Cluster
from bidreplay.replay.transport.topics import TopicSet


def test_faust_app_follows_provided_offsets_and_exposes_its_crash(broker, prefix, tmp_path):
    cluster = Cluster(broker.address, prefix)
    topics = TopicSet.from_experiment(prefix, Experiment.parse({}), None)
    cluster.create_topics(topics.get_required_topics())
    partition = TP(topics["scored"], 0)
    send_records(broker, topics["scored"], [b"x"] * 6)

    async def run_scenario():
        app = create_faust_app(cluster, topics, str(tmp_path))
        received_offsets = asyncio.Queue()

        @app.agent(app.topic(topics["scored"], key_serializer="raw", value_serializer="raw", acks=False))
        async def record_offsets(stream: faust.StreamT):
            async for event in stream.events():
                received_offsets.put_nowait(event.message.offset)

        async def get_offsets(assigned_partitions):
            assert await faust_internals.fetch_offset_ranges(app, assigned_partitions) == {partition: range(7)}
            return {partition: 4}

        faust_internals.set_offset_provider(app, get_offsets)
        await app.start()
        assert [await received_offsets.get() for _ in range(2)] == [4, 5]
        assert app.consumer._thread._ensure_consumer()._fetcher._fetch_max_wait_ms == faust_internals.FETCH_MAX_WAIT_MS

        await faust_internals.seek_partitions(app, {partition: 3, TP("not-assigned", 0): 0})
        assert [await received_offsets.get() for _ in range(3)] == [3, 4, 5]

        await app.consumer.crash(ValueError("crash"))
        with pytest.raises(ValueError, match="crash"):
            await faust_internals.raise_on_crash(app)
        await app.stop()

    asyncio.run(asyncio.wait_for(run_scenario(), 60))
