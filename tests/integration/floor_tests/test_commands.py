"""`synth --layout prebid`, `analyze` and `optimize`, from files to files."""

import json
import shutil
import tomllib
from pathlib import Path

import pandas as pd
import pytest
from helpers import run_cli, write_file
from prebid_server_rules import find_violations

from bidreplay import replay

REQUEST_COUNT = 6000


def generate_day(directory, day, floors=None):
    [path] = replay.synth(
        directory / f"day-{day}", REQUEST_COUNT, layout="prebid", first_day=day, floors=floors, file_format="parquet"
    )
    return path


def read_requests(path):
    """Return each request's arm and revenue, computed independently of the product."""
    bids = pd.read_parquet(path)
    bids["price"] = bids["cpm"].where(bids["status"] == "rendered")
    requests = bids.groupby(["auctionId", "adUnitCode"]).agg(
        arm=("modelVersion", "first"), price=("price", "max"), fallback=("fallback", "max")
    )
    return requests.assign(revenue=requests["price"].fillna(requests["fallback"]))


def write_groups(*groups, **data):
    schema = {"fields": ["mediaType"]}
    model_groups = [
        {"modelVersion": name, "modelWeight": weight, "schema": schema, "values": {"*": floor}}
        for name, weight, floor in groups
    ]
    return write_file("deployed.json", json.dumps({"floorsSchemaVersion": 2, "modelGroups": model_groups, **data}))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*.json")}


@pytest.fixture(scope="module")
def first_step(tmp_path_factory):
    """The log of a day without a test, the loop's directory after its first step, and the next day's log."""
    directory = tmp_path_factory.mktemp("loop")
    first_log = generate_day(directory, 1)
    replay.optimize(first_log, out=directory / "loop")
    return first_log, directory / "loop", generate_day(directory, 2, directory / "loop/floors.json")


@pytest.fixture
def loop(first_step):
    return Path(shutil.copytree(first_step[1], "loop"))


def test_synth_gives_the_same_requests_under_any_floors_and_reports_their_revenue(first_step):
    floored_log, unfloored_log = first_step[2], generate_day(Path(), 2)
    request_columns = ["timestamp", "auctionId", "adUnitCode", "domain", "bidder"]
    assert pd.read_parquet(floored_log)[request_columns].equals(pd.read_parquet(unfloored_log)[request_columns])
    truth = tomllib.loads((floored_log.parent / "truth.toml").read_text())
    revenue, unfloored_revenue = (read_requests(log)["revenue"].mean() for log in (floored_log, unfloored_log))
    assert truth["deployed"]["revenue_per_thousand"] == pytest.approx(revenue)
    assert truth["deployed"]["lift"] == pytest.approx(revenue / unfloored_revenue - 1)


def test_analyze_reports_each_arm_as_logged_and_covers_the_true_lift():
    floors = write_groups(("control", 60, 0), ("<b>high</b>, =1", 40, 3.0))
    log = generate_day(Path(), 1, floors)
    result = run_cli("analyze", log, "--floors", floors, "-o", "out", "--json", "--require", "<b>high</b>, =1")

    assert result.returncode == 3
    analysis = json.loads(result.stdout)
    assert (analysis["version"], analysis["control"], analysis["split"]["ok"]) == (1, "control", True)
    for name, requests in read_requests(log).groupby("arm"):
        arm = analysis["arms"][name]
        expected = len(requests), requests["price"].notna().mean(), requests["revenue"].mean()
        assert (arm["requests"], arm["fill"], arm["revenue_per_thousand"]) == pytest.approx(expected)
    arm = analysis["arms"]["<b>high</b>, =1"]
    true_lift = tomllib.loads((log.parent / "truth.toml").read_text())["groups"]["<b>high</b>, =1"]["lift"]
    assert arm["lift"]["low"] < true_lift < arm["lift"]["high"]
    assert arm["verdict"] == "worse"
    assert "<b>high" not in Path("out/report.html").read_text()


def test_analyze_takes_skipped_auctions_as_the_control():
    floors = write_groups(("rules", 1, 0.3), skipRate=30)
    analysis = replay.analyze(generate_day(Path(), 1, floors), floors=floors)
    assert (analysis["control"], analysis["split"]["ok"]) == ("skipped", True)
    assert analysis["arms"]["skipped"]["requests"] == pytest.approx(0.3 * REQUEST_COUNT, rel=0.1)


