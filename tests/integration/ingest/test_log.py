"""Logs that consist of several files."""

import pytest
from helpers import FIXED_FLOOR_EXPERIMENT, read_decisions, write_file

from bidreplay import replay
from bidreplay.replay import InputError


def test_files_with_different_roles_are_an_error():
    log_paths = [write_file("a.csv", "price\n1\n"), write_file("b.csv", "price,click\n1,0\n")]
    with pytest.raises(InputError, match="differ in click"):
        replay.run(log_paths, FIXED_FLOOR_EXPERIMENT)


def test_bids_are_grouped_into_auctions_across_files():
    write_file("a.csv", "auction,bid,bidder,time\nx,3,p,20\ny,1.5,p,10\nx,5,q,20\nz,,,30\n")
    write_file("b.csv", "auction,bid,bidder,time\nx,4,r,20\nw,9,r,40\n")
    experiment = FIXED_FLOOR_EXPERIMENT | {
        "auction": {"type": "second-price"},
        "log": {"group_by": ["auction"], "columns": {"id": "auction"}},
    }

    summary = replay.run(["a.csv", "b.csv"], experiment)

    assert summary["events"] == {"read": 6, "replayed": 4, "filtered": 2, "rejected": 0}
    assert read_decisions(summary)["id"].to_pylist() == ["y", "x", "z", "w"]
    # Auction x pays its second bid of 4. Auction w has no second bid, and pays the floor of 2.
    assert summary["floors"]["flat"]["revenue"]["low"] == 0.006
    assert summary["floors"]["flat"]["undetermined"] == 1
