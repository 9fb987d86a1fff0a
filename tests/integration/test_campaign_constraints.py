"""Flights, frequency caps, goals and portfolios, against a reference that settles one event at a time."""

import math
from collections import Counter, defaultdict
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pytest
from campaign_reference import (
    DAY_US,
    HOUR_US,
    THURSDAY_US,
    ReferenceCampaign,
    build_plan,
    create_events,
    run_steps,
    settle_portfolio,
)
from scipy.optimize import linprog

EVENT_COUNT = 500
FIRST_DAY = date(2027, 3, 4)
UTC_OFFSET_HOURS = {"UTC": 0, "Asia/Tokyo": 9, "America/New_York": -5}


def create_random_campaign(rng, index, bids, pctr, pcvr):
    """Return a bidder's table with a random choice of constraints, and its reference."""
    table = {"policy": "column", "column": f"bid{index}", "when_short": str(rng.choice(["stop", "cap"]))}
    reference = ReferenceCampaign([None if bid < 0 else bid for bid in bids.tolist()], when_short=table["when_short"])
    if rng.random() < 0.7:
        reference.window_budget = int(rng.integers(5, 80)) * 10**6
        table["budget"] = reference.window_budget / 1e9
    if rng.random() < 0.6:
        first_day, day_count = int(rng.integers(0, 3)), int(rng.integers(1, 4))
        timezone = str(rng.choice(list(UTC_OFFSET_HOURS)))
        start = THURSDAY_US + first_day * DAY_US - UTC_OFFSET_HOURS[timezone] * HOUR_US
        reference.flight = start, start + day_count * DAY_US
        reference.flight_budget = int(rng.integers(10, 120)) * 10**6
        table["flight"] = {
            "start": FIRST_DAY + timedelta(first_day),
            "end": (FIRST_DAY + timedelta(first_day + day_count - 1)).isoformat(),
            "budget": reference.flight_budget / 1e9,
            "timezone": timezone,
        }
    if rng.random() < 0.7:
        reference.max_impressions = int(rng.integers(1, 4))
        table["frequency_cap"] = {"key": "user", "impressions": reference.max_impressions}
        if hours := int(rng.choice([0, 5, 24])):
            reference.period = hours * HOUR_US
            table["frequency_cap"]["period"] = f"{hours}h"
    match int(rng.integers(5)):
        case 0:
            table["max_cpa"], reference.allowances = 0.125, [int(units * 125e6) for units in pctr * pcvr]
        case 1:
            table["max_cpc"], reference.allowances = 0.03125, [int(units * 31.25e6) for units in pctr]
        case 2:
            table |= {"min_roas": 2.0, "value_per_conversion": 0.25}
            reference.allowances = [int(units * 125e6) for units in pctr * pcvr]
    return table, reference


