"""The `report` command: renders the HTML report of a finished run."""

from pathlib import Path

from bidreplay.replay.output.atomic import StrPath
from bidreplay.replay.output.run_directory import read_run_metrics, write_report


def report(run: StrPath) -> Path:
    """Render a finished run's `report.html` again from its stored metrics.

    Args:
        run: The run directory.

    Returns:
        The path of the report.
    """
    run_directory = Path(run)
    return write_report(run_directory, read_run_metrics(run_directory))
