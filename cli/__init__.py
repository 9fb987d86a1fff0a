"""The command line. Each command imports its implementation only when it runs, so that --help is fast."""

import gc
import signal
import sys
from typing import Annotated

import typer

from bidreplay.cli import (
    analyze,
    demo,
    export,
    inspect,
    optimize,
    predict,
    publish,
    report,
    run,
    serve,
    synth,
    topics,
    train,
    watch,
)
from bidreplay.cli.options import EXIT_CHECK_FAILED, SingleTopicCommand
from bidreplay.engine.errors import InputError, ReplayFailedError, StepRefusedError

_EXIT_FAILURE = 1
_EXIT_INVALID_INPUT = 2
_EXIT_SIGNAL_OFFSET = 128
_GC_THRESHOLD = 50_000
"""Higher than Python's default, because importing the libraries allocates many objects and creates no garbage."""

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    demo.demo,
    synth.synth,
    inspect.inspect,
    train.train,
    run.run,
    report.report,
    predict.predict,
    export.export,
    optimize.optimize,
    analyze.analyze,
    publish.publish,
    serve.serve,
    watch.watch,
    topics.topics,
):
    app.command(cls=SingleTopicCommand)(command)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("bidreplay"))
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Replay ad auctions against floor and bidding policies. To start, run `bidreplay demo`."""


def _exit_on_signal(signal_number: int, _frame: object) -> None:
    sys.exit(_EXIT_SIGNAL_OFFSET + signal_number)


def main() -> None:
    """Run the command in `sys.argv`. An expected error is printed as one message, without a traceback."""
    gc.set_threshold(_GC_THRESHOLD)
    # SystemExit unwinds the stack, which removes staging directories and stops workers.
    signal.signal(signal.SIGTERM, _exit_on_signal)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        signal.signal(signal.SIGHUP, _exit_on_signal)
    try:
        app(prog_name="bidreplay")
    except StepRefusedError as error:
        print(f"error: {error} The deployed file has not changed.", file=sys.stderr)
        sys.exit(EXIT_CHECK_FAILED)
    except (InputError, ReplayFailedError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_EXIT_INVALID_INPUT if isinstance(error, InputError) else _EXIT_FAILURE)
    finally:
        gc.freeze()  # Skips the full garbage collection at interpreter shutdown.
