"""Reads and writes the state of a `Decider`. See docs/formats.md."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from pydantic import ConfigDict, TypeAdapter, with_config

from bidreplay.engine.auction.outcomes import AuctionType
from bidreplay.engine.bidders.campaign import Campaign
from bidreplay.engine.core.stored import STORED_FORMAT
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.pipeline.deferred_settlement import DeferredState
from bidreplay.engine.pipeline.pending import PendingDecision
from bidreplay.replay.output.atomic import replace_file

STATE_VERSION = 1
_FORMAT_NAME = "bidreplay decider state"
_MAX_HEADER_BYTES = 1000
_DIGEST_LENGTH = 16
_UNCHECKED_KEYS = {"file", "module_digest"}
"""A floors file may move, and the code of a custom policy may be corrected."""


@with_config(STORED_FORMAT | ConfigDict(ser_json_inf_nan="strings"))
@dataclass
class DeciderState:
    settings: dict[str, str]
    """The result of `compute_setting_digests`."""
    model_id: str | None
    campaigns: dict[str, Campaign]
    """The budgets and values that the first model gave. They do not change with the model."""
    engine: DeferredState
    pending: dict[str, PendingDecision]
    """By key, from the oldest."""


_STATE_ADAPTER = TypeAdapter(DeciderState)


def compute_setting_digests(experiment: Experiment, auction: AuctionType) -> dict[str, str]:
    """Return a digest of each part of `experiment` that gives the state its meaning, in the order of the policies."""
    sections = {"window": experiment.window, **experiment.policies}
    tables = {
        name: section.model_dump(exclude_defaults=True, exclude=_UNCHECKED_KEYS) for name, section in sections.items()
    }
    tables["auction"] = {"type": auction, "shading": experiment.auction.shading}
    # A portfolio stores its campaigns by index.
    tables["the order of bidders"] = {
        "names": [name for name, config in experiment.bidders.items() if config.portfolio]
    }
    return {
        name: _compute_digest(json.dumps(table, sort_keys=True, default=str).encode())[:_DIGEST_LENGTH]
        for name, table in tables.items()
    }


def encode_state(state: DeciderState) -> bytes:
    return _STATE_ADAPTER.dump_json(state) + b"\n"


def write_state(path: Path, body: bytes) -> None:
    """Replace the file at `path` atomically. `body` is the result of `encode_state`."""
    if path.exists() and _read_header(path) is None:
        raise InputError(f"{path} exists and is not the state of a Decider, so it is not replaced. Pass another path.")
    header = {"format": _FORMAT_NAME, "version": STATE_VERSION, "sha256": _compute_digest(body)}
    replace_file(path, f"{json.dumps(header)}\n{body.decode()}")


def read_state(path: Path, settings: dict[str, str], origin: str) -> DeciderState:
    """Read a state. Raise `InputError` if it is damaged, is too new, or was saved with other `settings`."""
    header = _read_header(path)
    if header is None:
        raise InputError(f"{path} is damaged, or is not the state of a Decider. Pass a file that save_state wrote.")
    if header.get("version") != STATE_VERSION:
        raise InputError(
            f"{path} has format version {header.get('version')}, and this release reads version {STATE_VERSION}. "
            "Upgrade bidreplay."
        )
    body = path.read_bytes().partition(b"\n")[2]
    if _compute_digest(body) != header.get("sha256"):
        raise InputError(f"{path} is damaged: its content does not match its checksum. Restore it from a backup.")
    state = _STATE_ADAPTER.validate_json(body)
    if names := [name for name in settings | state.settings if settings.get(name) != state.settings.get(name)]:
        raise InputError(
            f"{path} was saved with another experiment: {origin} differs in {', '.join(names)}. "
            "Use that experiment, or start without a state, which also starts every budget again."
        )
    return state


def _read_header(path: Path) -> dict[str, object] | None:
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline(_MAX_HEADER_BYTES))
    except OSError as error:
        raise InputError(f"the state {path} cannot be read: {error.strerror}.") from None
    except ValueError:
        return None
    return header if isinstance(header, dict) and header.get("format") == _FORMAT_NAME else None


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
