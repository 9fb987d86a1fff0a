"""Tests the HTML report in Chromium at laptop and phone widths, with one policy and with thirty."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from report_page import MARKUP, parse_number, read_table

from bidreplay import replay

LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 740}
SITE_COUNT = 60
EVENT_COUNT = 3000


def replay_policies(directory, policies):
    """Replay second-price auctions in six windows, and return the summary, the report's URL and the prices."""
    rng = np.random.default_rng(0)
    prices = rng.uniform(1, 9, EVENT_COUNT).round(2)
    sites = [f"site-{index % SITE_COUNT}" for index in range(EVENT_COUNT)]
    log = pa.table({"price": prices, "second": prices / 4, "pctr": rng.uniform(0, 0.02, EVENT_COUNT), "site": sites})
    experiment = {"auction": {"type": "second-price"}, "window": {"events": 500}, **policies}
    summary = replay.run(log, experiment, by=["site"], out=directory / "run")
    return summary, Path(directory, "run/report.html").as_uri(), prices


@pytest.fixture(scope="module")
def single_run(tmp_path_factory):
    return replay_policies(tmp_path_factory.mktemp("one"), {"floors": {MARKUP: {"policy": "fixed", "floor": 4}}})


@pytest.fixture(scope="module")
def large_run(tmp_path_factory):
    floors = {"flat": {"policy": "fixed", "floor": [index / 2 for index in range(1, 15)]}}
    scales = [index / 4 for index in range(1, 9)]
    bidders = {"linear": {"policy": "linear", "value_per_click": 0.3, "budget": [0.2, 0.4], "scale": scales}}
    return replay_policies(tmp_path_factory.mktemp("thirty"), {"floors": floors, "bidders": bidders})


def read_first_column(page, selector):
    return page.locator(f"{selector} tbody th:visible").all_text_contents()


def read_selected_value(page):
    return page.locator(".readout .selected").text_content()


@pytest.mark.parametrize("run_name", ["single_run", "large_run"])
def test_report_opens_with_recommendation_and_fits_laptop_and_phone(page, request, run_name):
    summary, url, _ = request.getfixturevalue(run_name)
    for viewport in (LAPTOP, PHONE):
        page.set_viewport_size(viewport)
        page.goto(url)
        headline = page.locator(".recommendation h2").first
        assert headline.text_content() == summary["recommendations"]["floors"]["headline"]
        assert headline.bounding_box()["y"] < viewport["height"] / 3
        page.evaluate("document.querySelectorAll('details').forEach(element => { element.open = true })")
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
        assert page.locator("#floors .scroll-hint").is_visible() == (viewport is PHONE)


def test_verdict_tables_show_the_figures_of_every_verdict(page, large_run):
    summary, url, prices = large_run
    page.goto(url)
    table_ids = page.locator("#verdicts .scrollable").evaluate_all("tables => tables.map(table => table.id)")
    rows = {name: cells for table_id in table_ids for name, cells in read_table(page, table_id).items()}
    verdicts = summary["verdicts"]["floors"] | summary["verdicts"]["bidders"]
    assert {name: cells["Verdict"].lower() for name, cells in rows.items()} == {
        name: verdict["verdict"] for name, verdict in verdicts.items()
    }
    for name, metrics in summary["bidders"].items():
        if name in rows:
            baseline = summary["bidders"][verdicts[name]["baseline"]]
            displayed = [parse_number(rows[name][header]) for header in ("Expected\nclicks", "Baseline's\nclicks")]
            assert displayed == pytest.approx([metrics["expected_clicks"], baseline["expected_clicks"]], abs=0.005)
    expected_revenues = [np.maximum(prices / 4, 4)[prices >= 4].sum() / 1000, prices.sum() / 4000]
    displayed = [parse_number(rows["flat[floor=4.0]"][header]) for header in ("Revenue", "Baseline's\nrevenue")]
    assert displayed == pytest.approx(expected_revenues, abs=0.005)


