"""The shutdown of a worker."""

import asyncio
from unittest.mock import AsyncMock, Mock

from bidreplay.agents import app


def test_worker_stops_when_every_client_blocks_on_an_unreachable_broker(monkeypatch):
    monkeypatch.setattr(app, "_SHUTDOWN_TIMEOUT_SECONDS", 0.01)
    error = RuntimeError("a step failed")

    async def run_worker():
        clients = [AsyncMock(stop=AsyncMock(side_effect=asyncio.Event().wait)) for _ in range(3)]
        producer, *consumers = clients
        context = Mock(producer=producer, failure=asyncio.Future(), start_task=asyncio.create_task)
        worker = app.run_consumers(context, consumers, AsyncMock(), lambda: context.failure.set_result(error))
        return await asyncio.wait_for(worker, 30), [client.stop.await_count for client in clients]

    assert asyncio.run(run_worker()) == (error, [1, 1, 1])
