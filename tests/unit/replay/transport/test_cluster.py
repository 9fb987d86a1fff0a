"""Topic creation under a broker's policy on topic settings."""

import pytest
from kafka.errors import PolicyViolationError

from bidreplay import replay
from bidreplay.replay.transport import cluster

TOPICS = replay.topics({"floors": {"a": {"policy": "fixed", "floor": 1}}}, live="auctions").get_required_topics()


def create_topics(monkeypatch, find_violation):
    """Return each created topic's settings. `find_violation` returns the policy's reason to refuse them, if any."""
    created_configs = {}

    class AdminClient:
        def __init__(self, **_):
            self.close = lambda: None
            self.list_topics = lambda: list(created_configs)
            self.wait_for_topics = lambda names: None

        def create_topics(self, topics, raise_errors):
            [(name, options)] = topics.items()
            if reason := find_violation(options["configs"]):
                return {"topics": [{"error_code": PolicyViolationError.errno, "error_message": reason}]}
            created_configs[name] = options["configs"]
            return {"topics": [{"error_code": 0, "error_message": None}]}

    monkeypatch.setattr(cluster, "KafkaAdminClient", AdminClient)
    cluster.Cluster("127.0.0.1:9092").create_topics(TOPICS)
    return created_configs


def test_listed_settings_have_no_small_segments_or_dirty_ratio():
    for topic in TOPICS:
        assert topic.configs.get("segment.bytes", 2**30) >= 50 * 2**20
        assert "min.cleanable.dirty.ratio" not in topic.configs


@pytest.mark.parametrize("forbidden_keys", [{"segment.ms"}, {"segment.bytes"}, {"segment.ms", "segment.bytes"}])
def test_create_topics_omits_only_the_optional_settings_that_policy_forbids(monkeypatch, forbidden_keys):
    created_configs = create_topics(monkeypatch, lambda configs: " ".join(forbidden_keys & configs.keys()))
    assert created_configs == {
        topic.name: {key: str(value) for key, value in topic.configs.items() if key not in forbidden_keys}
        for topic in TOPICS
    }


def test_create_topics_quotes_reason_when_policy_forbids_required_setting(monkeypatch):
    with pytest.raises(replay.InputError, match=r"refused to create .* \(POLICY_VIOLATION: no compaction here\)"):
        create_topics(monkeypatch, lambda configs: "no compaction here" if "cleanup.policy" in configs else None)
