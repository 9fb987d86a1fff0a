"""The error of a custom policy that fails on events, and the search for the events that cause it."""

from collections.abc import Callable, Iterator

from bidreplay.engine.core.events import Requests
from bidreplay.engine.errors import InputError


class PolicyEventError(InputError):
    """A custom policy raised an exception or returned an invalid amount for a batch of requests.

    Args:
        message: The error message for the whole batch.
        evaluate: Repeats the failed call for a subset of `requests`, with the same state.
        requests: The requests of the failed call.
        start_index: The index that `find_failures` gives to the first of `requests`.
    """

    def __init__(
        self, message: str, evaluate: Callable[[Requests], object], requests: Requests, start_index: int
    ) -> None:
        super().__init__(message)
        self._evaluate = evaluate
        self._requests = requests
        self._start_index = start_index

    def find_failures(self) -> dict[int, str]:
        """Return the error message of each request on which the policy fails, by index in ascending order.

        The result is empty if the policy fails on the batch, but on none of its requests alone.
        """
        if len(self._requests) == 1:
            return {self._start_index: str(self)}
        return dict(self._bisect_rows(0, len(self._requests)))

    def _bisect_rows(self, start: int, stop: int) -> Iterator[tuple[int, str]]:
        middle = (start + stop) // 2
        for rows in (slice(start, middle), slice(middle, stop)):
            try:
                self._evaluate(self._requests[rows])
            except InputError as error:
                if rows.stop - rows.start == 1:
                    yield self._start_index + rows.start, str(error)
                else:
                    yield from self._bisect_rows(rows.start, rows.stop)
