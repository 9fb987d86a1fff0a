"""A state that `Decider.save_state` wrote in format version 1."""

import json
from pathlib import Path

from bidreplay import replay

STATE_PATH = Path(__file__).parent / "decider_state_1.jsonl"
BIDDER = {"policy": "column", "column": "offer", "budget": 0.01}
EXPERIMENT = {
    "auction": {"type": "second-price"},
    "bidders": {"plain": BIDDER, "capped": BIDDER | {"frequency_cap": {"key": "user", "impressions": 2}}},
}


def test_version_1_state_keeps_its_spend_impressions_and_pending_bids():
    """Both bidders won an impression of the user "u" at 3, and have a pending bid of 4 on another."""
    decider = replay.Decider(EXPERIMENT, state=STATE_PATH)
    [pending_key] = json.loads(STATE_PATH.read_text().splitlines()[1])["pending"]
    assert decider.record_outcome(pending_key, {"price": 2})
    [decision] = decider.decide({"offer": 20, "user": "u"})
    assert (decision.position, decision.bids) == (2, {"plain": 5, "capped": None})
