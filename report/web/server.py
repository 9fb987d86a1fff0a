"""Serves the live page, its script and its updates."""

import ipaddress
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from bidreplay.engine.errors import InputError
from bidreplay.report.live.run_registry import RunRegistry
from bidreplay.report.web.live_page import LivePage


@contextmanager
def start_server(registry: RunRegistry, host: str, port: int) -> Iterator[str]:
    """Serve the runs in `registry` from a background thread, and yield the report's URL. Port 0 selects a free port."""
    try:
        server = _ReportServer(registry, host, port)
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}. Give another --port or --host.") from None
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}/"
        finally:
            server.shutdown()


class _ReportServer(ThreadingHTTPServer):
    def __init__(self, registry: RunRegistry, host: str, port: int) -> None:
        super().__init__((host, port), _ReportHandler)
        self.page = LivePage(registry)
        self._is_loopback = ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback
        self._local_hostnames = {host, "localhost", "127.0.0.1"}

    def is_allowed_host(self, host_header: str) -> bool:
        # Another site's script can reach the loopback interface by DNS rebinding, but it sends that site's hostname.
        return not self._is_loopback or host_header.partition(":")[0] in self._local_hostnames


class _ReportHandler(BaseHTTPRequestHandler):
    server: _ReportServer
    timeout = 10

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if not self.server.is_allowed_host(self.headers.get("Host", "")):
            self.send_error(HTTPStatus.MISDIRECTED_REQUEST)
        elif url.path == "/":
            self._send_content(self.server.page.render_page(query.get("run")).encode(), "text/html")
        elif url.path == "/live.js":
            self._send_content((files("bidreplay.report.web") / "templates/live.js").read_bytes(), "text/javascript")
        elif url.path == "/update":
            self._send_update(query)
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def log_message(self, *arguments: Any) -> None:
        """Suppress the access log, because the page polls every second."""

    def _send_update(self, query: dict[str, str]) -> None:
        try:
            open_time = float(query["opened"]) if "opened" in query else None
        except ValueError:
            self.send_error(HTTPStatus.BAD_REQUEST, explain="opened must be a time in Unix seconds")
            return
        update = self.server.page.render_update(query.get("run"), query.get("report"), open_time)
        self._send_content(json.dumps(update).encode(), "application/json")

    def _send_content(self, body: bytes, media_type: str) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", f"{media_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("X-Frame-Options", "DENY")
        with suppress(ConnectionError):  # The client has disconnected.
            self.end_headers()
            self.wfile.write(body)
