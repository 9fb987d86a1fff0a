"""The column names that the steps share, and the methods that format and parse the prefixed ones.

Columns for roles, such as "bid" and "pctr", are named after the fields of `Requests` and `Outcomes`. The ingest package
defines its own temporary columns.

The names are stored on Kafka topics and in checkpoints, so they must not change.
"""

from collections.abc import Container, Iterable
from enum import Enum
from typing import Literal, NamedTuple

TIME_COLUMN = "time"
"""Event time, in microseconds since the Unix epoch."""
HOUR_COLUMN = "hour"
"""The local hour of the day: a feature and a segment of every log that has times."""
PAID_COLUMN = "paid"
"""The amount in micros that was paid in the logged auction."""
UNSEEN_COLUMN = "unseen"
"""A bit mask, with one bit set for each feature whose value is not in the model's vocabulary."""
WAIVED_COLUMN = "waived"
"""True where the log records a sale below the logged floor."""
PRICE_DISTRIBUTION_COLUMN = "price_distribution"
"""The price model's `PriceDistributions`, which the score step passes to the settle step."""
REVISION_COLUMN = "revision"
"""The id of the plan revision that scored an event, in a run whose model can change."""
MODEL_COLUMN = "model"
"""The id of that revision's model, or null if it has none. The settle step writes it in place of `REVISION_COLUMN`."""
CLICK_PREDICTION = "click"
"""The key of the click model's predictions."""
CONVERSION_PREDICTION = "conversion"
"""The key of the conversion model's predictions."""
CONVERSION_DELAY_COLUMN = "conversion_delay"
"""The microseconds from a click's auction to its conversion or, if it has none, for which one was awaited."""
CONVERSION_KEY_COLUMN = "text:\tconversion key"
"""The value of `log.conversion_key`. No policy can declare it, because its name is not printable."""

ARM_COLUMN = "arm"
CLUSTER_COLUMN = "cluster"
FALLBACK_COLUMN = "fallback"
"""The revenue in micros of an auction that does not sell, or MISSING."""
FALLBACK_STATISTIC_COLUMNS = ("fallback_min", "fallback_max", "fallback_mean")
"""Statistics of the whole log's fallbacks, which stand in for a missing one."""
UNFLOORED_COLUMN = "unfloored"
"""True for an event in an arm that has no floors. Only the log of a test has this column."""
TREATED_COLUMN = "treated"
"""True for an event under tested floors, on a day that also has control or unfloored traffic."""
FLOOR_LIMIT_COLUMN = "amount:\tfloor limit"
"""The logged floor if it is bidreplay's own and its day has no control or unfloored traffic, and otherwise MISSING."""

PARTITION_COLUMN = "source_partition"
OFFSET_COLUMN = "source_offset"
RECORD_TIMESTAMP_COLUMN = "source_timestamp"
"""The Kafka timestamp of a live event's source record, in milliseconds."""
FETCH_TIME_COLUMN = "source_fetch_time"
"""The wall-clock time at which a worker fetched a live event's source record, in milliseconds."""
SUBINDEX_COLUMN = "source_part"
"""The index of an event within its source record, such as one impression of a bid request."""
STATUS_COLUMN = "fate"
"""The `RecordStatus` of a source record. The event columns are null unless it was replayed."""
LATE_COLUMN = "late"
"""True for a live event whose time window is not open."""

_IMPLICIT_MARKER = "\t"
"""Prefixes the stored name of an implicit bidder. Experiments cannot use it, because it is not printable."""
_PORTFOLIO_MARKER = "\n"
"""Prefixes the stored name of a portfolio, for the same reason."""


class ColumnGroup(Enum):
    """A family of columns that are named by a prefix and a key."""

    FEATURE = "feature:"
    """Model inputs, keyed by feature name."""
    TARGETING = "where:"
    """Boolean masks, keyed by a campaign's `where` expression."""
    TEXT = "text:"
    """Strings that a policy reads, keyed by the column or expression that it declares."""
    AMOUNT = "amount:"
    """Amounts in micros that a policy reads, keyed like `TEXT`."""
    RATE = "rate:"
    """Probabilities that a bidder reads as its own pCTR or pCVR, keyed like `TEXT`."""
    SEGMENT = "segment:"
    """Breakdown values, keyed by an entry of `report.by`."""
    CANDIDATES = "offer:"
    """The output of the score step, keyed by policy."""
    MEMBER = "member:"
    """The campaign that bids on each event, keyed by portfolio. Its dictionary lists every campaign's name."""
    DRAW = "draw:"
    """The drawn prices, keyed by the field of `PriceDraws`."""

    def format_name(self, key: str) -> str:
        """Return the name of the column that has `key` in this group."""
        return self.value + key

    def contains(self, column_name: str) -> bool:
        return column_name.startswith(self.value)

    def parse_key(self, column_name: str) -> str:
        """Return the key of `column_name`, or the name itself if it is not in this group."""
        return column_name.removeprefix(self.value)

    def find_columns(self, column_names: Iterable[str]) -> dict[str, str]:
        """Return the members of `column_names` that are in this group, indexed by key."""
        prefix = self.value
        return {name.removeprefix(prefix): name for name in column_names if name.startswith(prefix)}


def exclude_groups(column_names: Iterable[str], groups: Iterable[ColumnGroup]) -> list[str]:
    """Return the members of `column_names` that are in none of `groups`."""
    prefixes = tuple(group.value for group in groups)
    return [name for name in column_names if not name.startswith(prefixes)]


class Scenario(Enum):
    """The prices at which a bidder is settled where the log gives only an interval. The value is a column prefix."""

    WORST_CASE = ""
    """Every price is at the upper bound of its interval."""
    BEST_CASE = "best_"
    """Every price is at the lower bound of its interval."""
    ESTIMATE = "estimate_"
    """Every hidden price is drawn from the price model."""


