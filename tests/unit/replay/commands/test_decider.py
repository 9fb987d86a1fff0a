"""`Decider` without a model: requests, late outcomes, reservations, threads and stored state."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
from helpers import read_decisions, write_rows
from sample_logs import create_bid_request

from bidreplay import replay
from bidreplay.engine import own
from bidreplay.engine.pipeline.deferred_settlement import MAX_OPEN_WINDOWS

BIDDER = {"policy": "column", "column": "offer", "budget": 0.01}
"""The budget pays for CPMs that sum to 10."""
BIDDER_KINDS = {"alone": BIDDER, "in-portfolio": BIDDER | {"portfolio": "ours"}}
HOUR = 3600
START_TIME = 1_700_000_000


class FailingBidder(own.Bidder):
    columns = ("offer",)
    uses_pctr = False

    def start(self):
        return 0

    def bids(self, events, state):
        return 1 / int(events["offer"][0])


class AdaptiveBidder(own.Bidder):
    uses_pctr = False
    step = 7

    def start(self):
        return 2.0

    def bids(self, events, state):
        return state

    def learn(self, state, feedback):
        return (
            state + 0.4 - feedback["won"].mean() + feedback["remaining_budget"][-1] - feedback["window_elapsed"][-1] / 9
        )


def create_decider(bidder=BIDDER, tables=None, **options):
    return replay.Decider({"auction": {"type": "second-price"}, "bidders": {"a": bidder}} | (tables or {}), **options)


def decide_offer(decider, offer=4, **fields):
    [decision] = decider.decide({"offer": offer, **fields})
    return decision


def decide_bids(decider, count, offer=4, **fields):
    return [decision.bids["a"] for [decision] in decider.decide_batch([{"offer": offer, **fields}] * count)]


@pytest.fixture(params=BIDDER_KINDS)
def bidder(request):
    return BIDDER_KINDS[request.param]


def test_pending_bids_reserve_the_budget(bidder):
    assert decide_bids(create_decider(bidder), 4) == [4, 4, 2, None]


def test_outcomes_in_any_order_release_reservations_and_are_charged_once(bidder):
    decider = create_decider(bidder)
    first, second, third = (decide_offer(decider) for _ in range(3))
    assert decider.record_outcome(third.key, {"price": 3})  # It would beat an uncapped bid, but not the submitted 2.
    assert decider.record_outcome(first.key, {"won": True, "price": 1})
    assert not decider.record_outcome(first.key, {"won": True, "price": 1})
    assert decider.record_outcome(second.key, {"won": False})
    assert (decider.pending_count, decide_offer(decider, 20).bids) == (0, {"a": 9})


@pytest.mark.parametrize(
    ("outcome", "expected_budget"),
    [({"won": True}, 6), ({"won": True, "price": 4.01}, 6), ({"won": False, "price": 3}, 10), ({"price": 2.5}, 7.5)],
)
def test_outcome_determines_the_charge(bidder, outcome, expected_budget):
    decider = create_decider(bidder)
    decider.record_outcome(decide_offer(decider).key, outcome)
    assert decide_offer(decider, 20).bids["a"] == expected_budget


@pytest.mark.parametrize(("missing_outcome", "expected_bid"), [("charge", 6), ("lost", 10)])
@pytest.mark.parametrize("limit", ["max_pending", "timeout"])
def test_decision_without_an_outcome_times_out(bidder, missing_outcome, expected_bid, limit):
    tables, max_pending = ({"join": {"win_timeout": "1s"}}, 9) if limit == "timeout" else ({}, 1)
    decider = create_decider(bidder, tables, missing_outcome=missing_outcome, max_pending=max_pending)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("time.time", lambda: START_TIME)
        first = decide_offer(decider)
        patch.setattr("time.time", lambda: START_TIME + 2)
        assert decide_offer(decider, 20).bids["a"] == expected_bid
    assert (decider.pending_count, decider.record_outcome(first.key, {"won": True})) == (1, False)


def test_pending_bids_count_against_a_frequency_cap_until_they_lose():
    decider = create_decider(BIDDER | {"frequency_cap": {"key": "user", "impressions": 2}})
    first, second, third = (decide_offer(decider, 1, user="u") for _ in range(3))
    assert (third.bids["a"], decide_offer(decider, 1, user="v").bids["a"]) == (None, 1)
    decider.record_outcome(first.key, {"won": True})
    decider.record_outcome(second.key, {"won": False})
    assert decide_bids(decider, 2, offer=1, user="u") == [1, None]


def test_frequency_table_grows_when_many_pending_bids_win():
    decider = create_decider(BIDDER | {"budget": 10.0, "frequency_cap": {"key": "user", "impressions": 1}})
    requests = [{"offer": 1, "user": index} for index in range(1100)]
    for [decision] in decider.decide_batch(requests):
        decider.record_outcome(decision.key, {"price": 1})
    assert [decision.bids["a"] for [decision] in decider.decide_batch(requests[::100])] == [None] * 11


def test_pending_bids_reserve_the_slack_of_a_goal():
    # At this pCTR, the goal allows a CPM of 1. A win at 0.25 leaves a slack of 0.75.
    decider = create_decider(BIDDER | {"max_cpc": 0.1}, {"log": {"columns": {"pctr": "rate"}}})
    decider.record_outcome(decide_offer(decider, rate=0.01).key, {"price": 0.25})
    assert decide_bids(decider, 2, rate=0.01) == [1.75, 1]


def test_campaign_whose_budget_is_reserved_yields_to_another_of_its_portfolio():
    member = BIDDER_KINDS["in-portfolio"]
    decider = replay.Decider({"bidders": {"a": member, "b": member | {"column": "offer / 10"}}})
    assert [decide_offer(decider, 10).bids for _ in range(2)] == [{"a": 10, "b": None}, {"a": None, "b": 1}]


def test_late_outcome_is_charged_to_the_window_of_its_decision(bidder):
    decider = create_decider(bidder, {"window": {"duration": "1h"}})
    first = decide_offer(decider, time=START_TIME)
    decider.record_outcome(decide_offer(decider, time=START_TIME + HOUR).key, {"price": 1})
    decider.record_outcome(first.key, {"price": 3})
    assert [decide_offer(decider, 20, time=START_TIME + delay).bids["a"] for delay in (0, HOUR)] == [7, 9]


def test_wrong_clocks_neither_reset_the_current_budget_nor_grow_the_state():
    decider = create_decider(tables={"window": {"duration": "1h"}})
    decider.record_outcome(decide_offer(decider, time=START_TIME).key, {"price": 3})
    for start in range(1, 2 * MAX_OPEN_WINDOWS, 50):
        times = [START_TIME + hours * HOUR for hours in range(start, start + 50)]
        decider.decide_batch([{"time": time} for time in [*times, START_TIME]])
    assert decide_offer(decider, 20, time=START_TIME).bids["a"] == 7
    decider.save_state("state.json")
    state = json.loads(Path("state.json").read_text().splitlines()[1])
    assert len(state["engine"]["settlement"]["accounts"]["a"]) == MAX_OPEN_WINDOWS


def test_threads_share_one_budget(bidder):
    decider = create_decider(bidder)

    def win_auction(_):
        decision = decide_offer(decider, 0.25)
        decider.record_outcome(decision.key, {"won": True})
        return decision

    with ThreadPoolExecutor(8) as executor:
        decisions = list(executor.map(win_auction, range(60)))
    assert sorted(decision.position for decision in decisions) == list(range(60))
    assert sum(decision.bids["a"] or 0 for decision in decisions) == 10


def test_decider_reproduces_a_replay_with_hidden_prices_and_no_model():
    rng = random.Random(0)
    prices = [round(rng.uniform(0.5, 4), 2) for _ in range(90)]
    rows = [
        {"offer": 3, "floor": 1.5, "sold": int(price > 1.5), "price": price if price > 1.5 else None}
        for price in prices
    ]
    adaptive_bidder = {"policy": f"{__name__}:AdaptiveBidder", "budget": 0.03}
    bidders = {"a": BIDDER | {"budget": 0.03}, "b": adaptive_bidder, "c": adaptive_bidder | {"portfolio": "ours"}}
    rows = [row | {"sold": None, "price": None} if index % 9 == 8 else row for index, row in enumerate(rows)]
    experiment = {"window": {"events": 40}, "bidders": bidders}
    expected_columns = read_decisions(replay.run(write_rows("log.csv", rows), experiment)).to_pydict()
    decisions = replay.Decider(experiment).decide_batch(rows, rows)
    for name in bidders:
        assert [decision.bids[name] for [decision] in decisions] == expected_columns[f"bid:{name}"]


def test_decide_returns_a_decision_for_each_impression_of_an_openrtb_request():
    decider = replay.Decider({"floors": {"a": {"policy": "column", "column": "floor * 2"}}})
    request = create_bid_request("r", None)["request"]
    for form in (request, json.dumps(request)):
        assert [(entry.id, entry.floors["a"]) for entry in decider.decide(form)] == [("r/1", 2), ("r/2", 1)]


def test_decide_batch_returns_no_decision_for_a_filtered_request():
    decider = create_decider(tables={"log": {"where": "offer < 5"}})
    assert list(map(len, decider.decide_batch([{"offer": 9}, {"offer": 1}]))) == [0, 1]
    assert decider.decide_batch([]) == []


def test_decide_accepts_the_row_of_a_data_frame():
    frame = pd.DataFrame({"offer": [2.5], "time": pd.to_datetime(["2025-03-03"]), "floor": pd.array([None], "Float64")})
    assert create_decider().decide(dict(frame.iloc[0]))[0].bids == {"a": 2.5}


@pytest.mark.parametrize(
    ("request_value", "reason"), [({"offer": -1}, "offer is negative"), ("[]", "not a JSON"), ({"x": 1}, "none of")]
)
def test_invalid_request_fails_its_batch_and_changes_nothing(request_value, reason):
    decider = create_decider()
    with pytest.raises(replay.InputError, match=rf"requests\[1\] is invalid: .*{reason}"):
        decider.decide_batch([{"offer": 4}, request_value])
    decision = decide_offer(decider, 20)
    assert (decision.position, decision.bids["a"]) == (0, 10)


def test_failure_of_a_custom_policy_reserves_nothing():
    decider = replay.Decider({"bidders": {"a": BIDDER, "b": {"policy": f"{__name__}:FailingBidder"}}})
    with pytest.raises(replay.InputError, match="FailingBidder failed"):
        decide_offer(decider, 4.5)
    assert decide_offer(decider, 20).bids == {"a": 10, "b": 0.05}


@pytest.mark.parametrize(
    ("outcome", "message"),
    [({"cpm": 1}, 'has "price"'), ({"price": -1}, "must be a CPM"), ({"won": "yes"}, "True or"), ({"won": 1}, '"bid"')],
)
def test_invalid_outcome_leaves_the_decision_pending(outcome, message):
    decider = replay.Decider({"bidders": {"a": BIDDER, "b": BIDDER | {"max_bid": 1}}})
    with pytest.raises(replay.InputError, match=message):
        decider.record_outcome(decide_offer(decider).key, outcome)
    assert decider.pending_count == 1


def test_restored_state_keeps_reservations_and_ignores_keys_from_after_the_save(bidder):
    decider = create_decider(bidder)
    saved_key = decide_offer(decider).key
    decider.save_state("state.json")
    forgotten_key = decide_offer(decider).key
    decider = create_decider(bidder, state="state.json")
    assert decide_offer(decider, 20).bids["a"] == 6
    assert not decider.record_outcome(forgotten_key, {"won": True})
    assert decider.record_outcome(saved_key, {"price": 1})
    assert decide_offer(decider, 20).bids["a"] == 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"left":10000000', '"left":90000000', "does not match its checksum"),
        ('{"format"', "", "is damaged, or is not"),
        ('"version": 1', '"version": 2', "has format version 2"),
    ],
)
def test_damaged_state_is_refused(old, new, message):
    decider = create_decider()
    decide_offer(decider)
    decider.save_state(path := Path("state.json"))
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(replay.InputError, match=message):
        create_decider(state=path)


def test_state_of_another_experiment_is_refused():
    create_decider().save_state("state.json")
    with pytest.raises(replay.InputError, match=r"differs in bidders\.a\. "):
        create_decider(BIDDER | {"budget": 5.0}, state="state.json")


def test_save_state_does_not_replace_another_kind_of_file():
    log = write_rows("log.csv", [{"offer": 1}])
    with pytest.raises(replay.InputError, match="is not replaced"):
        create_decider().save_state(log)
    assert log.read_text() == "offer\n1\n"