@pytest.mark.parametrize("seed", range(36))
def test_static_campaigns_match_reference_at_any_batch_size_and_after_recovery(seed):
    rng = np.random.default_rng(seed)
    auction = ("first-price", "second-price")[seed % 2]
    window_kind = ("count", "time", "live")[seed // 2 % 3]
    times = THURSDAY_US + np.sort(rng.integers(0, 5 * 24, EVENT_COUNT)) * HOUR_US
    columns = {}
    if window_kind == "live":  # Events are out of order, and some are late.
        times = times + rng.integers(-3, 4, EVENT_COUNT) * HOUR_US
        columns["late"] = rng.random(EVENT_COUNT) < 0.05
    windows = (np.arange(EVENT_COUNT) // 90 if window_kind == "count" else times // DAY_US).tolist()
    windows = [
        None if is_late else window
        for window, is_late in zip(windows, columns.get("late", [0] * EVENT_COUNT), strict=True)
    ]
    prices = rng.integers(0, 12, EVENT_COUNT) * 250_000
    users = [f"user {index}" if index else None for index in rng.integers(0, 25, EVENT_COUNT)]
    # The rates are exact in binary, so that the reference rounds allowances as the engine does.
    pctr, pcvr = rng.integers(0, 8, EVENT_COUNT) / 64, rng.integers(1, 4, EVENT_COUNT) / 8

    tables, references = {}, {}
    for index in range(5):
        bids = np.where(rng.random(EVENT_COUNT) < 0.3, -1, rng.integers(0, 8, EVENT_COUNT) * 500_000)
        columns[f"amount_bid{index}"] = bids
        tables[f"c{index}"], references[f"c{index}"] = create_random_campaign(rng, index, bids, pctr, pcvr)
    member_names = list(tables)[:4]
    for name in member_names:
        tables[name]["portfolio"] = "ours"
    for names in member_names, ["c4"]:
        settle_portfolio([references[name] for name in names], times.tolist(), windows, users, prices.tolist(), auction)

    rows = create_events(prices, times, pctr=pctr, pcvr=pcvr, text_user=pa.array(users), **columns)
    window = {"events": 90} if window_kind == "count" else {"duration": "1d"}
    plan = build_plan({"auction": {"type": auction}, "window": window, "bidders": tables}, rows)
    results = run_steps(plan, rows)
    for name, reference in references.items():
        assert results.bids[name] == reference.submitted_bids
        assert results.costs[name] == reference.costs
        totals = results.get_totals(name)
        assert totals["spend"] == sum(reference.costs.values()) / 1e9
        assert totals["expected_conversions"] == pytest.approx(sum((pctr * pcvr)[list(reference.costs)]))
        [detail] = results.list_records("detail", name)
        assert sum(detail["blocks"]["impressions"]) == len(reference.costs)
        assert sum(row["spend"] for row in detail["segments"]["hour"]) == pytest.approx(totals["spend"])
        stop_rates = [record["figures"]["early_stop_rate"] for record in results.list_records("window", name)]
        assert sum(stop_rates) == len(reference.exhausted_windows)
    win_count = sum(len(references[name].costs) for name in member_names)
    assert results.get_totals("ours", "portfolios")["impressions"] == win_count > 0
    assert run_steps(plan, rows, rng.integers(1, EVENT_COUNT, 4).tolist(), restore_state=True) == results


def create_market(seed, event_count, day_count, first_day=0):
    """Return events whose traffic peaks in the evening, and whose prices rise with their value."""
    rng = np.random.default_rng(seed)
    hours = 24 * (first_day + rng.integers(0, day_count, event_count)) + 24 * rng.beta(1.6, 1.2, event_count)
    pctr, pcvr = rng.beta(2, 30, event_count), rng.beta(2, 8, event_count)
    prices = (1e6 * (pctr / pctr.mean()) ** 0.3 * rng.lognormal(0, 0.8, event_count)).astype(np.int64)
    return create_events(
        prices,
        THURSDAY_US + np.sort(hours * HOUR_US).astype(np.int64),
        pctr=pctr,
        pcvr=pcvr,
        text_user=pa.array(rng.integers(0, 300, event_count).astype(str)),
        where_mobile=rng.random(event_count) < 0.5,
    )


@pytest.mark.parametrize("seed", range(4))
def test_paced_portfolio_holds_every_constraint_at_any_batch_size(seed):
    rng = np.random.default_rng(seed)
    rows = create_market(seed, 6000, day_count=6)
    tables = {
        f"c{index}": {
            "objective": "conversions",
            "portfolio": "ours",
            "shade": False,
            "budget": float(rng.uniform(0.02, 0.08)),
            "max_cpa": float(rng.uniform(0.04, 0.06)),
            "flight": {"start": "2027-03-05", "end": "2027-03-08", "budget": float(rng.uniform(0.05, 0.3))},
            "frequency_cap": {"key": "user", "impressions": 1 + index % 2, "period": "1d"},
            **({"where": "mobile"} if index % 3 == 0 else {}),
        }
        for index in range(6)
    }
    window = {"duration": "1d"} if seed % 2 else {"events": 1000}
    auction = {"type": "first-price" if seed == 3 else "second-price"}
    plan = build_plan({"auction": auction, "window": window, "bidders": tables}, rows, create_market(99, 3000, 3, -3))
    results = run_steps(plan, rows)

    times, users = rows["time"].to_numpy(), rows["text:user"].to_pylist()
    values = rows["pctr"].to_numpy() * rows["pcvr"].to_numpy()
    assert max(Counter(position for bids in results.bids.values() for position in bids).values()) == 1
    for name, table in tables.items():
        costs = results.costs[name]
        assert 0 < sum(costs.values()) <= table["flight"]["budget"] * 1e9
        positions_by_window, times_by_user = defaultdict(list), defaultdict(list)
        for position in costs:
            assert THURSDAY_US + DAY_US <= times[position] < THURSDAY_US + 5 * DAY_US
            positions_by_window[times[position] // DAY_US if seed % 2 else position // 1000].append(position)
            times_by_user[users[position]].append(times[position])
        for positions in positions_by_window.values():
            spend = sum(costs[position] for position in positions) / 1e9
            assert spend <= min(table["budget"], table["max_cpa"] * math.fsum(values[positions])) + 1e-9
        limit = table["frequency_cap"]["impressions"]
        for user_times in times_by_user.values():
            assert all(
                later - earlier >= DAY_US for earlier, later in zip(user_times, user_times[limit:], strict=False)
            )
    assert run_steps(plan, rows, rng.integers(1, len(rows), 8).tolist(), restore_state=True) == results


@pytest.mark.parametrize("max_slot_count", [2**24, 2**10], ids=["growing", "full"])
def test_frequency_table_evicts_expired_impressions_and_never_exceeds_a_cap(monkeypatch, max_slot_count):
    monkeypatch.setattr("bidreplay.engine.bidders.frequency.MAX_SLOT_COUNT", max_slot_count)
    rng = np.random.default_rng(0)
    times = THURSDAY_US + np.arange(12_000) * 60 * 10**6
    times[5000] += 300 * DAY_US  # One wrong clock must not evict the impressions of other users.
    users = rng.integers(0, 1500, len(times)).astype(str).tolist()
    prices = np.ones(len(times), np.int64)
    rows = create_events(prices, times, text_user=pa.array(users), amount_bid=prices)
    table = {"policy": "column", "column": "bid", "frequency_cap": {"key": "user", "impressions": 2, "period": "1d"}}
    plan = build_plan({"bidders": {"a": table}}, rows)
    results = run_steps(plan, rows)
    assert run_steps(plan, rows, range(0, len(times), 1700), restore_state=True) == results

    # The reference is offered only the engine's wins if the table overflows, and must then accept them all.
    has_overflow = results.get_totals("a")["frequency_cap"]["overflow"] > 0
    assert has_overflow == (max_slot_count == 2**10)
    bids = [None if has_overflow and position not in results.costs["a"] else 1 for position in range(len(times))]
    reference = ReferenceCampaign(bids, max_impressions=2, period=DAY_US)
    settle_portfolio([reference], times.tolist(), [0] * len(times), users, prices.tolist(), "second-price")
    assert results.costs["a"] == reference.costs
    assert max(reference.costs) > 10_000


@pytest.mark.parametrize(
    ("goal", "flight_budget"),
    [({"max_cpa": 0.03}, None), ({"max_cpa": 0.3}, None), ({"max_cpc": 0.005}, None), ({"max_cpa": 0.04}, 0.15)],
    ids=["cap-binds", "budget-binds", "cap-on-clicks", "flight"],
)
def test_hindsight_matches_linear_program_under_budget_and_goal(goal, flight_budget):
    rows = create_market(0, 900, day_count=3)
    table = {"policy": "linear", "value_per_conversion": 0.01, "budget": 0.08, **goal}
    if flight_budget:
        table["flight"] = {"start": "2027-03-04", "end": "2027-03-06", "budget": flight_budget}
    totals = run_steps(build_plan({"window": {"events": 300}, "bidders": {"a": table}}, rows), rows).get_totals("a")

    costs, clicks = rows["low"].to_numpy() / 1e9, rows["pctr"].to_numpy()
    conversions = clicks * rows["pcvr"].to_numpy()
    allowances = goal.get("max_cpa", 0) * conversions + goal.get("max_cpc", 0) * clicks
    windows = np.arange(900) // 300 == np.arange(3)[:, None]
    constraints = np.vstack([windows * costs, windows * (costs - allowances), costs])
    optimum = linprog(-conversions, constraints, [*[0.08] * 3, *[0] * 3, flight_budget or 1], bounds=(0, 1))
    assert totals["hindsight_conversions"] == pytest.approx(-optimum.fun, rel=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"budget": 1.0, "max_cpa": 1.0},
        {"max_cpa": 0.05},
        {"budget": 5.0, "max_cpc": 0.008, "objective": "conversions"},
        {"min_roas": 2.0, "value_per_conversion": 0.08},
    ],
    ids=["budget-binds", "cpa-binds", "cpc-binds", "roas-binds"],
)
def test_paced_bidder_approaches_hindsight_under_budget_and_goal(settings):
    rows = create_market(5, 20_000, day_count=2)
    plan = build_plan({"bidders": {"a": settings}}, rows, create_market(6, 5000, 1, -1))
    totals = run_steps(plan, rows).get_totals("a")
    assert totals["expected_conversions"] >= 0.98 * totals["hindsight_conversions"]


def test_paced_portfolio_with_equal_campaigns_spends_every_budget_and_approaches_pooled_hindsight():
    rows = create_market(5, 20_000, day_count=2)
    tables = {
        f"c{index}": {"objective": "conversions", "budget": 0.1 + index / 50, "portfolio": "p"} for index in range(10)
    }
    results = run_steps(build_plan({"bidders": tables}, rows, create_market(6, 5000, 1, -1)), rows)
    assert min(results.get_totals(name)["budget_used"] for name in tables) > 0.97
    totals = results.get_totals("p", "portfolios")
    assert totals["expected_conversions"] >= 0.98 * totals["hindsight_conversions"]


@pytest.mark.parametrize("auction", ["first-price", "second-price"])
def test_bounds_of_conversions_contain_truth_and_are_withheld_under_sequential_constraints(auction):
    rows = create_market(1, 1500, day_count=3)
    rng = np.random.default_rng(1)
    prices = rows["low"].to_numpy()
    margins = rng.integers(0, 400_000, (2, len(rows))) * (rng.random(len(rows)) < 0.5) * (np.arange(len(rows)) > 200)
    hidden_rows = rows.drop_columns(["low", "high"])
    hidden_rows = hidden_rows.append_column("low", pa.array(np.maximum(prices - margins[0], 0)))
    hidden_rows = hidden_rows.append_column("high", pa.array(prices + margins[1]))
    static = {"policy": "linear", "value_per_conversion": 0.06, "budget": 0.12}
    dates = {"start": "2027-03-04", "end": "2027-03-05"}
    sequential = {
        "goal": static | {"max_cpa": 0.03},
        "flight": static | {"flight": dates | {"budget": 0.2}},
        "cap": static | {"frequency_cap": {"key": "user", "impressions": 1}},
        "member": static | {"portfolio": "ours"},
    }
    tables = {"static": static, "dated": static | {"flight": dates}, **sequential}
    plan = build_plan({"auction": {"type": auction}, "window": {"duration": "1d"}, "bidders": tables}, rows)
    truth, results = run_steps(plan, rows), run_steps(plan, hidden_rows)

    for name in ("static", "dated"):
        for key, bounds in results.get_totals(name)["bounds"].items():
            assert bounds["low"] < truth.get_totals(name)[key] <= bounds["high"]
    for totals in [*map(results.get_totals, sequential), results.get_totals("ours", "portfolios")]:
        assert ("bounds" in totals, totals["prices"]) == (False, "highest")
    assert run_steps(plan, hidden_rows, [150, 700, 701], restore_state=True) == results
