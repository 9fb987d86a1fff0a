"""Reads connection settings from environment variables. Errors omit the values, since one may be a misplaced secret."""

import ipaddress
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from bidreplay.engine.errors import InputError


def get_variable(prefix: str, name: str) -> str | None:
    """Return the variable `PREFIX_NAME`, or None if it is unset or empty."""
    return os.environ.get(f"{prefix}_{name}") or None


def read_secret(prefix: str, name: str) -> str | None:
    """Return the content of the file that `PREFIX_NAME_FILE` names, or else the variable `PREFIX_NAME`."""
    path = get_variable(prefix, f"{name}_FILE")
    if path is None:
        return get_variable(prefix, name)
    with translate_file_errors(f"{prefix}_{name}_FILE"):
        return Path(path).read_text("utf-8").rstrip("\r\n")


def read_credentials(prefix: str, identity_name: str, secret_name: str) -> tuple[str, str] | None:
    """Return an identity and its secret, or None if neither is set. Raise `InputError` if only one is."""
    identity, secret = get_variable(prefix, identity_name), read_secret(prefix, secret_name)
    if identity and secret:
        return identity, secret
    if identity or secret:
        raise InputError(
            f"set {prefix}_{identity_name} together with {prefix}_{secret_name} or {prefix}_{secret_name}_FILE."
        )
    return None


def check_http_url(url: str, setting_name: str, *, receives_secret: bool) -> None:
    """Raise `InputError` if `url` is not an HTTP URL, contains credentials, or would receive a secret unencrypted."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in {"http", "https"} and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or "@" in url or "," in url:
        raise InputError(f"{setting_name} must be one http or https URL, without a username or password.")
    if receives_secret and parts.scheme == "http" and not _is_loopback(parts.hostname or ""):
        raise InputError(f"{setting_name} must be an https URL, because it receives a secret.")


@contextmanager
def translate_file_errors(variable_name: str) -> Iterator[None]:
    """Raise an `InputError` that names `variable_name` if the block cannot read that variable's file."""
    try:
        yield
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise InputError(f"the file in {variable_name} cannot be used: {cause}.") from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
