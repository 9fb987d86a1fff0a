"""Bid formulas, against reference values, numerical optimization and numerical integration."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from bidreplay.engine.bidders import formulas, gaussian
from bidreplay.engine.bidders.ortb import compute_ortb_bids
from bidreplay.engine.bidders.rmp import compute_risk_adjusted_bids

AUCTIONS = ["first-price", "second-price"]


@pytest.mark.parametrize(
    ("value", "multiplier", "aversion", "event_budget", "expected_profit_bid", "expected_revenue_bid"),
    [
        (70, 2, 0.1, 38.12, 56.9274412483, 73.6797940292),
        (4325, 2, 0.3, 38.12, 63.6673001839, 63.716734146),
        (70, 0.5, 0.01, 2.38, 69.5098521987, 497.239307495),
        (5, 50, 0.3, 9.53, 2.24508466572, 3.36521724414),
        (70, 1e6, 1e-6, 38.12, 35.0003608459, 70.0002183784),
    ],
)
def test_risk_averse_bids_match_reference_values(
    value, multiplier, aversion, event_budget, expected_profit_bid, expected_revenue_bid
):
    arguments = np.array([value], float), np.log(multiplier), aversion, event_budget
    assert formulas.compute_averse_profit_bids(*arguments) == pytest.approx(expected_profit_bid, rel=1e-10)
    assert formulas.compute_averse_revenue_bids(*arguments) == pytest.approx(expected_revenue_bid, rel=1e-10)


@given(
    log_multiplier=st.floats(-80, 80),
    increment=st.floats(0.01, 5),
    aversion=st.floats(-9, 3).map(lambda exponent: 10**exponent),
    event_budget=st.floats(-3, 4).map(lambda exponent: 10**exponent),
)
def test_bids_are_finite_increase_with_value_and_decrease_with_multiplier(
    log_multiplier, increment, aversion, event_budget
):
    values = np.append(0, np.geomspace(1e-6, 1e9, 60))
    cases = [
        (formulas.compute_neutral_profit_bids, log_multiplier),
        (formulas.compute_neutral_revenue_bids, log_multiplier),
        (partial(compute_ortb_bids, median_price=event_budget, form=1), log_multiplier),
        (partial(compute_ortb_bids, median_price=event_budget, form=2), log_multiplier),
    ]
    for formula in (formulas.compute_averse_profit_bids, formulas.compute_averse_revenue_bids):
        compute_bids = partial(formula, aversion=aversion, event_budget=event_budget)
        # Tuning searches for the log multiplier around aversion * event_budget.
        cases += [(compute_bids, log_multiplier), (compute_bids, log_multiplier + aversion * event_budget)]

    for compute_bids, case_log_multiplier in cases:
        bids = compute_bids(values, case_log_multiplier)
        tolerance = 1e-6 + 1e-9 * bids
        assert np.isfinite(bids).all()
        assert bids[0] == 0
        assert (np.diff(bids) >= -tolerance[1:]).all()
        assert (compute_bids(values, case_log_multiplier + increment) <= bids + tolerance).all()


@pytest.mark.parametrize("form", [1, 2])
def test_ortb_bid_maximizes_its_lagrangian(form):
    value, multiplier, median_price = 300.0, 2, 40
    candidate_bids = np.linspace(0, 200, 200_001)
    win_rates = candidate_bids**form / (median_price**form + candidate_bids**form)
    expected_bid = candidate_bids[((value - multiplier * candidate_bids) * win_rates).argmax()]
    bids = compute_ortb_bids(np.array([value]), np.log(multiplier), median_price, form)
    assert bids == pytest.approx(expected_bid, abs=0.002)


@pytest.mark.parametrize("auction", AUCTIONS)
@pytest.mark.parametrize("bid", [10.0, 150.0])
def test_gaussian_spend_matches_numerical_integration(auction, bid):
    mean, deviation, aversion = 69.0, 53.0, 0.05
    prices, price_step = np.linspace(-600, 700, 1_300_001, retstep=True)
    probabilities = norm.pdf(prices, mean, deviation) * price_step
    costs = np.where(prices <= bid, bid if auction == "first-price" else prices, 0)
    arguments = np.array([bid]), np.array([mean]), np.array([deviation])

    spend = gaussian.compute_expected_spend(*arguments, auction=auction)
    assert spend == pytest.approx(probabilities @ costs, rel=1e-3)
    log_mgf = gaussian.compute_log_spend_mgf(*arguments, aversion=aversion, auction=auction)
    assert log_mgf == pytest.approx(np.log(probabilities @ np.exp(aversion * costs)), rel=1e-3)


def test_gaussian_spend_is_negative_for_low_bid_because_prices_are_not_truncated_at_zero():
    assert gaussian.compute_expected_spend(10, 69, 53, auction="second-price") == pytest.approx(-2.21, abs=0.005)


@pytest.mark.parametrize("auction", AUCTIONS)
@pytest.mark.parametrize("aversion", [0, 0.2, 0.5])
def test_rmp_bid_matches_enumeration(auction, aversion):
    prices = np.arange(1.0, 101)
    mean_value, value_deviation = 60.5, 20.0
    equally_likely_values = (mean_value - value_deviation, mean_value + value_deviation)

    def compute_objective(bid):
        costs = bid if auction == "first-price" else prices
        profits = np.array([(value - costs) * (prices <= bid) for value in equally_likely_values])
        return profits.mean() - aversion * profits.std()

    bids = compute_risk_adjusted_bids(np.array([mean_value]), np.array([value_deviation]), prices, aversion, auction)
    assert bids == max([0, *prices], key=compute_objective)
