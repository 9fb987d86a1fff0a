"""SQL expressions in `log.columns`, `log.where` and a bidder's `where`."""

import pytest
from helpers import FIXED_FLOOR_EXPERIMENT, replay_text
from sample_logs import format_sample, read_log

from bidreplay.replay import InputError
from bidreplay.replay.ingest.sql_analysis import find_numeric_operands


def test_expressions_read_amounts_as_numbers_and_ids_and_codes_as_text():
    config = {
        "where": "country = 'NA' AND slot <> '9223372036854775806'",
        "columns": {"price": '"Net ""USD""" * 1000'},
    }
    selected_rows = "0.003,NA,9223372036854775807\n" * 200
    filtered_rows = "0.003,NA,9223372036854775806\n0.003,US,1\n0.003,,1\n"
    content = f'"Net ""USD""",country,slot\n{selected_rows}{filtered_rows}free,NA,1\n'
    summary = replay_text(content, FIXED_FLOOR_EXPERIMENT | {"log": config})
    assert summary["events"] == {"read": 204, "replayed": 200, "filtered": 3, "rejected": 1}
    assert summary["floors"]["flat"]["revenue"]["low"] == 0.6


def test_invalid_time_is_rejected_instead_of_filtered_when_log_where_reads_it():
    content = "time,price\n" + "2026-01-02,1\n" * 200 + "soon,1\n"
    counts = replay_text(content, FIXED_FLOOR_EXPERIMENT | {"log": {"where": "time > '2026-01-01'"}})["events"]
    assert (counts["filtered"], counts["rejected"]) == (0, 1)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"columns": {"price": "prise"}}, r'no column "prise", which .* log.columns.price.*Did you mean "price"'),
        ({"where": "site = "}, "log.where is neither a column"),
        ({"where": "site + 1 > 0"}, "fails on log.csv"),
        ({"where": "true); SELECT (1"}, "one expression"),
        ({"where": "site IN (SELECT * FROM 'log.csv')"}, "one expression"),
        ({"where": "site = 'nowhere'"}, "selects none"),
        ({"features": {"page": ["price"]}}, "not known before the auction"),
        ({"names": ["price", "click"]}, "no line of 2 columns|rejected"),
    ],
)
def test_invalid_mapping_error_names_the_cause(config, message):
    with pytest.raises(InputError, match=message):
        replay_text(format_sample(), FIXED_FLOOR_EXPERIMENT | {"log": config})


def test_missing_price_error_lists_the_columns():
    with pytest.raises(InputError, match=r'no column "price"\. Its columns are amount, site'):
        replay_text("amount,site\n1,a\n")


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("top >= reserve", {"top", "reserve"}),
        ("country = 'US' AND width IN (300, 728)", {"width"}),
        ("day > '2025-01-01' OR winner = us OR length(url) > 9", set()),
        ("CASE WHEN s = 'ok' THEN p ELSE 0 END + epoch(to_timestamp(t))", {"p", "t"}),
        ("coalesce(p, 0)", {"p"}),
        ("paid = bid", {"paid", "bid"}),
        ("round(if(won = 'yes', coalesce(a, b), 0) / 1000, 2)", {"a", "b"}),
    ],
)
def test_find_numeric_operands_infers_types_from_syntax(expression, expected):
    assert find_numeric_operands(expression, {"bid"}) == expected


def test_text_function_receives_a_numeric_column_as_text():
    events, _ = read_log("id,price,width\na,1,300\nb,1,728\n", where="width || 'x' LIKE '300x'")
    assert events["id"] == ["a"]


def test_expression_that_fails_on_one_row_names_its_line_and_a_remedy():
    content = "price,code\n" + "1,w3\n" * 70 + "1,wide\n" + "1,w3\n" * 30
    condition = "CAST(substr(code, 2) AS INT) = 3"
    with pytest.raises(InputError, match=r"log\.where fails.*line 72.*TRY"):
        read_log(content, where=condition)
    assert read_log(content, where=f"TRY({condition})")[1].replayed == 100


@pytest.mark.parametrize(
    "value", ["repeat(site, 1000000000)", "range(length(site))", "repeat(repeat(site, 99), 99)", "lpad(site, 999, 'x')"]
)
def test_expression_that_generates_large_values_is_rejected(value):
    with pytest.raises(InputError, match="to limit memory"):
        read_log(format_sample(), where=f"len({value}) > 0")


def test_bidder_condition_that_matches_nothing_is_an_error():
    bidder = {"policy": "linear", "value_per_click": 1, "where": "site = 'none'"}
    with pytest.raises(InputError, match=r"bidders\.shoes\.where.*matches no event"):
        replay_text("price,pctr,site\n1,0.1,a\n", {"bidders": {"shoes": bidder}})


@pytest.mark.parametrize("condition", ["code || '/' = '10/'", "code IN ('10.0', 'beta')"])
def test_text_operand_that_was_written_as_a_float_matches_the_expected_text(condition):
    assert read_log("id,price,code\na,1,10.0\nb,1,7.0\n", where=condition)[0]["id"] == ["a"]
