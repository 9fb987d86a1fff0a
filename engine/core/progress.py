"""The callback through which long-running jobs report progress."""

from collections.abc import Callable

Progress = Callable[[str, float, float], None]
"""Called with a task's name, the amount of work completed and the total amount."""


def ignore_progress(task: str, completed: float, total: float) -> None:
    """Discard a progress report. This is the default callback."""
