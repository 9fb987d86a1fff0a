"""A replay that exercises every part of the HTML report, and assertions on its page in a browser."""

import pyarrow as pa
import pytest
from helpers import rewrite_log, write_file

MARKUP = '=<img src=x onerror="document.title=1"></title></svg><script>alert(1)</script>'
"""A policy name and segment value that both HTML and CSV output must escape."""

EXPERIMENT = f"""
[log.columns]
pctr = "true_ctr"
[window]
events = 2000
[report]
by = ["device"]
[floors.'{MARKUP}']
policy = "fixed"
floor = [1, 2]
[bidders.all]
policy = "linear"
value_per_click = 0.5
budget = 0.5
scale = [1, 0.4]
"""


def write_report_inputs(publisher_logs):
    """Write experiment.toml and a log of 60,000 events, and return the log's path."""
    write_file("experiment.toml", EXPERIMENT)
    return rewrite_log(publisher_logs[1], "day.parquet", device=pa.array(["phone", "tablet", MARKUP] * 20_000))


def read_table(page, element_id):
    """Return a table's cells, indexed by row name and column header."""
    header, *rows = page.locator(f"#{element_id} tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    )
    return {name: dict(zip(header[1:], cells, strict=True)) for name, *cells in rows}


def parse_number(text):
    return float(text.replace(",", "").rstrip("%")) / (100 if text.endswith("%") else 1)


def assert_page_matches_summary(page, summary):
    floor_rows = read_table(page, "floor-metrics")
    for name, metrics in summary["floors"].items():
        for header, key in [("PICP", "picp"), ("CORP", "corp"), ("Captured", "captured")]:
            assert parse_number(floor_rows[name][header]) == pytest.approx(metrics[key], abs=0.005)
        min_revenue = parse_number(floor_rows[name]["Revenue"].split("-")[0])
        assert min_revenue == pytest.approx(metrics["revenue"]["low"], abs=0.05)
        min_per_thousand = parse_number(floor_rows[name]["Revenue per\n1,000 requests"].split("-")[0])
        assert min_per_thousand == pytest.approx(metrics["revenue"]["low"] / 60, abs=0.0005)

    bidder_rows = read_table(page, "bidder-metrics")
    for name, metrics in summary["bidders"].items():
        for header, key in [("Won", "impressions"), ("Spend", "spend"), ("Expected\nclicks", "expected_clicks")]:
            assert parse_number(bidder_rows[name][header]) == pytest.approx(metrics[key], abs=0.05)

    displayed_verdicts = {
        element.locator(".name").text_content(): [element.locator(part).text_content() for part in (".badge", "p")]
        for element in page.locator(".verdict").all()
    }
    verdicts = summary["verdicts"]["floors"] | summary["verdicts"]["bidders"]
    assert displayed_verdicts == {
        name: [verdict["verdict"].capitalize(), verdict["sentence"]] for name, verdict in verdicts.items()
    }
    assert len(displayed_verdicts) == 3
    headlines = page.locator(".recommendation h2").all_text_contents()
    assert headlines == [summary["recommendations"][side]["headline"] for side in ("floors", "bidders")]
    assert page.locator("#rows").text_content().startswith("60,000 read = 60,000 replayed")

    assert MARKUP in page.locator("#segments th").all_text_contents()
    assert page.locator("img, main script").count() == 0
    assert page.locator(".chart").count() == 8
    assert all(label.endswith(")") for label in page.locator(".axis").all_text_contents()), "an axis has no unit"
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
