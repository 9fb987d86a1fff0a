"""The clients, caches and background tasks that the consumers of one worker share."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Thread
from typing import Any

from bidreplay.agents.plan_cache import PlanCache
from bidreplay.agents.prometheus import PrometheusCollector
from bidreplay.agents.state.snapshot_store import SnapshotStore
from bidreplay.replay.transport.async_producer import AsyncProducer
from bidreplay.replay.transport.cluster import Cluster
from bidreplay.replay.transport.topics import TopicSet

type _CallQueue = SimpleQueue[tuple[Callable[[], Any], Future[Any]]]

_MIN_BYTES_FOR_THREAD = 200_000
_IDLE_THREAD_QUEUES: list[_CallQueue] = []


async def run_inline_or_in_thread[T](function: Callable[[], T], input_bytes: int) -> T:
    """Call `function` in a thread, or in the event loop if its input is so small that GIL handoffs would dominate."""
    return function() if input_bytes < _MIN_BYTES_FOR_THREAD else await run_in_thread(function)


async def run_in_thread[T](function: Callable[[], T]) -> T:
    """Call `function` in a daemon thread. Unlike with `asyncio.to_thread`, a shutdown does not wait for the call.

    Threads are reused, because a new one takes time to start and has to page-fault its allocator's memory in.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    try:
        calls = _IDLE_THREAD_QUEUES.pop()
    except IndexError:
        calls = SimpleQueue()
        Thread(target=_run_calls, args=[calls], daemon=True).start()
    calls.put((function, future))
    return await asyncio.wrap_future(future)


def _run_calls(calls: _CallQueue) -> None:
    while True:
        _resolve_future(*calls.get())
        _IDLE_THREAD_QUEUES.append(calls)


def _resolve_future[T](function: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


class WorkerContext:
    """The shared resources of one worker. It must be created inside the event loop.

    Attributes:
        accept_gaps: Whether a live run continues after records have expired unread.
        has_settle_partition: Whether this worker currently runs the settle step.
        decisions_published: An event that is set whenever this worker has settled and published live events.
        failure: A future whose result is the first error of any task. The worker stops when it is done.
    """

    def __init__(
        self,
        plan_cache: PlanCache,
        cluster: Cluster,
        topics: TopicSet,
        prometheus: PrometheusCollector,
        *,
        accept_gaps: bool = False,
    ) -> None:
        self.accept_gaps = accept_gaps
        self.plan_cache = plan_cache
        self.cluster = cluster
        self.topics = topics
        self.prometheus = prometheus
        self.producer = AsyncProducer(cluster)
        self.snapshot_store = SnapshotStore(cluster, topics["state"], self.producer.send_ordered)
        self.has_settle_partition = False
        self.decisions_published = asyncio.Event()
        self.failure: asyncio.Future[BaseException] = asyncio.Future()
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def has_failed(self) -> bool:
        return self.failure.done()

    def report_failure(self, error: BaseException) -> None:
        """Stop the worker with `error`, unless it has already failed."""
        if not self.has_failed:
            self.failure.set_result(error)

    @contextmanager
    def capture_errors(self) -> Iterator[None]:
        """Pass any exception of the block to `report_failure`, and suppress it.

        Faust and aiokafka would only log the error of an agent or a rebalance listener, and skip its record.
        """
        try:
            yield
        except Exception as error:
            self.report_failure(error)

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run `coroutine` in the background. An exception in it stops the worker."""

        async def run_task() -> None:
            with self.capture_errors():
                await coroutine

        self._tasks.append(asyncio.create_task(run_task()))

    def start_periodic_task(
        self, function: Callable[[], Awaitable[None]], interval_seconds: float, after: asyncio.Event
    ) -> None:
        """Call `function` every `interval_seconds` in the background, once the event `after` is set."""

        async def repeat_call() -> None:
            await after.wait()
            while True:
                await asyncio.sleep(interval_seconds)
                await function()

        self.start_task(repeat_call())

    def cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