def test_analyze_reads_mapped_roles_of_a_plain_log():
    log = write_file("plain.csv", "bucket,user,price,floor,sold\n" + "A,u1,2,0,1\nB,u2,3,1,1\nB,u2,,1,0\n" * 3)
    experiment = {"log": {"columns": {"arm": "bucket", "cluster": "user", "fallback": 2}}}
    arm = replay.analyze(log, experiment)["arms"]["B"]
    assert (arm["revenue_per_thousand"], arm["verdict"]) == (2.5, "not enough evidence")
    assert arm["lift"] == {"estimate": pytest.approx(0.25), "low": None, "high": None}


def test_analyze_without_a_test_explains_how_to_start_one(first_step):
    with pytest.raises(replay.InputError, match="no arm, and a test needs two"):
        replay.analyze(first_step[0])


def test_first_step_writes_a_valid_test_of_a_control_and_exploring_groups(loop):
    groups = json.loads((loop / "floors.json").read_text())["modelGroups"]
    assert [group["modelVersion"].split()[-2:][0] for group in groups] == ["control", "lower", "higher"]
    assert sum(group["modelWeight"] for group in groups) == 100
    assert not find_violations((loop / "floors.json").read_bytes())
    assert not find_violations((loop / "best.json").read_bytes())


def test_step_gives_the_same_files_when_repeated(first_step, loop):
    logs = first_step[0], first_step[2]
    other_loop = Path(shutil.copytree(loop, "other"))
    assert not replay.optimize(logs, out=loop)["is_retry"]
    files = read_files(loop)
    assert replay.optimize(logs, out=loop)["is_retry"]
    assert read_files(loop) == files
    replay.optimize(logs[::-1], out=other_loop)
    assert (other_loop / "floors.json").read_bytes() == files[loop / "floors.json"]


def test_first_step_gives_the_same_files_when_repeated_with_a_wrong_clock_in_its_log(first_step, loop):
    bids = pd.read_parquet(first_step[0]).head(12)
    future_bids = bids.assign(timestamp=bids["timestamp"] + pd.Timedelta(days=3), auctionId="future")
    future_bids.to_parquet("future.parquet")
    files = read_files(loop)
    assert replay.optimize([first_step[0], "future.parquet"], out=loop)["is_retry"]
    assert read_files(loop) == files


def test_same_logs_on_a_later_day_are_stale(first_step, loop):
    [history_path] = (loop / "history").iterdir()
    history_path.write_text(json.dumps(json.loads(history_path.read_text()) | {"created_at": "2020-01-01T00:00:00Z"}))
    files = read_files(loop)
    result = run_cli("optimize", first_step[0], "-o", loop)
    assert (result.returncode, read_files(loop)) == (3, files)
    assert "the logs are stale" in result.stderr


@pytest.mark.parametrize(
    ("select_rows", "message"),
    [
        (lambda bids: bids.index < len(bids) // 2, "partial: they have 3,000 requests"),
        (lambda bids: ~bids["timestamp"].dt.hour.between(2, 6), "partial: . of their last 24 hours have no request"),
        (lambda bids: ~bids["modelVersion"].str.contains("higher"), "split of the last 24 hours is invalid"),
    ],
)
def test_damaged_day_leaves_every_file_as_it_is(first_step, loop, select_rows, message):
    bids = pd.read_parquet(first_step[2])
    bids[select_rows(bids)].to_parquet("damaged.parquet")
    files = read_files(loop)
    with pytest.raises(replay.StepRefusedError, match=message):
        replay.optimize([first_step[0], "damaged.parquet"], out=loop)
    assert read_files(loop) == files


def test_first_step_keeps_the_logged_floors_as_the_control():
    log = generate_day(Path(), 1, write_groups(("current", 1, 0.33)))
    groups = replay.optimize(log, out="new")["step"]["floors"]["modelGroups"]
    assert set(groups[0]["values"].values()) == {0.33}
    assert groups[-1]["modelVersion"].startswith("bidreplay unfloored")


def test_own_best_rules_are_refused_as_the_control(first_step, loop):
    with pytest.raises(replay.InputError, match="the loop's own best rules"):
        replay.optimize(first_step[0], out=loop, control=loop / "best.json")


def test_floors_file_without_a_history_is_not_overwritten(first_step, loop):
    shutil.rmtree(loop / "history")
    with pytest.raises(replay.InputError, match="has no history"):
        replay.optimize(first_step[0], out=loop)
