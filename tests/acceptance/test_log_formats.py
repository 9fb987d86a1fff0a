"""Every real log is readable."""

import pytest

from bidreplay import replay


@pytest.mark.parametrize(
    ("pattern", "column_names"),
    [
        ("ipinyou-*/imp.*", None),
        ("layouts/*", None),
        ("scored/1458.*", ["click", "price", "pctr", "hour"]),
        ("scored/2997.*", ["click", "price", "pctr"]),
    ],
)
def test_inspect_reads_every_data_row_of_a_real_log(data_directory, pattern, column_names):
    paths = list(data_directory.glob(pattern))
    assert paths
    for path in paths:
        result = replay.inspect(path, {"log": {"names": column_names}} if column_names else None)
        line_count = len(path.read_bytes().splitlines())
        assert result["events"]["replayed"] >= line_count - 1  # One line may be a header.
