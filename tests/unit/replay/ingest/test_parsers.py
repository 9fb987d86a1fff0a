"""Decimal marks and thousands separators."""

import pytest
from helpers import FIXED_FLOOR_EXPERIMENT, replay_text
from sample_logs import assert_reads_as_sample, format_sample, read_log

from bidreplay.replay import InputError

NUMBER_NOTATIONS = {
    "decimal commas": format_sample(";").replace(".", ","),
    "decimal commas and thousands": format_sample(";").replace(".", ",").replace("1250", "1.250,00"),
    "thousands": format_sample(";").replace("1250", "1,250.00"),
}
AMBIGUOUS_LOG = "price;site\n1,250;a\n2,500;b\n"


@pytest.mark.parametrize("notation", NUMBER_NOTATIONS)
def test_decimal_mark_is_inferred_when_unambiguous(notation):
    assert_reads_as_sample(NUMBER_NOTATIONS[notation])


def test_ambiguous_decimal_mark_is_an_error():
    with pytest.raises(InputError, match=r"log\.decimal"):
        replay_text(AMBIGUOUS_LOG)


@pytest.mark.parametrize(("decimal_mark", "expected_revenue"), [(",", 0.0025), (".", 3.75)])
def test_log_decimal_resolves_an_ambiguous_decimal_mark(decimal_mark, expected_revenue):
    summary = replay_text(AMBIGUOUS_LOG, FIXED_FLOOR_EXPERIMENT | {"log": {"decimal": decimal_mark}})
    assert summary["floors"]["flat"]["revenue"]["low"] == expected_revenue


def read_prices(cells, **config):
    events, counts = read_log("price;site\n" + "".join(f"{cell};x\n" for cell in cells), **config)
    return [micros / 1e6 for micros in events["low"]], counts.rejected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["$1.25", "$1,250.00", "$ 3"], [1.25, 1250, 3]),
        (["1,25 €", "1.250,00 €", "1\u00a0250,50\u00a0€"], [1.25, 1250, 1250.5]),
        (["0.5", "1,250", "1'250.75"], [0.5, 1250, 1250.75]),
        (["1,5", "2.5"], [1.5, 2.5]),
    ],
)
def test_thousands_separators_and_currency_symbols_are_read(cells, expected):
    assert read_prices(cells) == (expected, 0)


def test_amount_with_a_second_currency_symbol_is_rejected():
    assert read_prices(["$1", "€2", "$3"]) == ([1, 3], 1)


def test_ambiguous_amount_is_rejected_when_a_log_has_both_decimal_marks():
    assert read_prices(["1,5", "2.5", "1.250", "1,250"]) == ([1.5, 2.5], 2)


@pytest.mark.parametrize("marker", [r"\N", "NULL", "n/a", "-"])
def test_null_marker_in_an_operand_is_a_missing_number(marker):
    events, _ = read_log(f"micros,sold,floor\n{marker},0,1\n2500000,1,1\n", columns={"price": "micros / 1e6"})
    assert events["high"] == [999_999, 2_500_000]


def test_ids_that_were_written_as_floats_stay_ids():
    events, _ = read_log("id,price\n21700000001.0,1\n2.1700000002e+10,1\n1.50,1\n007.0,1\n")
    assert events["id"] == ["21700000001", "21700000002", "1.50", "007.0"]
