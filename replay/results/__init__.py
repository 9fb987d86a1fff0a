"""Opens run directories as pandas DataFrames, and compares them. docs/notebooks.md describes the tables."""

from importlib.util import find_spec

if find_spec("pandas") is None:
    raise ModuleNotFoundError('Opening a run needs pandas. Install it with "pip install pandas".', name="pandas")
