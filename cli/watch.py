"""`bidreplay watch`."""

import json
import time
from typing import TYPE_CHECKING, Annotated

import typer

from bidreplay.cli.options import JsonOption, KafkaOption, PrefixOption
from bidreplay.engine.errors import InputError
from bidreplay.replay.defaults import DEFAULT_PREFIX

if TYPE_CHECKING:
    from bidreplay.replay.run_monitor import RunMonitor


def watch(
    kafka_address: KafkaOption,
    as_json: JsonOption = False,
    as_web_page: Annotated[
        bool, typer.Option("--web", help="Serve a page with the health and the report of each run.")
    ] = False,
    host: Annotated[
        str, typer.Option("--host", help="With --web: the address to listen on. The page has no authentication.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="With --web: the port; 0 selects a free one.")] = 8050,
    run_id: Annotated[
        str | None, typer.Option("--run", metavar="ID", help="Follow only this run, and stop when it ends.")
    ] = None,
    from_beginning: Annotated[
        bool,
        typer.Option("--from-beginning", help="Read the whole topic, not only its recent records, as --json does."),
    ] = False,
    prefix: PrefixOption = DEFAULT_PREFIX,
) -> None:
    """Follow the results and the health of runs, as tables or a web page, or print every record as JSON lines."""
    from bidreplay import replay
    from bidreplay.replay.run_monitor import RunMonitor
    from bidreplay.replay.transport.cluster import Cluster

    if as_web_page and as_json:
        raise InputError("--web and --json cannot be combined. Omit one of them.")
    if as_json:
        for message in replay.watch(kafka=kafka_address, prefix=prefix, run=run_id):
            print(json.dumps(message.as_json()), flush=True)
        return
    monitor = RunMonitor(Cluster(kafka_address, prefix), run_id, from_beginning=from_beginning)
    if as_web_page:
        _serve_page(monitor, host, port)
    else:
        _show_tables(monitor)


def _serve_page(monitor: RunMonitor, host: str, port: int) -> None:
    from bidreplay.report.web.server import start_server

    with start_server(monitor.registry, host, port) as url:
        print(f"The report is at {url}", flush=True)
        for _ in monitor.iter_updates():
            pass


def _show_tables(monitor: RunMonitor) -> None:
    from rich.live import Live

    from bidreplay.cli.display import create_results_console
    from bidreplay.report.terminal.watch import WatchView, render_run

    console = create_results_console()
    view = WatchView(monitor.registry)
    with Live(view, console=console, transient=True, auto_refresh=console.is_terminal, refresh_per_second=2):
        for finished_runs in monitor.iter_updates():
            for run in finished_runs:
                console.print(render_run(run.metrics))
            if finished_runs and monitor.registry.only_run_id is not None:
                return
            for line in view.announce_changes(time.time()):
                console.print(line)
