import aiokafka.errors
import kafka.errors
import pytest

from bidreplay.engine.errors import InputError, ReplayFailedError
from bidreplay.replay.transport.errors import translate_kafka_error

pytestmark = pytest.mark.parametrize("errors", [kafka.errors, aiokafka.errors], ids=["kafka-python", "aiokafka"])


@pytest.mark.parametrize("resource", ["Topic", "Group", "Cluster"])
def test_authorization_failure_becomes_input_error(errors, resource):
    error = translate_kafka_error(getattr(errors, f"{resource}AuthorizationFailedError")("name"), "broker:9092")
    assert type(error) is InputError
    assert "Kafka at broker:9092 does not authorize this user" in str(error)


@pytest.mark.parametrize("error_name", ["RequestTimedOutError", "KafkaConnectionError"])
def test_other_failure_becomes_replay_failed_error_with_remedy(errors, error_name):
    error = translate_kafka_error(getattr(errors, error_name)(), "broker:9092", remedy="Restart it.")
    assert type(error) is ReplayFailedError
    assert str(error) == f"Kafka at broker:9092 failed: {error_name}(). Restart it."
