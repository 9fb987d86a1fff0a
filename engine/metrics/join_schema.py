"""The part of a progress record that describes the live join. Its keys are a stored format."""

from typing import TypedDict

from pydantic import NonNegativeInt


class NoticeMetrics(TypedDict):
    """The records of one notice topic: read = matched + repeated + orphaned + rejected + pending."""

    read: NonNegativeInt
    matched: NonNegativeInt
    early: NonNegativeInt
    """The matched notices that arrived before their request."""
    repeated: NonNegativeInt
    """The notices whose auction already had one."""
    orphaned: NonNegativeInt
    """The notices for which no eligible request arrived within the timeout."""
    rejected: NonNegativeInt
    pending: NonNegativeInt
    expired: NonNegativeInt
    """The offsets that were skipped with --accept-gaps. They are not part of `read`."""


class JoinMetrics(TypedDict):
    """The state of the live join."""

    backlog: NonNegativeInt
    """The number of source records that wait for `join.win_timeout`."""
    final_position: NonNegativeInt
    """No click or conversion can revise an event before this position. At `position`, the totals are final so far."""
    evicted: NonNegativeInt
    """The rows and windows that were dropped early, from a full buffer or after a gap. They can miss notices."""
    notices: dict[str, NoticeMetrics]
    """The counts by notice type."""
