"""Output files and directories appear complete or not at all."""

from pathlib import Path

import pytest

from bidreplay.replay import InputError
from bidreplay.replay.output.atomic import create_output_directory, create_output_file

TARGET = Path("output")


def test_output_file_appears_only_when_the_block_succeeds():
    with create_output_file(TARGET) as file:
        file.write("é\r\n")
        assert not TARGET.exists()
    assert TARGET.read_bytes() == b"\xc3\xa9\r\n"
    assert list(Path().iterdir()) == [TARGET]


@pytest.mark.parametrize("create_output", [create_output_file, create_output_directory])
def test_interrupted_output_leaves_nothing(create_output):
    with pytest.raises(KeyboardInterrupt), create_output(TARGET):
        raise KeyboardInterrupt
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("create_output", [create_output_file, create_output_directory])
def test_output_does_not_overwrite_a_file_that_appears_during_the_block(create_output):
    with pytest.raises(InputError, match="never overwritten"), create_output(TARGET):
        TARGET.write_text("other")
    assert TARGET.read_text() == "other"
    assert list(Path().iterdir()) == [TARGET]


def test_output_file_requires_an_existing_directory():
    with pytest.raises(InputError, match="missing is not a directory"), create_output_file(Path("missing/file")):
        pytest.fail("the block must not run")
