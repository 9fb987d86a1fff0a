"""Runs the shell commands of docs/tutorial.md unchanged."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

TUTORIAL_PATH = Path(__file__).parents[2] / "docs" / "tutorial.md"


@pytest.mark.training
def test_tutorial_ends_in_a_proven_lift_that_is_true():
    code_blocks = re.findall(r"```sh\n(.*?)```", TUTORIAL_PATH.read_text(), re.DOTALL)
    cli_function = f'bidreplay() {{ "{sys.executable}" -m bidreplay.cli "$@"; }}\n'
    result = subprocess.run(["sh", "-ec", cli_function + "".join(code_blocks)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    truths = [tomllib.loads(path.read_text()) for path in Path("logs").glob("*/truth.toml")]
    true_lifts = [group["lift"] for truth in truths for name, group in truth["groups"].items() if "best" in name]
    lift = json.loads(Path("result/analysis.json").read_text())["arms"]["bidreplay best"]["lift"]
    assert 0 < lift["low"] < sum(true_lifts) / len(true_lifts) < lift["high"]
    verdicts = json.loads(Path("replay/summary.json").read_text())["verdicts"]["floors"].values()
    assert {verdict["basis"] for verdict in verdicts} == {"response"}
    assert sum("highest estimated revenue" in verdict["sentence"] for verdict in verdicts) == 1
