"""Errors that are shown to the user as a single message, without a traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(Exception):
    """The input is invalid. The message names the location, the cause and the remedy. The exit status is 2."""


class MissingModelError(InputError):
    """A policy or command requires a model, and none was given."""

    def __init__(self, subject: str) -> None:
        super().__init__(f"{subject} needs a model. Train one with `bidreplay train`, and pass it with -m.")


class ReplayFailedError(Exception):
    """The input is valid, but the cluster could not finish the replay. The exit status is 1."""


class StepRefusedError(Exception):
    """`optimize` left the deployed file as it was, because the logs are stale, partial or not split as deployed.

    The exit status is 3.
    """


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Prepend `location` to the message of any `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from None


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return a "Did you mean" sentence for the closest of `valid_names`, or an empty string if none is close."""
    matches = difflib.get_close_matches(name.lower(), list(valid_names), n=1, cutoff=0.55)
    return f' Did you mean "{matches[0]}"?' if matches else ""


def truncate_message(message: str, max_length: int) -> str:
    """Shorten `message` for a JSON record. Surrogates, which a user's exception may contain, are replaced."""
    return message[:max_length].encode(errors="replace").decode()
