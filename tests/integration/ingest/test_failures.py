"""Tests of a replay that runs out of disk space or receives SIGHUP."""

import errno
import os
import signal
import subprocess
from pathlib import Path
from tempfile import gettempdir

import duckdb
import pytest
from helpers import CLI_COMMAND, replay_text, wait_until, write_file

from bidreplay.replay.ingest.spool import Spool

BLOCKING_POLICY_MODULE = """
import pathlib, time
from bidreplay.engine import own

class Blocking(own.Floor):
    def floors(self, events, state):
        pathlib.Path("started").touch()
        while not pathlib.Path("signalled").exists():
            time.sleep(0.01)
        return 1
"""


@pytest.mark.parametrize("method", ["write", "iter_sorted"])
@pytest.mark.parametrize("error", [duckdb.IOException("No space left"), OSError(errno.ENOSPC, "No space left")])
def test_full_disk_error_names_the_temporary_directory(method, error, monkeypatch):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(Spool, method, raise_error)
    with pytest.raises(OSError, match=f"{gettempdir()}.*No space left.*TMPDIR"):
        replay_text("time,price\n1700000001,1\n1700000000,1\n")


def test_sighup_leaves_no_temporary_or_partial_files():
    write_file("blocking.py", BLOCKING_POLICY_MODULE)
    write_file("experiment.toml", '[floors.a]\npolicy = "blocking:Blocking"\n')
    write_file("log.csv", "price\n1\n")
    for name in ("temp", "runs"):
        Path(name).mkdir()
    with subprocess.Popen(
        [*CLI_COMMAND, "run", "log.csv", "-c", "experiment.toml"],
        env=os.environ | {"TMPDIR": str(Path("temp").resolve())},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as process:
        wait_until(Path("started").exists)
        process.send_signal(signal.SIGHUP)
        Path("signalled").touch()
        assert process.wait(30) == 128 + signal.SIGHUP
    assert [*Path("temp").iterdir(), *Path("runs").iterdir()] == []
