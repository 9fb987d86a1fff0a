"""`export` on a synthetic log."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.csv as arrow_csv
import pytest

from bidreplay import replay

EXPERIMENT = {"floors": {"by_unit": {"policy": "quantile", "by": ["ad_unit"], "risk": 0.5}}}


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    return replay.synth(tmp_path_factory.mktemp("export") / "logs", 6000)[0]


@pytest.fixture(scope="module")
def model_path(log_path):
    return replay.train(log_path, EXPERIMENT, out=log_path.parents[1] / "model").path


def test_export_reports_the_metrics_of_a_separate_replay_of_its_file(log_path, model_path):
    result = replay.export(log_path, model=model_path, floor="by_unit", out="floors.json")
    experiment = {"floors": EXPERIMENT["floors"] | {"static rules": {"policy": "prebid", "file": "floors.json"}}}
    assert result.summary["floors"] == replay.run(log_path, experiment, model_path)["floors"]
    assert result.summary["floors"]["static rules"]["captured"] > 0
    assert result.fields == {"adUnitCode": "ad_unit"}


def test_export_accepts_a_stream_that_can_be_read_only_once(log_path, model_path):
    table = arrow_csv.read_csv(log_path)
    stream = pa.RecordBatchReader.from_batches(table.schema, iter(table.to_batches()))
    result = replay.export(stream, model=model_path, floor="by_unit", out="floors.json")
    assert result.summary["events"]["replayed"] == 6000
    assert result.rules == len(json.loads(Path("floors.json").read_text())["modelGroups"][0]["values"]) > 1
