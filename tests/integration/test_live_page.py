"""Tests the live page's updates in Chromium, on the metrics of a replay that version 0.1.0 stored."""

import time

import pytest
from live_health import create_registry, read_released_messages
from playwright.sync_api import expect

from bidreplay.report.web.server import start_server

MESSAGES = read_released_messages("topics.parquet")
TIMEOUT_MS = 30_000
READ_CONTENT_SCRIPT = """() => [...document.querySelectorAll("main *")].map(
    (element) => [element.tagName, element.getAttribute("points"), element.children.length ? "" : element.textContent]
)"""


def add_messages(registry, first_position, last_position):
    for message in MESSAGES:
        if first_position <= message.record["position"] <= last_position:
            registry.add_message(message, time.time(), time.time())


@pytest.fixture
def registry():
    """The first 1,505 events of the replay. The broker counts as reachable throughout the test."""
    registry = create_registry(time.time() + 3600)
    add_messages(registry, 0, 1505)
    return registry


def test_update_keeps_what_the_reader_changed_and_matches_a_reload(page, registry):
    with start_server(registry, "127.0.0.1", 0) as url:
        page.set_viewport_size({"width": 390, "height": 700})
        page.goto(url)
        table = page.locator("#floor-metrics")
        sort_button = table.get_by_role("button", name="PICP")
        page.locator("#experiment summary").click()
        page.locator("#budgets summary").click()
        sort_button.click()
        table.evaluate("(element) => element.scrollTo(60, 0)")
        table_top = table.bounding_box()["y"]
        selected_cell = table.locator("tbody[data-key=hazard] td:nth-of-type(2)").first
        selected_cell.evaluate("(element) => getSelection().selectAllChildren(element)")
        old_text = selected_cell.text_content()

        add_messages(registry, 1506, 3900)
        expect(page.locator("#progress")).to_contain_text("3,900", timeout=TIMEOUT_MS)
        assert page.evaluate("getSelection().toString()") == selected_cell.text_content() != old_text
        expect(sort_button).to_be_focused()
        row_names = table.locator("tbody tr:first-child th").all_text_contents()
        assert row_names == ["(logged)", "paper", "by_size", "hazard"]
        assert table.evaluate("(element) => element.scrollLeft") == 60
        assert table.bounding_box()["y"] == pytest.approx(table_top, abs=1)
        expect(page.locator("#experiment pre")).to_be_visible()
        expect(page.locator("#budget-list")).to_be_hidden()
        expect(page.locator("#run-state")).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390

        updated_content = page.evaluate(READ_CONTENT_SCRIPT)
        page.reload()
        sort_button.click()
        assert page.evaluate(READ_CONTENT_SCRIPT) == updated_content
        page.close()


def test_update_keeps_selection_inside_changed_text(page, registry):
    with start_server(registry, "127.0.0.1", 0) as url:
        page.goto(url)
        page.locator("#progress").evaluate(
            "({firstChild}) => getSelection().setBaseAndExtent(firstChild, 0, firstChild, 5)"
        )
        add_messages(registry, 1506, 3900)
        expect(page.locator("#progress")).to_contain_text("3,900", timeout=TIMEOUT_MS)
        assert page.evaluate("getSelection().toString()") == "3,900"
        page.close()


def test_banner_reports_lost_server_while_scrolled_and_clears_when_it_returns(page, registry):
    # Chromium logs each refused connection, which the fixture's page would treat as a failure.
    page = page.context.browser.new_page()
    with start_server(registry, "127.0.0.1", 0) as url:
        page.goto(url)
        page.evaluate("scrollTo(0, document.body.scrollHeight)")
    expect(page.locator("#offline")).to_be_in_viewport(timeout=TIMEOUT_MS)
    expect(page.locator("#run-state")).to_be_hidden()
    with start_server(registry, "127.0.0.1", int(url.rstrip("/").rpartition(":")[2])):
        expect(page.locator("#offline")).to_be_hidden(timeout=TIMEOUT_MS)
        expect(page.locator("#run-state")).to_be_in_viewport()
