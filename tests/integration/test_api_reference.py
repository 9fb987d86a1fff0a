"""docs/api.md matches the signatures and docstrings from which it is generated."""

import runpy
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).parents[2]


def test_api_reference_is_current(capsys):
    runpy.run_path(str(PROJECT_DIRECTORY / "scripts" / "generate_api_reference.py"), run_name="__main__")
    stored_reference = (PROJECT_DIRECTORY / "docs" / "api.md").read_text("utf-8")
    assert stored_reference == capsys.readouterr().out, "docs/api.md is out of date. Run `make docs`."
