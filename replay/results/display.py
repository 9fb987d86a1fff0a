"""Formats the main figures of runs for a notebook cell and for the Python prompt."""

from collections.abc import Iterable, Mapping
from html import escape

import pandas as pd

from bidreplay.replay.results.columns import ESTIMATE_SUFFIX, HIGHEST_SCENARIO_SUFFIX
from bidreplay.report.formatting import MISSING_VALUE, format_amount
from bidreplay.report.price_basis import HIGHEST_SCENARIO_LABEL

_FLOOR_METRICS = ("revenue_per_thousand", "revenue", "fill", "picp")
_BIDDER_METRICS = ("spend", "expected_clicks", "expected_conversions", "expected_profit")


def format_main_metrics(policy_row: pd.Series) -> dict[str, str]:
    """Format the main metrics that a row of `RunTables.policies` has. A value that is not measured names its basis."""
    values = policy_row.dropna()
    cells = {}
    for metric in _FLOOR_METRICS if values["side"] == "floors" else _BIDDER_METRICS:
        if metric in values:
            cells[metric] = format_amount(values[metric])
        elif metric + ESTIMATE_SUFFIX in values:
            cells[metric] = f"{format_amount(values[metric + ESTIMATE_SUFFIX])} (estimate)"
        elif f"{metric}_low" in values:
            cells[metric] = f"{format_amount(values[f'{metric}_low'])} to {format_amount(values[f'{metric}_high'])}"
        elif metric + HIGHEST_SCENARIO_SUFFIX in values:
            cells[metric] = f"{format_amount(values[metric + HIGHEST_SCENARIO_SUFFIX])} ({HIGHEST_SCENARIO_LABEL})"
    return cells


def format_html(title: str, sentences: Iterable[str], tables: Mapping[str, pd.DataFrame]) -> str:
    """Return HTML with `title`, a paragraph for each sentence, and each table under its heading."""
    parts = [f"<h3>{escape(title)}</h3>", *(f"<p>{escape(sentence)}</p>" for sentence in sentences)]
    for heading, table in tables.items():
        parts += [f"<h4>{escape(heading)}</h4>", table.fillna(MISSING_VALUE).to_html(index=False)]
    # These classes stop Jupyter from typesetting the text between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def format_text(title: str, sentences: Iterable[str], tables: Mapping[str, pd.DataFrame]) -> str:
    """Return the same content as `format_html`, as plain text."""
    parts = ["\n".join([title, *sentences])]
    for heading, table in tables.items():
        parts.append(f"{heading}\n{table.fillna(MISSING_VALUE).to_string(index=False)}")
    return "\n\n".join(parts)
