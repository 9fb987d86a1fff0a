"""The entry point of a worker process that `agents.run` starts.

The first line of standard input is a JSON object with the arguments of `serve`. The worker stops when standard input
closes. The only command-line argument is the file descriptor of a pipe, to which it writes one byte when it is ready.
"""

import os
import signal
import sys
import threading

from bidreplay.agents.service import serve
from bidreplay.engine.core.tagged_json import decode_tagged_json
from bidreplay.engine.errors import InputError, ReplayFailedError


def _terminate_when_stdin_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _signal_readiness(_description: str) -> None:
    with os.fdopen(int(sys.argv[1]), "wb") as readiness_pipe:
        readiness_pipe.write(b"\x01")


def main() -> None:
    serve_arguments = decode_tagged_json(sys.stdin.readline())
    threading.Thread(target=_terminate_when_stdin_closes, daemon=True).start()
    try:
        serve(**serve_arguments, on_ready=_signal_readiness)
    except (InputError, ReplayFailedError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
