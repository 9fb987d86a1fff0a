"""The command line's output streams, exit statuses and behavior when interrupted."""

import json
import re
import signal
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import CLI_COMMAND, run_cli, wait_until, write_file

# The policy's name looks like Rich markup.
EXPERIMENT_TOML = '[floors."[bold]flat"]\npolicy = "fixed"\nfloor = [2, 4]\n'


@pytest.fixture(autouse=True)
def _write_inputs():
    write_file("log.csv", "price\n1\n3\n")
    write_file("flat.toml", EXPERIMENT_TOML)


def list_imported_modules(statement):
    script = f"import sys; {statement}; print(*sys.modules)"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()


def test_run_json_prints_only_the_stored_summary():
    result = run_cli("run", "log.csv", "-c", "flat.toml", "-o", "out", "--json")
    assert json.loads(result.stdout) == json.loads(Path("out/summary.json").read_text())
    assert {path.name for path in Path("out").iterdir()} >= {"windows.parquet", "decisions", "rejected.csv"}


def test_run_table_does_not_interpret_markup_in_policy_names():
    rows = [line.split() for line in run_cli("run", "log.csv", "-c", "flat.toml").stdout.splitlines()]
    assert ["[bold]flat[floor=2]", "50.0%", "2.00", "1.00", "1.00"] in [[*row[:1], *row[2:6]] for row in rows]
    assert rows[0] == ["Floors:", "Test", "[bold]flat[floor=2]", "live."]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("run nothing.csv", "nothing.csv does not exist"),
        ("run log.csv -c nothing.toml", "nothing.toml cannot be read"),
        ("run log.csv -c flat.toml -m nothing", "nothing is not a model"),
        ("run log.csv -c flat.toml -o flat.toml", "never overwritten"),
        ("run log.csv -c flat.toml -o flat.toml/below", "cannot be written"),
        ("run log.csv -c flat.toml --workers 2", "--kafka"),
        ("run log.csv -c flat.toml --accept-estimate", "Add --require NAME"),
        ("run log.csv -c flat.toml --kafka nowhere", "HOST:PORT"),
        ("inspect log.csv -o flat.toml", "never overwritten"),
        (
            "export log.csv --floor a -o floors.json --field size",
            "--field must be FIELD=COLUMN, such as adUnitCode=slot",
        ),
        ("train log.csv -c flat.toml -o model", "too few"),
        ("synth -o out --events 0", "events must be between 1 (one a day)"),
        ("serve -c flat.toml --kafka 127.0.0.1:{port} --only scor", 'Did you mean "score"'),
        ("run log.csv -c flat.toml --kafka 127.0.0.1:{port}", "no Kafka broker answers"),
        ("publish log.csv -c flat.toml --kafka 127.0.0.1:{port}", "no Kafka broker answers"),
        ("serve -c flat.toml --kafka 127.0.0.1:{port}", "no Kafka broker answers"),
        ("watch --kafka 127.0.0.1:{port}", "no Kafka broker answers"),
    ],
)
def test_invalid_input_exits_with_2_and_one_message(arguments, expected_message):
    # The socket is bound but does not listen, so connections to its port are refused.
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        result = run_cli(*arguments.format(port=bound_socket.getsockname()[1]).split())
    [error_line] = [line for line in result.stderr.splitlines() if not line.endswith("...")]
    assert (result.returncode, result.stdout) == (2, "")
    assert error_line.startswith("error: ")
    assert expected_message in error_line
    assert sorted(path.name for path in Path().iterdir()) == ["flat.toml", "log.csv"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_interrupted_command_leaves_no_output_directory(signal_number):
    command = [*CLI_COMMAND, "synth", "-o", "out", "--events", "100000000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        wait_until(lambda: list(Path().glob(".out*/day-1.csv")))
        process.send_signal(signal_number)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    assert not Path("out").exists()
    if signal_number != signal.SIGKILL:
        assert not list(Path().glob(".out*"))


def test_cli_import_loads_no_numerical_library():
    modules = list_imported_modules("import bidreplay.cli")
    assert "bidreplay.replay.defaults" in modules
    assert {"numpy", "pyarrow", "pydantic"}.isdisjoint(modules)


def test_replay_without_networks_does_not_import_tensorflow():
    modules = list_imported_modules("from bidreplay import replay; replay.run('log.csv', 'flat.toml')")
    assert "bidreplay.replay.job" in modules
    assert "tensorflow" not in modules


@pytest.mark.training
def test_demo_proves_a_true_lift_and_recommends_a_bidder_that_wins_by_every_column():
    output = run_cli("demo").stdout
    low, high = map(float, re.search(r"bidreplay best +better +\S+% +(\S+)% to (\S+)%", output).groups())
    truths = [tomllib.loads(path.read_text()) for path in Path("bidreplay-demo").glob("prebid-logs/*/truth.toml")]
    true_lifts = [group["lift"] for truth in truths for name, group in truth["groups"].items() if "best" in name]
    assert 0 < low < 100 * sum(true_lifts) / len(true_lifts) < high

    assert "Ship paced." in output
    ortb_cells, paced_cells = (re.search(rf"^ {name}  (.*)", output, re.MULTILINE)[1] for name in ("ortb", "paced"))
    ortb, paced = (re.findall(r"[\d.]+", cells.replace(",", "")) for cells in (ortb_cells, paced_cells))
    assert [float(ours) > float(theirs) for ours, theirs in zip(paced, ortb, strict=True)] == [True] * 5
