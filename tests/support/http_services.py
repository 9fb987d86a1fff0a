"""HTTP services on the loopback interface: a token endpoint, and a stand-in for a Schema Registry."""

import base64
import json
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


@contextmanager
def serve_json(handle_request):
    """Yield the URL of a server. `handle_request(path, authorization, body)` returns a status and a JSON value."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            status, document = handle_request(urlsplit(self.path).path, self.headers.get("Authorization"), body)
            content = json.dumps(document).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def do_POST(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def format_basic_authorization(username, password):
    return "Basic " + base64.b64encode(f"{username}:{password}".encode()).decode()


@dataclass
class TokenEndpoint:
    """Issues unsigned JSON Web Tokens, which Kafka's default OAUTHBEARER validator accepts until they expire."""

    client_id: str
    client_secret: str
    lifetime_seconds: float = 3600
    is_available: bool = True
    requests: list = field(default_factory=list)

    def handle_request(self, path, authorization, body):
        if not self.is_available:
            return 503, {}
        if authorization != format_basic_authorization(self.client_id, self.client_secret):
            return 401, {"error": "invalid_client"}
        self.requests.append(parse_qs(body))
        claims = {"sub": self.client_id, "exp": time.time() + self.lifetime_seconds, "jti": str(len(self.requests))}
        header, payload = (base64.urlsafe_b64encode(json.dumps(part).encode()) for part in ({"alg": "none"}, claims))
        token = f"{header.decode()}.{payload.decode()}.".replace("=", "")
        return 200, {"access_token": token, "token_type": "Bearer", "expires_in": self.lifetime_seconds}


@dataclass
class StubRegistry:
    """Registers schemas and returns them by id or by subject, as the Confluent API does."""

    authorization: str | None = None
    failure_count: int = 0
    """The number of further requests that fail with status 503."""
    schemas: list = field(default_factory=list)

    def handle_request(self, path, authorization, body):
        if self.failure_count:
            self.failure_count -= 1
            return 503, {"error_code": 503, "message": "unavailable"}
        if authorization != self.authorization:
            return 401, {"error_code": 401, "message": "Unauthorized"}
        resource, name, *_, key = path.strip("/").split("/")
        if body:
            self.schemas.append(json.loads(body) | {"id": len(self.schemas) + 1, "subject": name, "version": 1})
            return 200, self.schemas[-1]
        for schema in self.schemas:
            if schema["subject"] == name if resource == "subjects" else str(schema["id"]) == key:
                return 200, schema
        return 404, {"error_code": 40403, "message": "Schema not found"}
