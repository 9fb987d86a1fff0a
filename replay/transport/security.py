"""TLS and SASL settings. They are read from the environment, so that no secret appears on a command line."""

import ssl
from dataclasses import dataclass, field
from typing import Any, Self

from bidreplay.engine.errors import InputError
from bidreplay.replay.transport.environment import get_variable, read_credentials, translate_file_errors
from bidreplay.replay.transport.oauth import TokenProvider

# Each cluster has its own variables, so that one cluster's password is never sent to the other.
KAFKA_ENVIRONMENT_PREFIX = "BIDREPLAY_KAFKA"
SOURCE_KAFKA_ENVIRONMENT_PREFIX = "BIDREPLAY_SOURCE_KAFKA"

_DEFAULT_MECHANISM = "SCRAM-SHA-512"
_OAUTH_MECHANISM = "OAUTHBEARER"
_MECHANISMS = (_DEFAULT_MECHANISM, "SCRAM-SHA-256", "PLAIN", _OAUTH_MECHANISM)
_TOKEN_VARIABLES = ("TOKEN_URL", "TOKEN_FILE")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class SecurityConfig:
    """The credentials for one cluster.

    TLS is off if `ssl_context` is None. SASL is off if both `username` and `token_provider` are None.
    """

    environment_prefix: str
    ssl_context: ssl.SSLContext | None = None
    mechanism: str = _DEFAULT_MECHANISM
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    token_provider: TokenProvider | None = None

    @classmethod
    def from_environment(cls, prefix: str) -> Self:
        """Read the variables that start with `prefix`."""
        has_token = any(get_variable(prefix, name) for name in _TOKEN_VARIABLES)
        default_mechanism = _OAUTH_MECHANISM if has_token else _DEFAULT_MECHANISM
        mechanism = (get_variable(prefix, "MECHANISM") or default_mechanism).upper()
        if mechanism not in _MECHANISMS:
            raise InputError(f"{prefix}_MECHANISM must be one of {', '.join(_MECHANISMS)}.")
        ssl_context = _create_ssl_context(prefix) if _is_tls_enabled(prefix) else None
        if mechanism == _OAUTH_MECHANISM:
            return cls(prefix, ssl_context, mechanism, token_provider=TokenProvider.from_environment(prefix))
        username, password = read_credentials(prefix, "USERNAME", "PASSWORD") or (None, None)
        return cls(prefix, ssl_context, mechanism, username, password)

    def get_client_config(self, *, is_async: bool) -> dict[str, Any]:
        """Return the security arguments of an aiokafka client if `is_async`, and otherwise of a kafka-python client."""
        protocol = "SSL" if self.ssl_context else "PLAINTEXT"
        config: dict[str, Any] = {"security_protocol": protocol, "ssl_context": self.ssl_context}
        sasl_config = config | {"security_protocol": f"SASL_{protocol}", "sasl_mechanism": self.mechanism}
        if self.token_provider is not None:
            provider = self.token_provider.create_async_provider() if is_async else self.token_provider
            return sasl_config | {"sasl_oauth_token_provider": provider}
        if self.username is not None:
            return sasl_config | {"sasl_plain_username": self.username, "sasl_plain_password": self.password}
        return config


def _is_tls_enabled(prefix: str) -> bool:
    value = get_variable(prefix, "TLS")
    if value is None:
        # TLS defaults to on if there is a credential or a certificate, so that no secret is sent unencrypted.
        return any(get_variable(prefix, name) for name in ("USERNAME", "CA_FILE", "CERT_FILE", *_TOKEN_VARIABLES))
    if value.lower() not in _BOOLEANS:
        raise InputError(f"{prefix}_TLS must be true or false.")
    return _BOOLEANS[value.lower()]


def _create_ssl_context(prefix: str) -> ssl.SSLContext:
    with translate_file_errors(f"{prefix}_CA_FILE"):
        ssl_context = ssl.create_default_context(cafile=get_variable(prefix, "CA_FILE"))
    if certificate_path := get_variable(prefix, "CERT_FILE"):
        # With a password of None, OpenSSL would prompt for one on the terminal.
        key_password = get_variable(prefix, "KEY_PASSWORD") or ""
        with translate_file_errors(f"{prefix}_CERT_FILE"):
            ssl_context.load_cert_chain(certificate_path, get_variable(prefix, "KEY_FILE"), key_password)
    return ssl_context
