"""OpenRTB bid requests on a live topic."""

import json

from helpers import write_file
from kafka_helpers import (
    consume_json,
    create_topic,
    select_policy_metrics,
    send_records,
    wait_for_live_totals,
    wait_until_ready,
)
from sample_logs import BID_REQUESTS, PREBID_EXPERIMENT_TOML, PREBID_FLOORS, format_json_lines

from bidreplay import replay


def test_live_openrtb_matches_the_local_replay_with_one_decision_per_impression(start_worker, broker, prefix):
    write_file("floors.json", json.dumps(PREBID_FLOORS))
    log_path = write_file("log.jsonl", format_json_lines(BID_REQUESTS))
    local_summary = replay.run(log_path, write_file("experiment.toml", PREBID_EXPERIMENT_TOML))
    topic = create_topic(broker, f"{prefix}-requests")
    wait_until_ready(start_worker("--live", topic))

    send_records(broker, topic, BID_REQUESTS)

    progress, totals = wait_for_live_totals(broker, prefix, 407)
    assert progress["events"] == local_summary["events"]
    assert totals == select_policy_metrics(local_summary)
    first_decisions = [
        (decision["id"], decision["source"]["offset"], decision["floors"]["a"])
        for decision in consume_json(broker, f"{prefix}.decisions")[:3]
    ]
    assert first_decisions == [("a/1", 0, 2), ("a/2", 0, 1.5), ("b/1", 1, 2)]
