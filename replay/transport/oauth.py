"""Provides the tokens of SASL/OAUTHBEARER, from an OAuth 2 token endpoint or from a file."""

import asyncio
import re
import threading
import time
from typing import Any, Self

from kafka.net.sasl.oauth import AbstractTokenProvider

from bidreplay.engine.errors import InputError
from bidreplay.replay.transport.environment import check_http_url, get_variable, read_credentials, read_secret

_REQUEST_TIMEOUT_SECONDS = 10
_REFRESH_FRACTION = 0.8
"""The fraction of a token's lifetime after which a new one is requested."""
_DEFAULT_LIFETIME_SECONDS = 60
_EXTENSION_PATTERN = re.compile(r"([A-Za-z]+)=([\x20-\x7e]+)")


class TokenError(ConnectionError):
    """No token is available. The Kafka clients treat it as a failed connection, and retry."""


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """The token provider of kafka-python. It is thread-safe, so all clients of one cluster share it.

    Args:
        environment_prefix: The prefix of the variables that hold the settings.
        token_url: The token endpoint, or None to read the file in `TOKEN_FILE` for each connection.
        credentials: The client id and the client secret, for `token_url`.
        extensions: The SASL extensions to send with each token.
    """

    def __init__(
        self,
        environment_prefix: str,
        token_url: str | None,
        credentials: tuple[str, str] | None,
        extensions: dict[str, str],
    ) -> None:
        self._environment_prefix = environment_prefix
        self._token_url = token_url
        self._credentials = credentials
        self._extensions = extensions
        self._lock = threading.Lock()
        self._token = ""
        self._refresh_time = self._expiry_time = 0.0

    @classmethod
    def from_environment(cls, prefix: str) -> Self:
        """Read the variables that start with `prefix`."""
        token_url = get_variable(prefix, "TOKEN_URL")
        credentials = read_credentials(prefix, "CLIENT_ID", "CLIENT_SECRET")
        if bool(token_url) == bool(get_variable(prefix, "TOKEN_FILE")) or bool(token_url) != bool(credentials):
            raise InputError(
                f"OAUTHBEARER needs either {prefix}_TOKEN_URL with {prefix}_CLIENT_ID and {prefix}_CLIENT_SECRET, "
                f"or {prefix}_TOKEN_FILE."
            )
        if token_url is not None:
            check_http_url(token_url, f"{prefix}_TOKEN_URL", receives_secret=True)
        return cls(prefix, token_url, credentials, _parse_extensions(prefix))

    def token(self) -> str:
        """Return an unexpired token, or raise `TokenError`."""
        if self._token_url is None:
            try:
                return (read_secret(self._environment_prefix, "TOKEN") or "").strip()
            except InputError as error:
                raise TokenError(str(error)) from None
        with self._lock:
            if time.time() >= self._refresh_time:
                try:
                    self._request_token()
                except TokenError:
                    if time.time() >= self._expiry_time:
                        raise
            return self._token

    def extensions(self) -> dict[str, str]:
        return self._extensions

    def create_async_provider(self) -> Any:
        """Return a token provider for aiokafka and Faust that gets its tokens from this one."""
        # Imported here so that commands which use only kafka-python do not load aiokafka.
        from aiokafka.abc import AbstractTokenProvider as AbstractAsyncTokenProvider

        provider = self

        class AsyncTokenProvider(AbstractAsyncTokenProvider):  # type: ignore[misc]
            async def token(self) -> str:
                return await asyncio.to_thread(provider.token)

            def extensions(self) -> dict[str, str]:
                return provider.extensions()

        return AsyncTokenProvider()

    def _request_token(self) -> None:
        """Request a token with the client credentials grant of RFC 6749."""
        from authlib.common.errors import AuthlibBaseError
        from authlib.integrations.requests_client import OAuth2Session

        prefix = self._environment_prefix
        request_time = time.time()
        try:
            with OAuth2Session(*self._credentials or (), scope=get_variable(prefix, "SCOPE")) as session:
                response = session.fetch_token(
                    self._token_url, grant_type="client_credentials", timeout=_REQUEST_TIMEOUT_SECONDS
                )
            token = str(response["access_token"])
            lifetime_seconds = float(response.get("expires_in", _DEFAULT_LIFETIME_SECONDS))
        except AuthlibBaseError as error:
            raise TokenError(
                f"{prefix}_TOKEN_URL refused the request for a token ({error.error}). "
                f"Check {prefix}_CLIENT_ID, {prefix}_CLIENT_SECRET and {prefix}_SCOPE."
            ) from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise TokenError(f"{prefix}_TOKEN_URL returned no token ({type(error).__name__}). Check the URL.") from None
        self._token = token
        self._refresh_time = request_time + _REFRESH_FRACTION * lifetime_seconds
        self._expiry_time = request_time + lifetime_seconds


def _parse_extensions(prefix: str) -> dict[str, str]:
    text = get_variable(prefix, "EXTENSIONS")
    extensions = {}
    for pair in text.split(",") if text else ():
        match = _EXTENSION_PATTERN.fullmatch(pair.strip())
        if match is None:
            raise InputError(f"{prefix}_EXTENSIONS must be KEY=VALUE pairs, separated by commas.")
        extensions[match[1]] = match[2]
    return extensions
