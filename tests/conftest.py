"""Fixtures that every test tier shares. A fixture imports its heavy dependencies only when it is used."""

import fcntl
import json
import os
import secrets
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from cli_process import CliProcess
from hypothesis import settings

from bidreplay import replay

# Parallel test workers already use every core. They and their subprocesses inherit this.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

MARKERS_BY_FIXTURE = {
    "broker": "kafka",
    "page": "browser",
    "prebid_js": "browser",
    "_require_prometheus": "prometheus",
    "data_directory": "real_data",
    "week_model": "training",
    "week_floor_model": "training",
    "publisher_model": "training",
}


LONGEST_FILES = ["test_faults.py", "test_tutorial.py"]


def pytest_collection_modifyitems(items):
    # Workers take files in order, so the long ones come first and the quick ones fill the end evenly.
    items.sort(key=lambda item: (item.path.name not in LONGEST_FILES, "kafka" not in item.path.parent.name))
    for item in items:
        for fixture_name in MARKERS_BY_FIXTURE.keys() & item.fixturenames:
            item.add_marker(MARKERS_BY_FIXTURE[fixture_name])


def skip_unless_ci(reason):
    """Skip the test because a dependency is missing. Under CI=true, fail it."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def train_once(tmp_path_factory, name, log, experiment):
    """Return the path of a model that all workers of one pytest-xdist run share."""
    directory = tmp_path_factory.getbasetemp()
    model_path = (directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory) / name
    with model_path.with_suffix(".lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not model_path.exists():
            replay.train(log, experiment, out=model_path)
    return model_path


@pytest.fixture(autouse=True)
def _use_temp_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def data_directory():
    directory = Path(os.environ.get("BIDREPLAY_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        skip_unless_ci(f"{directory} does not exist. Set BIDREPLAY_TEST_DATA to the directory of the real logs.")
    return directory.resolve()


@pytest.fixture(scope="session")
def experiment_directory(data_directory):
    return data_directory.parent / "experiments"


@pytest.fixture(scope="session")
def week_logs(data_directory):
    """The iPinYou week: the paths of its six training days, and the path of the day to replay."""
    *training_days, test_day = sorted((data_directory / "ipinyou-week").glob("imp.*"))
    return training_days, test_day


@pytest.fixture(scope="session")
def week_model(week_logs, experiment_directory, tmp_path_factory):
    """The model of week.toml. It is trained on a subsample, because the paper's network is slow to train."""
    experiment = tomllib.loads((experiment_directory / "week.toml").read_text()) | {"train": {"max_events": 8000}}
    return train_once(tmp_path_factory, "week-model", week_logs[0], experiment)


@pytest.fixture(scope="session")
def week_floor_model(week_logs, tmp_path_factory):
    risks = [0.1, 0.2, 0.3]
    experiment = {"floors": {"ours": {"risk": risks}, "slots": {"policy": "quantile", "by": "slot", "risk": risks}}}
    return train_once(tmp_path_factory, "week-floor-model", week_logs[0], experiment)


@pytest.fixture(scope="session")
def publisher_logs(tmp_path_factory):
    """The paths of two days of a synthetic publisher's log."""
    return replay.synth(tmp_path_factory.mktemp("publisher") / "logs", 120_000, days=2, seed=11)


@pytest.fixture(scope="session")
def publisher_model(publisher_logs, tmp_path_factory):
    """A model with the predictors of the default policies and of `rmp`, trained on the first day."""
    experiment = {"floors": {"a": {}}, "bidders": {"b": {"budget": "1/8"}, "c": {"policy": "rmp", "budget": "1/8"}}}
    return train_once(tmp_path_factory, "publisher-model", publisher_logs[0], experiment)


@pytest.fixture(scope="session")
def prebid_js():
    """A function that evaluates test cases with the `priceFloors` module of Prebid.js."""
    directory = Path(__file__).parent / "support" / "prebid"
    if not shutil.which("npm"):
        skip_unless_ci("npm is not installed, so Prebid.js cannot be run.")
    if not (directory / "node_modules/prebid.js").is_dir():
        command = ["npm", "install", "--no-audit", "--no-fund", "--no-package-lock", "--ignore-scripts"]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        if result.returncode:
            skip_unless_ci(f"npm could not install Prebid.js: {result.stderr[-500:]}")

    def evaluate_cases(cases):
        command = ["node", directory / "oracle.js"]
        result = subprocess.run(command, input=json.dumps(cases).encode(), stdout=subprocess.PIPE, check=True)
        return json.loads(result.stdout)

    return evaluate_cases


@pytest.fixture(scope="session")
def broker():
    from local_broker import LocalBroker, NoBrokerError

    try:
        with LocalBroker() as local_broker:
            yield local_broker
    except NoBrokerError as error:
        skip_unless_ci(f"No Kafka broker: {error}")


@pytest.fixture
def page():
    """A Chromium page. Any console message or script error fails the test."""
    from playwright.sync_api import sync_playwright

    executable_path = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable_path:
        skip_unless_ci("Chromium is not installed, so the report cannot be opened.")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable_path) as browser:
        browser_page, errors = browser.new_page(), []
        browser_page.on("console", lambda message: errors.append(message.text))
        browser_page.on("pageerror", errors.append)
        yield browser_page
    assert errors == []


@pytest.fixture(scope="session")
def _require_prometheus():
    if not (shutil.which("prometheus") and shutil.which("promtool")):
        skip_unless_ci("Prometheus is not installed, so the alert rules and the dashboard cannot be checked.")


@pytest.fixture
def prefix():
    return f"test-{secrets.token_hex(4)}"


@pytest.fixture
def start_worker(broker, prefix):
    """A function that starts `bidreplay serve`. Its processes are killed after the test."""
    processes = []

    def start_process(*options, kafka=broker.address, config="experiment.toml"):
        processes.append(CliProcess("serve", "-c", config, "--kafka", kafka, "--prefix", prefix, *options))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()
