"""The names and settings of the topics and consumer groups that an experiment needs."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Self

from bidreplay.engine.core.config import BaseConfig
from bidreplay.engine.core.notices import NOTICE_TYPES
from bidreplay.engine.core.tagged_json import encode_tagged_json
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.requirements import ModelInfo
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.replay.transport.wire import WIRE_VERSION

EVENT_PARTITION_COUNT = 12
UNJOINED_ROLE = "unjoined"
NOTICE_ROLES = {"wins": UNJOINED_ROLE, "losses": UNJOINED_ROLE, "clicks": "impressions", "conversions": "clicked"}
"""The role of the internal topic on which each type of notice meets its requests or events."""

_SHARED_ROLES = {"metrics", "decisions", "rejected"}
_FINGERPRINT_LENGTH = 12
_TOPIC_NAME_PATTERN = re.compile(r"[\w.-]{1,249}", re.ASCII)
_RUN_NAME_PATTERN = re.compile(r"[\w.-]{1,100}", re.ASCII)
_DERIVED_RUN_ID_PATTERN = re.compile(r"live-(?P<fingerprint>[0-9a-f]{12})-[0-9a-f]{6}")

_HOUR_MS = 3_600_000
_DAY_MS = 24 * _HOUR_MS
_MIN_MANAGED_SEGMENT_BYTES = 50 * 2**20
"""Managed clusters refuse smaller segments."""
_OPTIONAL_CONFIG_KEYS = ("segment.ms", "segment.bytes")
"""The settings that only save disk space and recovery time."""
# Segments are small, because the broker deletes or compacts only closed segments.
_TRANSIENT_TOPIC_CONFIG = {"retention.ms": _DAY_MS, "segment.ms": _HOUR_MS, "segment.bytes": 2**27}
_STATE_TOPIC_CONFIG = {"cleanup.policy": "compact", "segment.ms": 600_000, "segment.bytes": _MIN_MANAGED_SEGMENT_BYTES}
_METRICS_TOPIC_CONFIG = {"cleanup.policy": "compact,delete", "retention.ms": 30 * _DAY_MS, "segment.ms": _HOUR_MS}
_STATUS_TOPIC_CONFIG = _METRICS_TOPIC_CONFIG | {"retention.ms": 7 * _DAY_MS}
_REJECTED_TOPIC_CONFIG = {"retention.ms": 7 * _DAY_MS}


@dataclass(frozen=True)
class TopicSpec:
    """The name, Kafka configuration and partition count with which a topic is created."""

    name: str
    configs: Mapping[str, object]
    partitions: int = 1

    def iter_config_alternatives(self) -> Iterator[dict[str, object]]:
        """Yield `configs`, and then `configs` without each combination of its optional keys, smallest first."""
        optional_keys = [key for key in _OPTIONAL_CONFIG_KEYS if key in self.configs]
        for omitted_count in range(len(optional_keys) + 1):
            for omitted_keys in combinations(optional_keys, omitted_count):
                yield {key: value for key, value in self.configs.items() if key not in omitted_keys}


def get_metrics_topic(prefix: str) -> TopicSpec:
    """Return the spec of the metrics topic, which all experiments with `prefix` share."""
    return TopicSpec(f"{prefix}.metrics", _METRICS_TOPIC_CONFIG)


def get_status_topic(prefix: str) -> TopicSpec:
    """Return the spec of the topic on which all workers with `prefix` report their status."""
    return TopicSpec(f"{prefix}.status", _STATUS_TOPIC_CONFIG)


def get_test_topic(name: str) -> TopicSpec:
    """Return the spec of the topic that `publish --live` writes to."""
    _check_topic_name("live", name)
    return TopicSpec(name, _TRANSIENT_TOPIC_CONFIG)


def create_live_option_error(option: str) -> InputError:
    """Return the error for an `option` that was given without --live."""
    return InputError(f"{option} applies only to live traffic. Add --live TOPIC.")


def check_notice_topics(live: str | None, named_topics: Mapping[str, str | None]) -> dict[str, str]:
    """Return the notice types that have a topic, with that topic. Raise `InputError` unless all topics differ."""
    notice_topics = {name: topic for name in NOTICE_TYPES if (topic := named_topics.get(name)) is not None}
    options_by_topic = {live: "live"}
    for option, topic in notice_topics.items():
        if live is None:
            raise create_live_option_error(f"--{option}")
        _check_topic_name(option, topic)
        if options_by_topic.setdefault(topic, option) != option:
            raise InputError(f'--{options_by_topic[topic]} and --{option} both name "{topic}". Use two topics.')
    return notice_topics


def _check_topic_name(option: str, name: str) -> None:
    if not _TOPIC_NAME_PATTERN.fullmatch(name) or name in {".", ".."}:
        raise InputError(f'--{option} must be a topic name of letters, digits, ".", "_" or "-", got "{name}".')


def _compute_join_retentions_ms(experiment: Experiment, notice_topics: Mapping[str, str]) -> dict[str, int]:
    """Return how long each input topic of the joining steps must keep its records, by role.

    A step rebuilds its buffers from records that are as old as its own timeout plus those of the steps before it.
    """
    if not notice_topics and not experiment.log.group_by:
        return {}
    retention_ms = _DAY_MS + 2 * experiment.join.get_timeout_ms("wins", experiment.log)
    retentions_ms = {UNJOINED_ROLE: retention_ms}
    for notice_type in notice_topics:
        if NOTICE_ROLES[notice_type] != UNJOINED_ROLE:
            retention_ms += experiment.join.get_timeout_ms(notice_type, experiment.log)
            retentions_ms[NOTICE_ROLES[notice_type]] = retention_ms
    return retentions_ms


def dump_fingerprinted_sections(experiment: Experiment, *, is_live: bool) -> dict[str, dict[str, Any]]:
    """Return the non-default settings on which the workers depend, by section or policy."""
    sections: dict[str, BaseConfig] = {
        "auction": experiment.auction,
        "window": experiment.window,
        "report": experiment.report,
        **experiment.policies,
    }
    if is_live:
        # In a replay the publisher maps the columns, so the workers do not depend on this section.
        sections["log"] = experiment.log
        if experiment.join.model_dump(exclude_defaults=True):
            sections["join"] = experiment.join
    return {name: section.model_dump(exclude_defaults=True) for name, section in sections.items()}


@dataclass(frozen=True)
class TopicSet:
    """The topics and consumer groups of one experiment. Index it by role, as in `topics["scored"]`, to get a name.

    Attributes:
        prefix: The prefix of every name.
        fingerprint: A hash of the experiment, the model and `source`. Internal names include it, so that workers
            which differ in any of the three never share a topic. A named run has its name instead.
        source: The live topic, or None for replays.
        run_id: The id of a named run, or None if the run's id is derived from its topics.
        notice_topics: The source topic of each notice type that the run joins.
        join_retentions_ms: The retention of each topic that a joining step reads, by role. Empty without a join.
    """

    prefix: str
    fingerprint: str
    source: str | None
    run_id: str | None = None
    notice_topics: Mapping[str, str] = field(default_factory=dict)
    join_retentions_ms: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def from_experiment(
        cls,
        prefix: str,
        experiment: Experiment,
        model: ModelInfo | None,
        source: str | None = None,
        notice_topics: Mapping[str, str | None] | None = None,
    ) -> Self:
        """Compute the fingerprint. Any change to the hashed content gives running experiments empty state."""
        section_values = dump_fingerprinted_sections(experiment, is_live=source is not None)
        identity: list[object] = [WIRE_VERSION, model.id if model else None, section_values, source]
        if joined_topics := check_notice_topics(source, notice_topics or {}):
            identity.append(joined_topics)
        digest = hashlib.sha256(encode_tagged_json(identity, sort_keys=True).encode()).hexdigest()
        retentions_ms = {} if source is None else _compute_join_retentions_ms(experiment, joined_topics)
        return cls(prefix, digest[:_FINGERPRINT_LENGTH], source, None, joined_topics, retentions_ms)

    def with_run_name(self, run_name: str | None) -> Self:
        """Return the topics of the live run `run_name`, which may also be the id of a run that has no name."""
        if run_name is None:
            return self
        if not self.is_live:
            raise create_live_option_error("--run")
        if not _RUN_NAME_PATTERN.fullmatch(run_name):
            raise InputError(f'--run must be 1 to 100 letters, digits, ".", "_" or "-", got "{run_name}".')
        if match := _DERIVED_RUN_ID_PATTERN.fullmatch(run_name):
            return replace(self, fingerprint=match["fingerprint"])
        return replace(self, fingerprint=run_name, run_id=run_name)

    def __getitem__(self, role: str) -> str:
        return f"{self.prefix}.{role}" if role in _SHARED_ROLES else f"{self.prefix}.{role}.{self.fingerprint}"

    @property
    def is_live(self) -> bool:
        return self.source is not None

    @property
    def has_join(self) -> bool:
        """Whether the run joins notices or groups bids."""
        return bool(self.join_retentions_ms)

    @property
    def internal(self) -> list[TopicSpec]:
        """The topics that belong to this experiment alone."""
        specs = [] if self.is_live else [TopicSpec(self["events"], _TRANSIENT_TOPIC_CONFIG, EVENT_PARTITION_COUNT)]
        for role, retention_ms in self.join_retentions_ms.items():
            specs.append(TopicSpec(self[role], _TRANSIENT_TOPIC_CONFIG | {"retention.ms": retention_ms}))
        specs.append(TopicSpec(self["scored"], _TRANSIENT_TOPIC_CONFIG))
        specs.append(TopicSpec(self["settled"], _TRANSIENT_TOPIC_CONFIG))
        specs.append(TopicSpec(self["state"], _STATE_TOPIC_CONFIG))
        return specs

    @property
    def groups(self) -> list[str]:
        """The names of the consumer groups. The "intake" group reads the live topic."""
        return [self["workers"], self["intake"]] if self.is_live else [self["workers"]]

    def get_required_topics(self, *, publish_decisions: bool = True) -> list[TopicSpec]:
        """Return the internal topics, and the shared topics that the workers write to."""
        specs = [*self.internal, get_metrics_topic(self.prefix)]
        if self.is_live:
            specs.append(TopicSpec(self["rejected"], _REJECTED_TOPIC_CONFIG))
            if publish_decisions:
                specs.append(TopicSpec(self["decisions"], _TRANSIENT_TOPIC_CONFIG))
        return specs
