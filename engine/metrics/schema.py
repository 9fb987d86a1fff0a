"""The metrics that records, summaries and windows.parquet publish. The keys are a stored format.

Amounts are in currency units unless they are marked as a CPM. A metric that cannot be computed is None.
"""

from typing import Literal, NotRequired, TypedDict

from pydantic import NonNegativeFloat, NonNegativeInt


class Bounds(TypedDict):
    """The range of a metric that the log does not determine exactly."""

    low: float | None
    high: float | None
    """Null if the log gives no upper bound."""


class FloorEstimate(TypedDict):
    """A floor policy's results with every hidden price drawn from the price model."""

    fill: float
    revenue: float | None
    """In currency units. Null if the log has second-price sales but no second bids."""
    fill_interval: Bounds
    """The 95% interval of `fill`, which covers the noise of the draws and the uncertainty of the model."""
    revenue_interval: Bounds
    """The 95% interval of `revenue`, which covers the noise of the draws and the uncertainty of the model."""
    shared_range: float
    """The part of `revenue_interval` that is common to the policy and its baseline, and cancels between them."""
    extrapolated: float
    """The share of the sales that depends on prices which the training log never observed for similar traffic."""


class FloorMetrics(TypedDict):
    """The metrics of a floor policy. An event is covered if its floor is at most its price."""

    picp: float | None
    """The share of covered events, among those with an exact price."""
    morp: float | None
    """The median floor of the covered events, as a CPM."""
    corp: float | None
    """The product of `picp` and `morp`, as a CPM."""
    captured: float | None
    """The mean over events with an exact price of the floor if it is covered and 0 otherwise, as a CPM."""
    fill: Bounds
    """The share of all events that sell."""
    revenue: Bounds
    """In currency units."""
    shared_range: NonNegativeFloat
    """The part of the range of `revenue` that the baseline has on the same events, and that cancels in a comparison."""
    undetermined: NonNegativeInt
    """The number of events for which the log does not determine whether they sell."""
    break_even_shading: float | None
    """The minimum bid shading at which the policy earns more than the logged prices. First-price auctions only."""
    matched: NotRequired[float]
    """For a Prebid floors file, the share of events that met a rule other than the default."""
    estimate: NotRequired[FloorEstimate]
    """Present if the log hides prices and the model has a price model."""


class BidderRanges(TypedDict):
    """Ranges of a bidder's totals. Both ends are null where the total itself is."""

    expected_clicks: Bounds
    spend: Bounds
    expected_profit: Bounds
    expected_conversions: NotRequired[Bounds]


class HiddenPriceMetrics(TypedDict):
    """Describes how far a bidder's top-level metrics depend on hidden prices."""

    prices: NotRequired[Literal["exact", "estimated", "highest"]]
    """The prices behind the top-level metrics: all logged, drawn from the price model, or at their upper bounds.

    Only records of version 0.1.0 lack it. Their prices are "highest" if they have `best_case`, and otherwise "exact".
    """
    bounds: NotRequired[BidderRanges]
    """Ranges that contain the true totals whatever the hidden prices are. An adaptive bidder has none."""
    intervals: NotRequired[BidderRanges]
    """The 95% intervals of estimated totals, which cover the noise of the draws and the uncertainty of the model."""
    extrapolated: NotRequired[float]
    """The share of estimated totals that depends on bids which the training log never had for similar traffic."""


class BidderScenarioMetrics(TypedDict):
    """The metrics of a bidder under one price scenario."""

    budget: float | None
    """The budget of each window, in currency units."""
    impressions: NonNegativeInt
    impression_rate: float | None
    """The share of targeted events that were won."""
    clicks: int | None
    unknown_clicks: NonNegativeInt
    """The number of wins for which the log has no click outcome."""
    expected_clicks: float | None
    """The sum of pCTR over wins."""
    hindsight_clicks: float | None
    """The maximum expected clicks that the budget and the goal allow among targeted events, at the same prices."""
    spend: float
    """In currency units."""
    revenue: float | None
    """The value of the clicks or conversions, in currency units. A win with an unknown outcome counts as expected."""
    profit: float | None
    """`revenue` minus `spend`."""
    expected_profit: float | None
    """The value of `expected_clicks` or `expected_conversions` minus `spend`."""
    undetermined: NonNegativeInt
    """The number of bids that lie inside the event's price interval."""
    budget_used: float | None
    """The share of the budget that was spent, from 0 to 1."""
    early_stop_rate: float | None
    """The share of windows in which the remaining budget could not pay for a win, from 0 to 1."""
    ran_out_at: float | None
    """The mean fraction of a window that had elapsed at its early stop, over the windows with one, from 0 to 1."""
    conversions: NotRequired[int | None]
    """The known conversions of the wins. This and the next four keys are present if there are conversions or pCVR."""
    expected_conversions: NotRequired[float | None]
    """The sum of pCTR times pCVR over wins."""
    hindsight_conversions: NotRequired[float | None]
    """Replaces `hindsight_clicks` for a bidder that buys conversions."""
    cpa: NotRequired[float | None]
    """`spend` divided by `conversions`."""
    expected_cpa: NotRequired[float | None]
    """`spend` divided by `expected_conversions`."""


