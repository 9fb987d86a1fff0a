"""The cache of converted requests must be indistinguishable from the converter."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.requirements import ModelInfo
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay.deciding.requests import RequestReader

VALUES = st.one_of(
    st.sampled_from(["", " a", "a b", "null", "Na", "7.0", "-2.17e+10", "e\u0301", "x" * 1001, 7.0, 0.5, True, None]),
    st.sampled_from([[1, "a"], {"a": 1}, -3, 2**63]),
    st.text("0.e+-1aN", max_size=6),
)
TIMES = st.sampled_from([1_700_000_000, "20250304000002959", "2025-03-04 07:00:05.255", 1.7e9, " 1700000000", "soon"])
REQUESTS = st.fixed_dictionaries(
    {"time": TIMES, "floor": st.sampled_from([1, "1", -1])}, optional={"id": VALUES, "site": VALUES, "hour": VALUES}
)


@pytest.fixture(scope="module")
def reader():
    tables = {"log": {"timezone": "Asia/Tokyo"}, "floors": {"a": {"policy": "hazard"}}}
    model = ModelInfo("id", "first-price", frozenset(), None, ["site", "floor", "hour"])
    return RequestReader(Experiment.parse(tables), model)


def read_first_event(reader, requests):
    try:
        return reader.read_requests(requests)[0].to_pylist()[0]
    except InputError as error:
        return str(error).partition(": ")[2]


@settings(max_examples=150)
@given(request_fields=REQUESTS)
def test_single_request_gives_the_event_that_a_batch_gives(reader, request_fields):
    assert read_first_event(reader, [request_fields]) == read_first_event(reader, [request_fields] * 2)


def test_repeated_floor_is_not_converted_again(reader, monkeypatch):
    reader.read_requests([{"floor": 3, "site": "a"}])
    monkeypatch.delattr("bidreplay.replay.ingest.stream.LiveReader.convert_records")
    event = read_first_event(reader, [{"floor": 3, "site": "b", "time": 0}])
    assert (event["floor"], event["feature:site"], event["feature:hour"]) == (3_000_000, "b", "9")
