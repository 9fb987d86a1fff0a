"""Describes the floor test in a replayed log, and measures the buyers' response in it."""

from bidreplay.engine.auction.response import MeasuredResponse
from bidreplay.engine.core.progress import ignore_progress
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.floor_loop.log_checks import clear_invalid_days
from bidreplay.engine.floor_loop.response_fit import measure_response
from bidreplay.engine.floors.prebid.policy import PrebidFloorConfig
from bidreplay.engine.floors.prebid.targets import get_export_target
from bidreplay.engine.metrics.records import LoggedTestMetadata
from bidreplay.replay.arm_log_reader import read_logged_test
from bidreplay.replay.ingest.log import LogReader, SpooledEvents

_MAX_LISTED_ARMS = 100
TEST_NOTE = (
    "This log has the arms of a floor test. They got different requests, so a replay does not judge them: "
    "run `bidreplay analyze` on the log."
)


def describe_logged_test(reader: LogReader, events: SpooledEvents, experiment: Experiment) -> LoggedTestMetadata | None:
    """Return None unless two arms ran on the same day. Measuring the response reads the log a second time."""
    arms = events.seller_columns.arms
    if arms is None or not arms.has_test:
        return None
    tested_policies = [
        name
        for name, config in experiment.floors.items()
        if config.policy == "logged" or (isinstance(config, PrebidFloorConfig) and config.is_any_version(arms.names))
    ]
    needs_response = reader.schema.auction == "first-price" and experiment.auction.shading is None
    has_candidates = len(tested_policies) < len(experiment.floors)
    return LoggedTestMetadata(
        arms=arms.names[:_MAX_LISTED_ARMS],
        tested_policies=tested_policies,
        response=_read_response(reader)
        if needs_response and has_candidates and "won" not in reader.schema.roles
        else None,
    )


def _read_response(reader: LogReader) -> MeasuredResponse | None:
    test = read_logged_test(reader, get_export_target("prebid-server"), None, ignore_progress, include_features=False)
    log, _ = clear_invalid_days(test.log, [])
    return measure_response(log)