def test_table_sorts_by_number_in_both_directions_and_after_update(page, large_run):
    summary, url, _ = large_run
    page.goto(url)
    expected_names = sorted(summary["floors"], key=lambda name: summary["floors"][name]["revenue"]["low"])

    def read_policy_names():
        return [name for name in read_first_column(page, "#floor-metrics") if name in summary["floors"]]

    heading = page.locator("#floor-metrics").get_by_role("button", name="Revenue per")
    heading.click()
    assert read_policy_names() == expected_names[::-1]
    heading.press("Enter")
    assert read_policy_names() == expected_names
    page.evaluate("""() => {
        const table = document.getElementById("floor-metrics-table");
        table.append(table.tBodies[1]);
        document.dispatchEvent(new Event("report-updated"));
    }""")
    assert read_policy_names() == expected_names


def test_segment_table_opens_in_full(page, single_run):
    page.goto(single_run[1])
    assert len(read_first_column(page, "#segments")) == 9
    page.get_by_text(f"all {SITE_COUNT} rows").click()
    assert set(read_first_column(page, "#segments")) == {f"site-{index}" for index in range(SITE_COUNT)}
    assert "segments.csv" in page.locator("#segments .note").text_content()


def test_chart_gives_exact_values_by_mouse_keyboard_and_touch(page, single_run):
    _, url, prices = single_run
    expected_values = [f"{MARKUP}: {coverage:.2%}" for coverage in (prices >= 4).reshape(6, -1).mean(axis=1)]
    page.goto(url)
    plot = page.locator("#floors-1-chart-1 .plot")
    plot.scroll_into_view_if_needed()
    plot.hover(position={"x": plot.bounding_box()["width"] - 1, "y": 100})
    assert read_selected_value(page) == expected_values[-1]
    assert page.locator("img").count() == 0

    plot.press("Home")
    plot.press("ArrowRight")
    assert read_selected_value(page) == expected_values[1]
    plot.press("Escape")
    assert page.locator(".readout").count() == 0

    phone_page = page.context.browser.new_page(viewport=PHONE, has_touch=True)
    phone_page.goto(url)
    first_x, first_y = phone_page.locator("#floors-1-chart-1 polyline").evaluate(
        "line => [line.points[0].x, line.points[0].y]"
    )
    area = phone_page.locator("#floors-1-chart-1 .plot > svg")
    size = area.evaluate("svg => [svg.clientWidth, svg.clientHeight]")
    area.tap(position={"x": first_x * size[0] / 100, "y": first_y * size[1] / 100})
    assert read_selected_value(phone_page) == expected_values[0]


def test_charts_reach_every_policy(page, large_run):
    summary, url, _ = large_run
    page.goto(url)
    legend_names = set(page.locator("details .legend button").all_text_contents())
    assert {*summary["floors"], *summary["bidders"]} <= legend_names
    page.locator("#budget-shares-all summary").click()
    assert set(read_first_column(page, "#budget-shares")) == set(summary["bidders"])

    # Bidders with one budget have close or equal results, and each must still be readable.
    page.locator("#budget-chart .legend button").last.click()
    listed_names = {line.partition(": ")[0] for line in page.locator(".readout p").all_text_contents()}
    assert {name for name in summary["bidders"] if "budget=0.4" in name} <= listed_names


def test_floor_test_page_names_winner_sorts_and_fits_phone(page):
    rng = np.random.default_rng(0)
    arm_indices = rng.integers(0, 3, 9000)
    prices = rng.uniform(1, 2, 9000) * np.array([1, 0.8, 1.2])[arm_indices]
    log = pa.table({"price": prices.round(2), "arm": np.array(["control", "low", "high"])[arm_indices]})
    replay.analyze(log, {"log": {"columns": {"arm": "arm"}}}, out="test")
    page.set_viewport_size(PHONE)
    page.goto(Path("test/report.html").resolve().as_uri())
    assert page.locator(".recommendation h2").text_content() == 'Ship "high".'
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    page.locator("#arms").get_by_role("button", name="Revenue per").click()
    assert read_first_column(page, "#arms") == ["high", "control", "low"]
