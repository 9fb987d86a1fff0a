"""Markets whose buyers respond to floors, and a harness that runs the floor loop against them in memory.

`SecondMarket` shares no code with the product's simulator, and its buyers behave in other ways.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from bidreplay.engine.experiment.guardrails import OptimizeConfig
from bidreplay.engine.floor_loop.control import NO_FLOORS
from bidreplay.engine.floor_loop.step import plan_step
from bidreplay.engine.floor_tests.arm_log import ArmLog, Categories
from bidreplay.engine.floors.prebid.rule_selection import RuleLimits
from bidreplay.replay.synthetic.header_bidding import HeaderBiddingMarket

FIELDS = ["adUnitCode", "domain", "mediaType"]
LIMITS = RuleLimits(max_rules=100, max_bytes=30_000)
DAY_US = 86_400 * 10**6
FIRST_DAY = 20_000


@dataclass
class MarketDay:
    """A day's requests. `clear(floors)` returns each one's price, highest rejected bid and fallback as CPMs."""

    attributes: dict
    auction_indices: np.ndarray
    group_draws: np.ndarray
    clear: object

    def match_floors(self, rules):
        return rules.match_columns([self.attributes[field] for field in rules.fields], len(self.group_draws)).floors

    def compute_results(self, floors):
        """Return each request's revenue, and whether it sold."""
        prices, _, fallbacks = self.clear(floors)
        return np.where(prices > 0, prices, fallbacks), prices > 0

    def measure_rules(self, rules, control=NO_FLOORS):
        """Return the true lift and fill loss of `rules` against `control`."""
        (revenues, is_sold), (base_revenues, base_is_sold) = (
            self.compute_results(self.match_floors(rule_set)) for rule_set in (rules, control)
        )
        return revenues.sum() / base_revenues.sum() - 1, 1 - is_sold.sum() / base_is_sold.sum()


@dataclass(frozen=True)
class ProductMarket:
    """The market of `synth --layout prebid`."""

    seed: int
    responsiveness: float

    def draw_day(self, day_index, request_count):
        requests = HeaderBiddingMarket(self.seed, self.responsiveness).draw_requests(day_index, 0, request_count)

        def clear(floors):
            results = requests.clear_auctions(floors)
            return results.prices, (results.bids * ~requests.is_late).max(axis=1), requests.fallbacks

        return MarketDay(requests.attributes, requests.auction_indices, requests.group_draws, clear)


@dataclass(frozen=True)
class SecondMarket:
    """Has heavy-tailed values, bids in whole cents, a rising price level, and no record of rejected bids.

    Only some sites have responsive buyers. Such a buyer outbids a floor by a margin, and adds a fifth to a bid that is
    less than twice the floor. A few other buyers skip every request that has a high floor.
    """

    seed: int
    responsiveness: float
    fallback_ratio: float = 0.0

    def draw_day(self, day_index, request_count):
        structure = np.random.default_rng([self.seed, 77])
        site_count, unit_count, buyer_count = 20, 9, 4
        medians = structure.lognormal(0, 0.6, (site_count, 1)) * structure.lognormal(0, 0.6, unit_count)
        medians *= structure.lognormal(0, 0.3, medians.shape)
        spreads = structure.uniform(0.15, 0.5, unit_count)
        site_rates = np.minimum(self.responsiveness * structure.permutation(np.arange(site_count) % 3), 1)
        traffic = structure.dirichlet(np.full(site_count, 2.0))

        rng = np.random.default_rng([self.seed, 78, day_index])
        auction_indices = np.arange(request_count) // 2
        auction_count = auction_indices[-1] + 1
        sites = rng.choice(site_count, auction_count, p=traffic)[auction_indices]
        units = rng.integers(unit_count, size=request_count)
        shape = request_count, buyer_count
        user_factors = np.exp(0.25 * rng.standard_t(5, auction_count).clip(-8, 8))[auction_indices]
        scales = medians[sites, units] * 1.02**day_index
        values = (scales * user_factors)[:, None] * np.exp(spreads[units, None] * rng.logistic(0, 0.55, shape))
        values *= rng.random(shape) < 0.4
        base_bids = np.floor(values * rng.beta(6, 6, shape) * 100) / 100
        behavior_draws = rng.random(shape)
        is_responsive = behavior_draws < site_rates[sites, None]
        is_averse = behavior_draws > 1 - 0.1 * self.responsiveness
        margins = 1 + rng.exponential(0.04, shape)

        def clear(floors):
            floors = floors[:, None]
            raised_bids = np.maximum(base_bids * np.where(base_bids < 2 * floors, 1.2, 1), floors * margins)
            bids = np.where(is_responsive, np.minimum(raised_bids, np.maximum(values, base_bids)), base_bids)
            bids = bids * ~(is_averse & (floors > 0.5 * values))
            prices = (bids * (bids >= floors)).max(axis=1)
            return prices, prices, self.fallback_ratio * scales

        attributes = {
            "adUnitCode": pa.array([f"unit-{index}" for index in range(unit_count)]).take(units),
            "domain": pa.array([f"site-{index}.example" for index in range(site_count)]).take(sites),
            "mediaType": pa.array(["banner"] * 7 + ["video"] * 2).take(units),
        }
        return MarketDay(attributes, auction_indices, rng.random(auction_count)[auction_indices], clear)


