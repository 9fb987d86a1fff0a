"""Terminal output. Progress goes to standard error, and results go to standard output."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as rich_progress
from rich.console import Console, RenderableType

from bidreplay.engine.core.progress import Progress
from bidreplay.report.summary import Summary
from bidreplay.report.terminal.summary import render_summary

_REDIRECTED_OUTPUT_WIDTH = 160


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yield a callback that draws progress bars on a terminal, and otherwise prints a line as each task starts."""
    console = Console(stderr=True)
    columns = (
        rich_progress.TextColumn("{task.description}", markup=False),
        rich_progress.BarColumn(),
        rich_progress.TaskProgressColumn(),
        rich_progress.TimeElapsedColumn(),
    )
    task_ids: dict[str, rich_progress.TaskID] = {}
    with rich_progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as display:

        def update_task(task_name: str, completed: float, total: float) -> None:
            if task_name not in task_ids:
                task_ids[task_name] = display.add_task(task_name)
                if not console.is_terminal:
                    console.out(f"{task_name}...", highlight=False)
            display.update(task_ids[task_name], completed=completed, total=total)

        yield update_task


def create_results_console() -> Console:
    """Create a console on standard output. If that is redirected, the console is wide enough for every table."""
    console = Console(highlight=False)
    return console if console.is_terminal else Console(highlight=False, width=_REDIRECTED_OUTPUT_WIDTH)


def print_view(view: RenderableType) -> None:
    create_results_console().print(view, crop=False)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_summary(summary: Summary, *, as_json: bool) -> None:
    if as_json:
        print_json(summary)
    else:
        print_view(render_summary(summary))
