"""Runs the stages of a pipeline on threads. Arrow, NumPy and TensorFlow release the GIL while they compute."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice, repeat

_MAX_THREAD_COUNT = 32
"""Each thread holds a block of a log, so this bounds the memory of a stage."""


def get_thread_count() -> int:
    """Return the number of threads of a parallel stage: one for each core that this process may use."""
    return min(os.process_cpu_count() or 1, _MAX_THREAD_COUNT)


def map_parallel[T, U](function: Callable[[T], U], items: Iterable[T], thread_count: int | None = None) -> Generator[U]:
    """Yield `function(item)` for each item in order, computing a bounded number of results in advance.

    `items` is iterated on the calling thread. If `thread_count` is 1, the calls are also made in order.
    """
    raise_mmap_threshold()
    thread_count = thread_count or get_thread_count()
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, items, buffersize=thread_count)


def prefetch[T](items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, which are iterated on another thread while the caller processes the previous one."""
    for next_items in map_parallel(lambda iterator: list(islice(iterator, 1)), repeat(iter(items)), thread_count=1):
        if not next_items:
            return
        yield next_items.pop()


@cache
def raise_mmap_threshold() -> None:
    """Make glibc reuse batch-sized blocks, by freeing one larger block.

    Otherwise each batch's memory is returned to the system and page-faulted in again, which takes a quarter of
    the time.
    """
    bytes(31 * 2**20)