class BidderMetrics(BidderScenarioMetrics, HiddenPriceMetrics):
    """The metrics of a bidder in one window."""

    worst_case: NotRequired[BidderScenarioMetrics]
    """The bidder's metrics with every hidden price at its highest. Absent while every targeted price is exact."""
    best_case: NotRequired[BidderScenarioMetrics]
    """The bidder's metrics with every hidden price at its lowest. The two scenarios are not bounds."""


class WindowMeans(TypedDict):
    """A bidder's means over full windows."""

    impressions: float | None
    clicks: float | None
    spend: float | None
    revenue: float | None
    profit: float | None


class CumulativeBidderScenarioMetrics(BidderScenarioMetrics):
    """A bidder's totals under one price scenario. Statistics over windows include only full windows."""

    full_windows: NonNegativeInt
    """The number of full windows."""
    window_mean: WindowMeans
    sharpe_profit: float | None
    """The mean profit of a window divided by its standard deviation."""
    sharpe_revenue: float | None
    """The mean revenue of a window divided by its standard deviation."""
    cvar_profit: float | None
    """The mean profit of the worst 5% of windows."""


class GoalMetrics(TypedDict):
    """A campaign's cost goal."""

    key: Literal["max_cpa", "max_cpc", "min_roas"]
    limit: float
    expected: float | None
    """The expected CPA, CPC or ROAS of the wins."""


class FlightMetrics(TypedDict):
    """A campaign's flight. A portfolio has one if all its campaigns do, which spans theirs."""

    start: str
    """The first instant, as an ISO 8601 time in UTC."""
    end: str
    """The first instant after the flight."""
    events: NonNegativeInt
    """The number of targeted events within the flight."""
    budget: float | None
    """The lifetime budget, in currency units."""
    budget_used: float | None
    """The share of the lifetime budget that was spent, from 0 to 1."""


class FrequencyCapMetrics(TypedDict):
    """A campaign's frequency cap."""

    key: str
    impressions: NonNegativeInt
    period_seconds: int | None
    """Null if the cap holds for the whole run."""
    overflow: NonNegativeInt
    """The number of events at which a bid was withheld, because no more impressions could be counted."""


class ConstraintMetrics(TypedDict, total=False):
    """The constraints that a campaign has."""

    action: Literal["conversions"]
    """Present if the bidder buys conversions, and not clicks."""
    portfolio: str
    goal: GoalMetrics
    flight: FlightMetrics
    frequency_cap: FrequencyCapMetrics


class CumulativeBidderMetrics(CumulativeBidderScenarioMetrics, HiddenPriceMetrics, ConstraintMetrics):
    """The totals of a bidder."""

    tuned: dict[str, float]
    """The parameters that tuning selected, by name."""
    worst_case: NotRequired[CumulativeBidderScenarioMetrics]
    """The bidder's totals with every hidden price at its highest. Absent while every targeted price is exact."""
    best_case: NotRequired[CumulativeBidderScenarioMetrics]
    """The bidder's totals with every hidden price at its lowest. The two scenarios are not bounds."""


class CalibrationBin(TypedDict):
    """Predicted and actual clicks of the logged impressions in one pCTR bin. There are two bins per power of 2."""

    shown: NonNegativeInt
    """The number of impressions."""
    predicted: float
    """The sum of the impressions' pCTR."""
    actual: NonNegativeInt
    """The number of clicks on the impressions."""


class Diagnostics(TypedDict):
    """Indicators of how well the log and the model support a run's metrics."""

    exact_share: float | None
    """The share of events with an exact price."""
    unsold_share: float | None
    """The share of events that were logged as unsold."""
    unseen: dict[str, float]
    """For each feature, the share of events whose value is not in the model's vocabulary."""
    clicks: list[CalibrationBin]
    """The calibration of the click model, in ascending order of pCTR."""