class PublishedScenario(Enum):
    """A scenario that has no metrics, and only determines published bids. The value is a column prefix."""

    MAX_SPEND = "max_spend_"
    """Every bid that can win does, at the highest cost that its interval allows. No true spend is higher."""


SettledScenario = Scenario | PublishedScenario

RecordSide = Literal["floors", "bidders", "baselines", "portfolios"]
"""The `side` of a metrics record. Implicit policies of both sides are reported as baselines."""


class PolicyId(NamedTuple):
    """Identifies a floor policy or a bidder."""

    side: Literal["floors", "bidders"]
    name: str
    is_implicit: bool = False
    """True for a baseline that is taken from the log and is not defined by the experiment."""
    is_portfolio: bool = False
    """True for a portfolio as a whole, which is reported like one bidder."""

    @classmethod
    def from_record(cls, side: str, name: str) -> PolicyId:
        """Return the policy that a metrics record's `side` and `policy` fields refer to."""
        if side == "baselines":
            return LOGGED_FLOORS if name == LOGGED_FLOORS.name else cls("bidders", name, is_implicit=True)
        return cls("floors" if side == "floors" else "bidders", name, is_portfolio=side == "portfolios")

    @property
    def record_side(self) -> RecordSide:
        if self.is_portfolio:
            return "portfolios"
        return "baselines" if self.is_implicit else self.side

    @property
    def stored_name(self) -> str:
        """A name that is unique within the policy's side."""
        if self.is_portfolio:
            return _PORTFOLIO_MARKER + self.name
        return _IMPLICIT_MARKER + self.name if self.is_implicit else self.name

    def get_decision_column(self, scenario: SettledScenario = Scenario.WORST_CASE) -> str:
        """Return the name of the column that holds the policy's floors or bids."""
        if self.side == "bidders":
            return f"{scenario.value}bid:{self.stored_name}"
        return "floor" if self.is_implicit else f"floor:{self.name}"

    def get_match_column(self) -> str:
        """Return the name of the column that marks the events that met one of a floor policy's specific rules."""
        return f"matched:{self.name}"

    def get_match_candidates_column(self) -> str:
        """Return the name of the column that marks a specific rule for each of the policy's candidates."""
        return ColumnGroup.CANDIDATES.format_name(self.get_match_column())

    def get_cost_column(self, scenario: SettledScenario = Scenario.WORST_CASE) -> str:
        """Return the name of the column that holds the cost of each of a bidder's wins."""
        return f"{scenario.value}cost:{self.stored_name}"

    def get_stop_column(self, scenario: SettledScenario = Scenario.WORST_CASE) -> str:
        """Return the name of the column that marks the events at which a bidder's budget was exhausted."""
        return f"{scenario.value}stop:{self.stored_name}"

    def get_member_column(self, scenario: SettledScenario = Scenario.WORST_CASE) -> str:
        """Return the name of the column that holds the campaign that bids for a portfolio."""
        return f"{scenario.value}{ColumnGroup.MEMBER.format_name(self.name)}"

    def get_overflow_column(self, scenario: SettledScenario = Scenario.WORST_CASE) -> str:
        """Return the name of the column that marks the events at which a frequency table was full, if there are any."""
        return f"{scenario.value}overflow:{self.stored_name}"

    def get_uncapped_bid_column(self) -> str:
        """Return the name of the column that holds the bids that a static bidder would submit without a budget."""
        return f"uncapped_bid:{self.stored_name}"

    def get_reported_scenario(self, column_names: Container[str]) -> Scenario:
        """Return the scenario of a bidder's top-level metrics, given a settled batch's columns."""
        is_estimated = self.side == "bidders" and self.get_decision_column(Scenario.ESTIMATE) in column_names
        return Scenario.ESTIMATE if is_estimated else Scenario.WORST_CASE

    def get_published_scenario(self, column_names: Container[str]) -> SettledScenario:
        """Return the scenario of a bidder's published bids, given a settled batch's columns."""
        if self.side == "bidders" and self.get_decision_column(PublishedScenario.MAX_SPEND) in column_names:
            return PublishedScenario.MAX_SPEND
        return self.get_reported_scenario(column_names)

    def get_candidates_column(self, shared_key: str | None = None) -> str:
        """Return the name of the column of candidates. Policies with the same `shared_key` share one column."""
        owner = f"{'floor' if self.side == 'floors' else 'bid'}:{self.stored_name}"
        return ColumnGroup.CANDIDATES.format_name(owner if shared_key is None else f"shared:{shared_key}")

    def get_segment_measure(self, measure: str) -> str:
        """Return the key under which segment accumulators store one of the policy's measures."""
        return f"{measure}/{self.get_decision_column()}"


LOGGED_FLOORS = PolicyId("floors", "logged", is_implicit=True)
"""The floors under which the log was recorded: the default baseline of every floor policy."""


def find_explicit_policies(column_names: Iterable[str]) -> list[PolicyId]:
    """Return the experiment's policies that have a decision column among `column_names`, in column order.

    A portfolio stands for its campaigns, which have no columns of their own.
    """
    policies = []
    for column_name in column_names:
        prefix, separator, name = column_name.partition(":")
        if ColumnGroup.MEMBER.contains(column_name):
            policies.append(PolicyId("bidders", name, is_portfolio=True))
        elif separator and prefix in {"floor", "bid"} and not name.startswith((_IMPLICIT_MARKER, _PORTFOLIO_MARKER)):
            policies.append(PolicyId("floors" if prefix == "floor" else "bidders", name))
    return policies
