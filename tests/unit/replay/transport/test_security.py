import asyncio
import time

import pytest
from helpers import write_file
from http_services import TokenEndpoint, serve_json

from bidreplay.engine.errors import InputError
from bidreplay.replay.transport.environment import check_http_url
from bidreplay.replay.transport.oauth import TokenError
from bidreplay.replay.transport.security import SecurityConfig


def load_config(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"TEST_{name}", str(value))
    return SecurityConfig.from_environment("TEST")


@pytest.fixture
def endpoint():
    token_endpoint = TokenEndpoint("shadow", "correct-horse", lifetime_seconds=1000)
    with serve_json(token_endpoint.handle_request) as token_endpoint.url:
        yield token_endpoint


@pytest.fixture
def provider(endpoint, monkeypatch):
    variables = {"TOKEN_URL": endpoint.url, "CLIENT_ID": "shadow", "CLIENT_SECRET": "correct-horse", "SCOPE": "kafka"}
    return load_config(monkeypatch, TLS="false", **variables).token_provider


def advance_clock(monkeypatch, seconds):
    now = time.time() + seconds
    monkeypatch.setattr(time, "time", lambda: now)


def test_token_is_shared_by_clients_until_most_of_its_lifetime_has_passed(endpoint, provider, monkeypatch):
    token = provider.token()
    advance_clock(monkeypatch, 700)
    assert asyncio.run(provider.create_async_provider().token()) == token
    assert endpoint.requests == [{"grant_type": ["client_credentials"], "scope": ["kafka"]}]
    advance_clock(monkeypatch, 200)
    assert provider.token() != token


def test_token_is_used_until_it_expires_while_endpoint_is_down(endpoint, provider, monkeypatch):
    token = provider.token()
    endpoint.is_available = False
    advance_clock(monkeypatch, 900)
    assert provider.token() == token
    advance_clock(monkeypatch, 200)
    with pytest.raises(TokenError, match="TEST_TOKEN_URL returned no token"):
        provider.token()


def test_token_file_implies_oauthbearer_over_tls_and_is_read_for_each_connection(monkeypatch):
    config = load_config(monkeypatch, TOKEN_FILE=write_file("token", "first\n"), EXTENSIONS="cluster=a-1, pool=b")
    client_config = config.get_client_config(is_async=False)
    assert (client_config["security_protocol"], client_config["sasl_mechanism"]) == ("SASL_SSL", "OAUTHBEARER")
    assert config.token_provider.extensions() == {"cluster": "a-1", "pool": "b"}
    assert config.token_provider.token() == "first"
    write_file("token", "second\n")
    assert config.token_provider.token() == "second"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"MECHANISM": "oauthbearer"}, "OAUTHBEARER needs either"),
        ({"TOKEN_URL": "https://example.invalid"}, "OAUTHBEARER needs either"),
        ({"TOKEN_FILE": "token", "EXTENSIONS": "pool"}, "KEY=VALUE pairs"),
        ({"USERNAME": "shadow"}, "TEST_PASSWORD or TEST_PASSWORD_FILE"),
    ],
)
def test_incomplete_settings_are_refused(monkeypatch, variables, message):
    with pytest.raises(InputError, match=message):
        load_config(monkeypatch, TLS="false", **variables)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("http://example.invalid", "must be an https URL"),
        ("https://user:horse@example.invalid", "without a username or password"),
        ("example.invalid:8081", "must be one http or https URL"),
    ],
)
def test_check_http_url_refuses_url_that_is_malformed_or_would_expose_secret(url, message):
    with pytest.raises(InputError, match=message) as error_info:
        check_http_url(url, "URL", receives_secret=True)
    assert "horse" not in str(error_info.value)
