"""Tests the HTTP responses of the live page's server."""

import json
import time
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from live_health import add_progress, create_registry, read_released_messages

from bidreplay.report.web.server import start_server


@pytest.fixture(scope="module")
def send_request():
    """A function that returns the status and the body of a response. The server has a released run and a failed one."""
    registry = create_registry(time.time() + 3600)
    add_progress(registry, "broken", 100, final=True, error="the policy <a> failed")
    for message in read_released_messages("topics.parquet"):
        registry.add_message(message, time.time(), time.time())
    with start_server(registry, "127.0.0.1", 0) as url:

        def send_request(path, headers=None):
            with closing(HTTPConnection(urlsplit(url).netloc)) as connection:
                connection.request("GET", path, headers=headers or {})
                response = connection.getresponse()
                return response.status, response.read().decode()

        yield send_request


def test_server_rejects_foreign_host_header_on_loopback(send_request):
    assert send_request("/", {"Host": "another.example"})[0] == HTTPStatus.MISDIRECTED_REQUEST


def test_update_omits_report_that_page_already_has(send_request):
    update = json.loads(send_request("/update")[1])
    assert "<table" in update["report"]
    assert json.loads(send_request(f"/update?report={update['report_version']}")[1])["report"] is None


def test_page_shows_escaped_error_of_failed_replay(send_request):
    assert "The replay failed: the policy &lt;a&gt; failed" in send_request("/?run=broken")[1]


def test_page_names_unknown_run_and_lists_the_others(send_request):
    _, body = send_request("/?run=%3Cb%3E")
    assert "No recent run has the id &#34;&lt;b&gt;&#34;" in body
    assert 'href="?run=broken"' in body


@pytest.mark.parametrize(("path", "status"), [("/live.js", 200), ("/page.css", 404), ("/update?opened=noon", 400)])
def test_server_serves_only_valid_requests_for_the_page(send_request, path, status):
    assert send_request(path)[0] == status
