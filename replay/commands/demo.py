"""The `demo` command: a publisher's floor loop and a buyer's replay, both on generated traffic."""

from pathlib import Path
from typing import NamedTuple

from bidreplay.engine.core.progress import Progress, ignore_progress
from bidreplay.replay.commands.optimize import optimize
from bidreplay.replay.commands.run import run
from bidreplay.replay.commands.synth import synth
from bidreplay.replay.commands.train import train
from bidreplay.replay.output.atomic import StrPath, check_output_directory
from bidreplay.report.floor_tests.results import StepResult
from bidreplay.report.summary import Summary

_DAILY_REQUEST_COUNT = 30_000
_MAX_LOOP_DAYS = 7
_REPLAY_EVENT_COUNT = 300_000
_EXPERIMENT_TOML = """\
[log]
currency = "CNY"

[window]
events = 10000

[report]
by = ["exchange", "size"]

# The first bidder is the baseline. Both are tuned on the first day.
[bidders.ortb]
policy = "ortb"
budget = "1/8"

[bidders.paced]
policy = "paced"
budget = "1/8"
"""


class DemoResult(NamedTuple):
    """The publisher's loop with its last step, and the summary of the buyer's replay."""

    loop_directory: Path
    last_step: StepResult
    summary: Summary


def demo(out: StrPath, *, progress: Progress = ignore_progress) -> Summary:
    """Run a publisher's floor loop until it proves a lift. Then train bidders on a buyer's day, and replay the next.

    Args:
        out: The directory to create. It receives the publisher's `prebid-logs/` and `loop/`, and the buyer's `logs/`,
            `experiment.toml`, `model/` and `run/`. The other commands can use them.
        progress: Receives progress updates.

    Returns:
        The content of the buyer's `run/summary.json`.
    """
    return run_demo(Path(out), progress).summary


def run_demo(output_directory: Path, progress: Progress) -> DemoResult:
    """Do the work of `demo`, and return the results of both of its parts."""
    check_output_directory(output_directory)
    loop_directory = output_directory / "loop"
    last_step = _run_floor_loop(output_directory / "prebid-logs", loop_directory, progress)
    return DemoResult(loop_directory, last_step, _compare_bidders(output_directory, progress))


def _run_floor_loop(log_directory: Path, loop_directory: Path, progress: Progress) -> StepResult:
    """Deploy each day's floors file to a simulated market. The test's intervals stay valid if it stops at a proof."""
    floors_path = None
    for day in range(1, _MAX_LOOP_DAYS + 1):
        progress("Testing floors", day - 1, _MAX_LOOP_DAYS)
        day_directory = log_directory / f"day-{day}"
        synth(day_directory, _DAILY_REQUEST_COUNT, layout="prebid", first_day=day, floors=floors_path, responsiveness=1)
        result = optimize(log_directory, out=loop_directory)
        floors_path = loop_directory / "floors.json"
        if result["step"]["is_proven"]:
            break
    progress("Testing floors", _MAX_LOOP_DAYS, _MAX_LOOP_DAYS)
    return result


def _compare_bidders(output_directory: Path, progress: Progress) -> Summary:
    training_log, replay_log = synth(
        output_directory / "logs", 2 * _REPLAY_EVENT_COUNT, days=2, layout="ipinyou", progress=progress
    )
    experiment_path = output_directory / "experiment.toml"
    experiment_path.write_text(_EXPERIMENT_TOML, "utf-8")
    model = train(training_log, experiment_path, out=output_directory / "model", progress=progress)
    return run(replay_log, experiment_path, model.path, out=output_directory / "run", progress=progress)
