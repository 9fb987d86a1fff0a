"""Properties of the conversion between JSON records and columns."""

import numpy as np
import orjson
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bidreplay.replay.ingest.formats import json_codec
from bidreplay.replay.ingest.formats.json_codec import JsonDecoder, encode_json_objects, encode_json_values

SCALARS = st.one_of(st.none(), st.booleans(), st.integers(-(2**63), 2**64 - 1), st.floats(-1e30, 1e30), st.text())
CELLS = st.one_of(st.none(), st.text(min_size=1), st.from_regex(r"-?\d{1,18}(\.\d{1,12})?", fullmatch=True))
TYPICAL_VALUES = [b"1", b"1.5", b'"text"', b"true", b"null", b"[1]", b'["a"]', b'{"x":1.5}', b'[{"x":1}]']
UNUSUAL_VALUES = [
    *TYPICAL_VALUES,
    *b"-0 -0.0 1.0 1.50 1e3 01 1. NaN -Infinity 1e999 10000000000 9007199254740993 9223372036854775808 tru".split(),
    *rb'"" "2025-01-01" "\u00e9" "\ud800" [] [1,] [null] ["a",null,""] {} {"x":NaN} {"X":2} {"x":1,"x":2}'.split(),
    *(b'"\xff"', b'"a\nb"', b'1}{"a":1', b'1,"A":2', b'1,"a":2', b'[{"x":1},{"x":2},null]', b"[" * 5000 + b"]" * 5000),
]


def decode_field(records, name):
    return JsonDecoder([name]).decode_records(records, np.arange(len(records))).rows[name].to_pylist()


@given(st.lists(st.one_of(SCALARS, st.lists(SCALARS, max_size=2)), min_size=1, max_size=8))
def test_decoded_text_does_not_depend_on_other_records_or_on_prior_parsing(values):
    objects = [{"A": {"b": value}} for value in values]
    records = list(map(orjson.dumps, objects))
    expected = [decode_field([record], "a.b")[0] for record in records]
    assert decode_field(records, "a.b") == expected
    assert decode_field(objects, "a.b") == expected


@given(st.lists(CELLS, min_size=1))
def test_encoding_with_bare_numbers_round_trips(cells):
    encoded = encode_json_objects({'a"': encode_json_values(pa.array(cells, pa.string()), bare_numbers=True)})
    assert decode_field(encoded.view(pa.binary()).to_pylist(), 'a"') == cells


@pytest.mark.parametrize("columns", [["a", "one of [a, b]"], ["a.x", "a.0", "a.1.x"], ["b"]])
def test_bulk_parsing_gives_the_values_and_rejections_of_parsing_each_record(monkeypatch, columns):
    for typical_value in TYPICAL_VALUES:
        typical_record = b'{"b":1,"a":%b}' % typical_value
        for unusual_value in UNUSUAL_VALUES:
            records = [typical_record, b'{"b":2,"a":%b}' % unusual_value, b'{"b":3}']
            monkeypatch.setattr(json_codec, "MIN_BULK_RECORDS", len(records) + 1)
            expected = JsonDecoder(columns).decode_records(records, np.arange(3))

            monkeypatch.setattr(json_codec, "MIN_BULK_RECORDS", 1)
            decoder = JsonDecoder(columns)
            decoder.decode_records([typical_record], np.arange(1))
            actual = decoder.decode_records(records, np.arange(3))
            assert (actual.rows, actual.rejected) == (expected.rows, expected.rejected), records


def test_decoder_parses_records_of_a_known_type_in_bulk(monkeypatch):
    records = [b'{"Price":%d.5,"imp":[{"id":"x"}],"tags":["a","b"]}' % index for index in range(300)]
    decoder = JsonDecoder(["price", "imp.0.id", "tags", "absent"])
    decoder.decode_records(records, np.arange(300))
    monkeypatch.delattr(json_codec, "parse_json")
    rows = decoder.decode_records(records, np.arange(300)).rows
    assert rows.to_pylist()[7] == {"price": "7.5", "imp.0.id": "x", "tags": "a,b", "absent": None}


def test_decoder_rejects_an_object_that_spans_two_records():
    records = [b'{"a":1}'] * 300
    decoder = JsonDecoder(["a"])
    decoder.decode_records(records, np.arange(300))
    block = decoder.decode_records([b'{"a":', b"1}", b'{"a":1}{"a":1}', *records], np.arange(303))
    assert [row.line_number for row in block.rejected] == [0, 1, 2]
