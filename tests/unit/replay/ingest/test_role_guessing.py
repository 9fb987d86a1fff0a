"""Roles that are guessed from column names, by `run` and by `inspect`."""

import pyarrow as pa
import pytest
from helpers import replay_text, write_file

from bidreplay import replay
from bidreplay.replay import InputError


def test_run_guesses_roles_and_records_them_when_the_price_is_unmapped():
    summary = replay_text("CPM,Floor Price,filled\n3,1,1\n,1,0\n")
    assert summary["experiment"]["log"]["columns"] == {"price": "cpm", "floor": "floor price", "sold": "filled"}
    assert summary["baselines"]["logged"]["revenue"]["low"] == 0.003


def test_run_rejects_an_ambiguous_role():
    with pytest.raises(InputError, match='either "cpm" or "win_price"'):
        replay_text("cpm,win_price\n3,2\n")


def test_run_does_not_extend_a_mapping_that_has_a_price():
    assert "log" not in replay_text("price,date\n3,31/12/2024\n")["experiment"]


def test_inspect_reads_a_one_shot_arrow_stream():
    result = replay.inspect(pa.table({"cpm": [1.0, 2.0]}).to_reader())
    assert (result["mapping"], result["events"]["replayed"]) == ({"price": "cpm"}, 2)


def test_inspect_notices_prices_in_micros():
    assert 'price = "price / 1e6"' in replay.inspect(write_file("log.csv", "price\n250000\n900000\n"))["note"]


def test_inspect_does_not_take_a_measurement_with_decimal_commas_for_an_id():
    rows = "".join(f"{index % 3 + 1};0,{index * 37 % 100:02}1\n" for index in range(60))
    assert replay.inspect(write_file("log.csv", f"price;viewability\n{rows}"))["suspect_features"] == {}


@pytest.mark.parametrize(
    "content", ["Floor Price,Winning Bid,site\n1,2,a\n1,3,b\n", "site,cpm,status\na,2,won\nb,3,sold\n"]
)
def test_run_finds_a_header_that_has_only_guessable_names(content):
    assert replay_text(content)["baselines"]["logged"]["revenue"]["low"] == 0.005


def test_missing_price_error_lists_the_header_of_a_short_file():
    with pytest.raises(InputError, match="Its columns are site, amount, unit"):
        replay_text("site,amount,unit\na,2,top\nb,3,rail\n")


def test_inspect_names_the_input_columns_of_a_long_built_in_expression():
    path = write_file("log.csv", "auctionId,adUnitCode,bidder,cpm,status\na,top,x,2,rendered\n")
    assert replay.inspect(path)["mapping"]["price"] == "derived from cpm, status"


def test_inspect_describes_the_price_of_each_kind_of_unsold_auction():
    rows = replay.inspect(write_file("log.csv", "price,floor,sold\n1.5,2,0\n,2,0\n,0,0\n"))["rows"]
    assert [row["price"] for row in rows] == ["1.5, unsold", "below 2", "no bid"]
