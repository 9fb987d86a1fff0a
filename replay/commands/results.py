"""Opens and compares finished runs. pandas is optional, so it is imported only when a function is called."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from bidreplay.replay.output.atomic import StrPath

if TYPE_CHECKING:
    from bidreplay.replay.results.comparison import RunComparison
    from bidreplay.replay.results.run import RunTables


def open_run(run: StrPath) -> RunTables:
    """Open a finished run as pandas DataFrames. Each table is read when it is first used.

    Args:
        run: The run directory.

    Raises:
        InputError: `run` is not a finished run, is damaged, or has a newer format.
    """
    from bidreplay.replay.results.run import RunTables

    return RunTables(Path(run))


def compare_runs(first: StrPath | RunTables, second: StrPath | RunTables) -> RunComparison:
    """Compare the policies of the same name in two runs. If the runs are not on the same events, this warns.

    Args:
        first: The run directory, or the opened run, that the changes are relative to.
        second: The other run.

    Raises:
        InputError: A run cannot be opened, or the runs state different currencies.
    """
    from bidreplay.replay.results.comparison import build_comparison, describe_events
    from bidreplay.replay.results.run import RunTables

    comparison = build_comparison(*(run if isinstance(run, RunTables) else open_run(run) for run in (first, second)))
    if not comparison.has_same_events:
        warnings.warn(describe_events(comparison), stacklevel=2)
    return comparison
