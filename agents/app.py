"""The lifecycle of a worker: it starts its consumers, checkpoints them periodically, and shuts them down."""

import asyncio
import gc
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from bidreplay.agents.checkpointing import CheckpointingConsumer
from bidreplay.agents.context import WorkerContext
from bidreplay.agents.status import StatusPublisher
from bidreplay.replay.transport.async_producer import AsyncProducer

_CHECKPOINT_INTERVAL_SECONDS = 2
_GARBAGE_COLLECTION_INTERVAL_SECONDS = 30
"""Python collects by the number of objects, but a few objects in a reference cycle can hold large Arrow buffers."""
_SHUTDOWN_TIMEOUT_SECONDS = 5
"""The time for the last checkpoints, and then again for closing the clients."""
_EXIT_STATUS_TIMEOUT_SECONDS = 1


async def run_consumers(
    context: WorkerContext,
    consumers: Sequence[CheckpointingConsumer[Any]],
    status_publisher: StatusPublisher,
    on_ready: Callable[[], None],
) -> BaseException | None:
    """Run `consumers` until SIGTERM, SIGINT or a failure, and call `on_ready` once all have joined their groups.

    Returns:
        The error that stopped the worker, or None after a signal.
    """
    stop_requested = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_requested.set)
    started_clients: list[AsyncProducer | CheckpointingConsumer[Any]] = []

    async def start_consumers() -> None:
        started_clients.append(context.producer)
        await context.producer.start()
        for consumer in consumers:
            started_clients.append(consumer)
            context.start_periodic_task(
                consumer.save_throttled_checkpoints, _CHECKPOINT_INTERVAL_SECONDS, after=consumer.ready
            )
            await consumer.start()
        for consumer in consumers:
            await consumer.ready.wait()
        context.start_task(status_publisher.publish_periodically())
        context.start_task(_collect_garbage_periodically())
        on_ready()

    context.start_task(start_consumers())
    stop_conditions: list[asyncio.Future[Any]] = [context.failure, asyncio.create_task(stop_requested.wait())]
    await asyncio.wait(stop_conditions, return_when=asyncio.FIRST_COMPLETED)
    failure = context.failure.result() if context.has_failed else None
    # Shutdown errors are harmless: the next owner of a partition repeats the work since its last checkpoint.
    with suppress(Exception):
        async with asyncio.timeout(_SHUTDOWN_TIMEOUT_SECONDS):
            for consumer in consumers:
                await consumer.save_checkpoints()
    context.cancel_tasks()
    with suppress(Exception):
        async with asyncio.timeout(_EXIT_STATUS_TIMEOUT_SECONDS):
            await status_publisher.publish_exit(failure)
    deadline = asyncio.get_running_loop().time() + _SHUTDOWN_TIMEOUT_SECONDS
    for client in reversed(started_clients):
        # A timeout interrupts only one call, and without a broker every client can block.
        with suppress(Exception):
            async with asyncio.timeout_at(deadline):
                await client.stop()
    return failure


async def _collect_garbage_periodically() -> None:
    while True:
        await asyncio.sleep(_GARBAGE_COLLECTION_INTERVAL_SECONDS)
        gc.collect()