def record_day(day, day_index, groups):
    """Return the columns of a day's log, given each arm's weight and rules by name."""
    weights = np.array([weight for weight, _ in groups.values()], float)
    group_indices = (weights.cumsum() / weights.sum()).searchsorted(day.group_draws, "right")
    floors = np.choose(group_indices, [day.match_floors(rules) for _, rules in groups.values()])
    prices, top_bids, fallbacks = day.clear(floors)
    auction_count = day.auction_indices[-1] + 1
    return pa.table(
        {
            "time": (FIRST_DAY + day_index) * DAY_US + day.auction_indices * (DAY_US // auction_count),
            "arm": pa.array(list(groups)).take(group_indices),
            "cluster": day_index * len(floors) + day.auction_indices,
            "floor": np.rint(floors * 1e6).astype(np.int64),
            "top_bid": np.rint(top_bids * 1e6).astype(np.int64),
            "sold": prices > 0,
            "revenue": np.rint(np.where(prices > 0, prices, fallbacks) * 1e6).astype(np.int64),
            **day.attributes,
        }
    )


def build_arm_log(day_tables):
    table = pa.concat_tables(day_tables)
    features = {name: Categories.from_arrow(table[name]) for name in table.column_names[7:]}
    features = {name: values.map_values(str.lower) for name, values in features.items()}
    return ArmLog(
        times=table["time"].to_numpy(),
        arms=Categories.from_arrow(table["arm"]),
        clusters=table["cluster"].to_numpy(),
        floors=table["floor"].to_numpy(),
        top_bids=table["top_bid"].to_numpy(),
        is_sold=table["sold"].to_numpy(),
        revenues=table["revenue"].to_numpy(),
        prebid_fields={field: features[field] for field in FIELDS},
        features=features,
        breakdowns={},
    )


def run_loop(market, day_count, request_count, control=NO_FLOORS, config=OptimizeConfig(), stop_day=None):  # noqa: B008
    """Yield each day, the groups that ran on it, and the plan made from it. Buyers stop responding on `stop_day`."""
    groups, previous_best, tables = {"": (100, control)}, control, []
    for day_index in range(day_count):
        if day_index == stop_day:
            market = replace(market, responsiveness=0)
        day = market.draw_day(day_index, request_count)
        tables = [*tables[-14:], record_day(day, day_index, groups)]
        plan = plan_step(build_arm_log(tables), FIELDS, control, previous_best, LIMITS, config)
        yield day, groups, plan
        previous_best = plan.best.rules
        groups = {
            name if name == "control" else f"{name} {day_index:08x}": (group.weight, group.rules)
            for name, group in plan.groups.items()
            if group.weight
        }


def measure_file(day, groups, control=NO_FLOORS):
    """Return the true lift and fill loss of a whole floors file."""
    return sum(weight / 100 * np.array(day.measure_rules(rules, control)) for weight, rules in groups.values())


def fit_ideal_floors(day, max_fill_loss):
    """Return the best floor of every segment within the fill limit, by trying each on the true market.

    There is no limit on the number of rules, so no floors file can do better.
    """
    keys = list(zip(*(day.attributes[field].to_pylist() for field in FIELDS), strict=True))
    index_by_key = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    indices = np.array([index_by_key[key] for key in keys])
    prices, _, _ = day.clear(np.zeros(len(indices)))
    scales = np.exp(np.bincount(indices, np.log(np.where(prices, prices, 1))) / np.bincount(indices, prices > 0))
    candidates = np.outer(scales, [0, *np.geomspace(0.06, 1.8, 22)]).round(4)
    results = [day.compute_results(floors[indices]) for floors in candidates.T]
    revenues, sales = (np.column_stack([np.bincount(indices, result[k]) for result in results]) for k in (0, 1))
    rows = np.arange(len(scales))
    for sale_value in [0, *np.geomspace(1e-3, 10, 200)]:
        best = (revenues + sale_value * sales).argmax(axis=1)
        if sales[rows, best].sum() >= (1 - max_fill_loss) * sales[:, 0].sum():
            break
    return replace(NO_FLOORS, fields=FIELDS, floors=dict(zip(index_by_key, candidates[rows, best], strict=True)))
