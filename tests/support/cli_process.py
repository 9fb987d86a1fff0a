"""Runs the command line in processes that are forked from a server, which has already imported the libraries.

Imports take longer than most commands of the tests. A test of start-up itself runs `CLI_COMMAND` instead.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import bidreplay.models  # noqa: F401  It sets the environment variables that a forked process inherits.

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["bidreplay.cli", "bidreplay.agents", "bidreplay.replay.commands.run", "keras"])


class CliProcess:
    """A running command, with the part of `subprocess.Popen`'s interface that the tests use."""

    def __init__(self, *arguments):
        self.args = list(map(str, arguments))
        readers, writers = zip(*(_CONTEXT.Pipe(duplex=False) for _ in range(2)), strict=True)
        self._process = _CONTEXT.Process(target=_run_main, args=(self.args, dict(os.environ), writers))
        self._process.start()
        self.stdout, self.stderr = (os.fdopen(os.dup(reader.fileno())) for reader in readers)
        for connection in (*readers, *writers):
            connection.close()

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, signal_number):
        if self.poll() is None:
            os.kill(self._process.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, timeout=None):
        """Return the remaining output and error output. The process is killed if it outlasts `timeout`."""
        with self.stdout, self.stderr, ThreadPoolExecutor() as executor:
            outputs = executor.map(lambda stream: stream.read(), [self.stdout, self.stderr])
            try:
                self.wait(timeout)
            finally:
                self.kill()
            return tuple(outputs)


def _run_main(arguments, environment, output_connections):
    from bidreplay.cli import main

    os.environ.clear()
    os.environ.update(environment)
    for descriptor, connection in enumerate(output_connections, 1):
        os.dup2(connection.fileno(), descriptor)
        connection.close()
    sys.argv = ["bidreplay", *arguments]
    main()
