"""The `analyze` command: reads the result of an A/B test of floors."""

import json
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path

from bidreplay.engine.core.columns import HOUR_COLUMN
from bidreplay.engine.core.progress import Progress, ignore_progress
from bidreplay.engine.errors import InputError
from bidreplay.engine.floor_tests.analysis import analyze_test
from bidreplay.engine.floor_tests.split import check_split, get_expected_shares
from bidreplay.engine.floors.prebid.targets import get_export_target
from bidreplay.replay.arm_log_reader import read_logged_test
from bidreplay.replay.experiment_loader import ExperimentSource, load_experiment
from bidreplay.replay.floors_files import load_rule_sets
from bidreplay.replay.ingest.log import LogReader, LogSource
from bidreplay.replay.output.atomic import StrPath, create_output_directory
from bidreplay.report.floor_tests.page import render_test_page
from bidreplay.report.floor_tests.results import AnalysisResult


def analyze(
    logs: LogSource,
    experiment: ExperimentSource = None,
    *,
    control: str | None = None,
    floors: StrPath | None = None,
    out: StrPath | None = None,
    by: Sequence[str] = (),
    progress: Progress = ignore_progress,
) -> AnalysisResult:
    """Compare each arm of a floor test with the control. The intervals stay valid however often this is called.

    Args:
        logs: The log of the test so far.
        experiment: The column mapping. Its policies are ignored.
        control: The control's arm. The default is "control", or else "skipped", or else the only arm without floors.
        floors: The deployed floors file, against whose weights the split is checked.
        out: A directory to create, with `analysis.json` and `report.html`. By default nothing is written.
        by: Columns or expressions by which to break the lift down, in addition to the day and the Prebid fields.
        progress: Receives progress updates.

    Returns:
        The content of `analysis.json`.
    """
    loaded_experiment = load_experiment(experiment).with_breakdowns(by).with_floors_only({})
    deployments = [] if floors is None else [get_expected_shares(load_rule_sets(floors, loaded_experiment.log))]
    reader = LogReader.open(logs, loaded_experiment)
    if "arm" not in reader.schema.roles:
        raise InputError(
            f"{reader.paths[0]} has no arms. In an experiment file, name the column of the test groups with "
            '[log.columns] arm = "COLUMN".'
        )
    with nullcontext() if out is None else create_output_directory(Path(out)) as staging_directory:
        test = read_logged_test(reader, get_export_target("prebid-server"), None, progress)
        log = test.log
        if deployments and not deployments[0].keys() & set(log.arm_names):
            raise InputError(f"no request of the log is in a model group of {floors}. Pass the file that was deployed.")
        if HOUR_COLUMN in loaded_experiment.report.by and HOUR_COLUMN not in log.breakdowns:
            log = replace(log, breakdowns={**log.breakdowns, "hour (UTC)": log.hours_of_day})
        progress("Analyzing", 0, 1)
        analysis = analyze_test(log, control, check_split(log, deployments))
        progress("Analyzing", 1, 1)
        result = AnalysisResult(
            **analysis, events=asdict(test.counts), currency=test.currency, has_fallback=test.has_fallback
        )
        if staging_directory is not None:
            (staging_directory / "analysis.json").write_text(json.dumps(result, indent=2), "utf-8")
            (staging_directory / "report.html").write_text(render_test_page(result), "utf-8")
    return result
