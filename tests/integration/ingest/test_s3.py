"""Logs at s3:// URLs, read from an S3 server on loopback."""

import gzip

import pyarrow as pa
import pyarrow.fs as arrow_fs
import pyarrow.parquet as pq
import pytest
from helpers import FIXED_FLOOR_EXPERIMENT, write_file
from moto.server import ThreadedMotoServer

from bidreplay import replay
from bidreplay.replay import InputError

REGION = "us-east-1"
CREDENTIAL = "testing"
OBJECTS = {
    "logs/day/_SUCCESS": b"",
    "logs/day/site=a/part-0": gzip.compress(b"id,price\nx,3\ny,1\n"),
    "logs/clicks.csv": b"id\nz\n",
}


@pytest.fixture(scope="module", autouse=True)
def _serve_bucket(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        empty_path = write_file(tmp_path_factory.mktemp("aws") / "empty", "")
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
            patch.delenv(name, raising=False)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", str(empty_path))
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(empty_path))
        patch.setenv("AWS_ACCESS_KEY_ID", CREDENTIAL)
        patch.setenv("AWS_SECRET_ACCESS_KEY", CREDENTIAL)
        patch.setenv("AWS_REGION", REGION)
        server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
        server.start()
        try:
            endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
            patch.setenv("AWS_ENDPOINT_URL", endpoint)
            upload_objects(endpoint)
            yield
        finally:
            server.stop()


def upload_objects(endpoint):
    filesystem = arrow_fs.S3FileSystem(
        access_key=CREDENTIAL,
        secret_key=CREDENTIAL,
        region=REGION,
        endpoint_override=endpoint,
        allow_bucket_creation=True,
    )
    filesystem.create_dir("logs")
    for key, content in OBJECTS.items():
        with filesystem.open_output_stream(key) as stream:
            stream.write(content)
    pq.write_table(pa.table({"id": ["z"], "price": [5.0]}), "logs/day/site=b/part-0.parquet", filesystem=filesystem)


@pytest.mark.parametrize("url", ["s3://logs/day", "s3://logs/day/", "s3://logs/day/*/part-*"])
def test_prefix_or_pattern_is_replayed_with_its_partition_columns(url):
    summary = replay.run(url, FIXED_FLOOR_EXPERIMENT | {"log": {"where": "site = 'b' OR price > 2"}})
    assert summary["events"] == {"read": 3, "replayed": 2, "filtered": 1, "rejected": 0}
    assert summary["baselines"]["logged"]["revenue"]["low"] == 0.008
    assert summary["run"]["logs"][0] == "s3://logs/day/site=a/part-0"


def test_side_file_is_read_from_s3():
    result = replay.inspect("s3://logs/day", {"log": {"clicks": "s3://logs/clicks.csv"}})
    assert [row["click"] for row in result["rows"]] == [0, 0, 1]


@pytest.mark.parametrize("url", ["s3://logs/other.csv", "s3://other/log.csv"])
def test_missing_object_or_bucket_is_an_error(url):
    with pytest.raises(InputError, match=f"{url} does not exist"):
        replay.run(url, FIXED_FLOOR_EXPERIMENT)
