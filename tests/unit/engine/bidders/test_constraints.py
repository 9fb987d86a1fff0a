"""The validation of campaign settings, and the conversion of a flight's dates."""

from datetime import UTC, date, datetime

import pytest

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.bidders.constraints import FlightConfig
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.plan import ExecutionPlan
from bidreplay.engine.experiment.schema import Experiment

DATES = {"start": date(2027, 3, 4), "end": date(2027, 3, 10)}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"max_cpa": 1, "max_cpc": 2}, "bidders.a: max_cpa = 1.0 and max_cpc = 2.0 each set the cost goal"),
        ({"value_per_click": 1, "value_per_conversion": 2}, "value_per_click = 1.0 and value_per_conversion = 2.0"),
        ({"min_roas": 2}, "min_roas = 2.0 needs the value of a win"),
        ({"objective": "conversions"}, "it needs a budget"),
        (
            {"flight": DATES | {"end": "2027-03-03"}},
            r"bidders.a.flight: end \(2027-03-03\) is before start \(2027-03-04\)",
        ),
        ({"flight": DATES | {"end": datetime(2027, 3, 9, 12, tzinfo=UTC)}}, "flight.end .* a date without a time"),
        ({"flight": DATES | {"end": "9999-12-31"}}, "flight.end .* 1970 to 2999"),
        ({"flight": DATES | {"budgte": 1}}, 'flight.budgte is not a known key .* Did you mean "budget"'),
        ({"flight": "March"}, "bidders.a.flight is 'March': it should be a table"),
        ({"frequency_cap": {"key": "user", "impressions": 0}}, "frequency_cap.impressions is 0"),
        ({"frequency_cap": {"key": "user", "impressions": 1, "period": "day"}}, "frequency_cap.period is 'day'"),
        (
            {"portfolio": "ours", "floor": "flat"},
            'bidders.a.floor and bidders.b.floor differ, but the portfolio "ours"',
        ),
        ({"portfolio": "ours", "baseline": "b"}, 'bidders.a.baseline is "b", which competes with it'),
    ],
)
def test_contradictory_or_invalid_settings_are_refused_by_name(table, message):
    bidders = {"a": table, "b": {"policy": "column", "column": "1", "portfolio": "ours"}}
    tables = {"floors": {"flat": {"policy": "fixed", "floor": 1}}, "bidders": bidders}
    with pytest.raises(InputError, match=message):
        ExecutionPlan.build(Experiment.parse(tables), LogSchema("second-price", frozenset({"pctr", "pcvr"})), None)


def test_flight_spans_local_days_across_a_clock_change():
    flight = FlightConfig(start=date(2027, 3, 13), end=date(2027, 3, 14)).create_flight("America/New_York")
    assert flight.start == datetime(2027, 3, 13, 5, tzinfo=UTC).timestamp() * 1e6
    assert flight.end == datetime(2027, 3, 15, 4, tzinfo=UTC).timestamp() * 1e6
