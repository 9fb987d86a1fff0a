"""SASL over TLS, with an operator who creates the topics and grants only the permissions in docs/kafka.md."""

import subprocess
import time
from contextlib import closing

import pytest
from helpers import get_comparable_summary, run_cli, write_file
from http_services import TokenEndpoint, serve_json
from kafka import KafkaAdminClient
from kafka.admin import (
    ACL,
    ACLOperation,
    ACLPermissionType,
    ACLResourcePatternType,
    ResourcePattern,
    ResourceType,
    UserScramCredentialUpsertion,
)
from kafka_helpers import consume_json, create_topic, send_records, wait_for_live_totals, wait_until_ready
from local_broker import LocalBroker, find_free_port

from bidreplay import agents, replay

PASSWORD = "correct-horse"
PROPERTIES_TEMPLATE = """\
listeners=PLAINTEXT://127.0.0.1:{{port}},CONTROLLER://127.0.0.1:{{controller_port}},SASL_SSL://127.0.0.1:{secure_port}
advertised.listeners=PLAINTEXT://127.0.0.1:{{port}},SASL_SSL://127.0.0.1:{secure_port}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512,OAUTHBEARER
listener.name.sasl_ssl.oauthbearer.sasl.jaas.config=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";
listener.name.sasl_ssl.oauthbearer.connections.max.reauth.ms=60000
listener.name.sasl_ssl.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required user_shadow="{password}";
listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
ssl.keystore.type=PEM
ssl.keystore.location={keystore_path}
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS
"""  # noqa: E501


@pytest.fixture(scope="module")
def secure_broker(broker, tmp_path_factory):
    """A broker with a SASL_SSL listener at `secure_address`. The operator uses the plaintext `address`."""
    directory = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out ca.pem -subj /CN=test -days 2 -addext"
    subprocess.run([*command.split(), "subjectAltName=IP:127.0.0.1"], cwd=directory, check=True, capture_output=True)
    keystore_path = directory / "keystore.pem"
    keystore_path.write_text((directory / "key.pem").read_text() + (directory / "ca.pem").read_text())
    secure_port = find_free_port()
    properties = PROPERTIES_TEMPLATE.format(secure_port=secure_port, password=PASSWORD, keystore_path=keystore_path)
    with LocalBroker(extra_properties=properties) as local_broker:
        with closing(KafkaAdminClient(bootstrap_servers=local_broker.address)) as admin:
            admin.alter_user_scram_credentials([UserScramCredentialUpsertion("shadow", "SCRAM-SHA-512", PASSWORD)])
        local_broker.secure_address = f"127.0.0.1:{secure_port}"
        local_broker.ca_path = directory / "ca.pem"
        yield local_broker


@pytest.fixture(autouse=True)
def _write_experiment(_use_temp_directory):
    write_file("experiment.toml", '[floors.flat]\npolicy = "fixed"\nfloor = 2')


@pytest.fixture
def set_credentials(secure_broker, monkeypatch):
    """A function that puts valid credentials, with any overrides, into the environment."""

    def set_variables(environment_prefix="BIDREPLAY_KAFKA", **overrides):
        defaults = {
            "USERNAME": "shadow",
            "PASSWORD_FILE": write_file("secret", PASSWORD + "\n"),
            "CA_FILE": secure_broker.ca_path,
        }
        for name, value in (defaults | overrides).items():
            monkeypatch.setenv(f"{environment_prefix}_{name}", str(value))

    return set_variables


@pytest.fixture
def token_endpoint(secure_broker, monkeypatch):
    """A token endpoint whose valid credentials are in the environment."""
    endpoint = TokenEndpoint("shadow", PASSWORD)
    with serve_json(endpoint.handle_request) as url:
        variables = {"TOKEN_URL": url, "CLIENT_ID": "shadow", "CLIENT_SECRET": PASSWORD}
        for name, value in (variables | {"CA_FILE": secure_broker.ca_path}).items():
            monkeypatch.setenv(f"BIDREPLAY_KAFKA_{name}", str(value))
        yield endpoint


def grant_permissions(broker, resource_type, name_prefix, *operations):
    pattern = ResourcePattern(ResourceType[resource_type], name_prefix, ACLResourcePatternType.PREFIXED)
    acls = [
        ACL("User:shadow", "*", ACLOperation[operation], ACLPermissionType.ALLOW, pattern) for operation in operations
    ]
    with closing(KafkaAdminClient(bootstrap_servers=broker.address)) as admin:
        admin.create_acls(acls)


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-512"])
def test_run_succeeds_once_operator_has_created_topics(secure_broker, set_credentials, prefix, mechanism):
    set_credentials(MECHANISM=mechanism)
    log = write_file("log.csv", "price\n1\n3\n")
    grant_permissions(secure_broker, "TOPIC", f"{prefix}.", "READ", "WRITE")
    grant_permissions(secure_broker, "GROUP", f"{prefix}.", "READ")
    with pytest.raises(replay.InputError, match="does not let this user create it"):
        agents.run(log, "experiment.toml", kafka=secure_broker.secure_address, prefix=prefix)
    for line in run_cli("topics", "-c", "experiment.toml", "--prefix", prefix).stdout.splitlines():
        _, topic, _, partition_count, *_ = line.split()
        create_topic(secure_broker, topic, int(partition_count))
    summary = agents.run(log, "experiment.toml", kafka=secure_broker.secure_address, prefix=prefix)
    assert get_comparable_summary(summary) == get_comparable_summary(replay.run(log, "experiment.toml"))


def test_source_cluster_requires_only_read_permissions(secure_broker, set_credentials, start_worker, broker, prefix):
    set_credentials("BIDREPLAY_SOURCE_KAFKA")
    topic = create_topic(secure_broker, f"{prefix}-auctions")
    options = ["--live", topic, "--source-kafka", secure_broker.secure_address]
    grant_permissions(secure_broker, "TOPIC", topic, "READ")
    unauthorized_worker = start_worker(*options)
    assert unauthorized_worker.wait(30) == 2
    assert "does not authorize this user" in unauthorized_worker.stderr.read()

    grant_permissions(secure_broker, "GROUP", f"{prefix}.", "READ")
    wait_until_ready(start_worker(*options))
    send_records(secure_broker, topic, [{"id": "a", "price": 3}])
    _, totals = wait_for_live_totals(broker, prefix, 1)
    assert totals["floors"]["flat"]["picp"] == 1
    assert consume_json(broker, f"{prefix}.decisions")[0]["floors"] == {"flat": 2}


def test_every_client_authenticates_with_tokens_that_expire(secure_broker, token_endpoint, start_worker, prefix):
    token_endpoint.lifetime_seconds = 4
    grant_permissions(secure_broker, "TOPIC", prefix, "READ", "WRITE", "CREATE")
    grant_permissions(secure_broker, "GROUP", f"{prefix}.", "READ")
    topic = create_topic(secure_broker, f"{prefix}-auctions")
    connection = {"kafka": secure_broker.secure_address, "prefix": prefix}
    worker = wait_until_ready(start_worker("--live", topic, "--run", "tokens", kafka=secure_broker.secure_address))
    log = write_file("log.csv", "price\n1\n3\n")
    for read_count in (2, 4):
        replay.publish(log, "experiment.toml", live=topic, **connection)
        progress, totals = wait_for_live_totals(secure_broker, prefix, read_count)
        assert (progress["events"]["replayed"], totals["floors"]["flat"]["picp"]) == (read_count, 0.5)
        time.sleep(token_endpoint.lifetime_seconds)  # The broker ends each session when its token expires.
    assert next(replay.watch(**connection)).run == "tokens"
    assert worker.poll() is None


@pytest.mark.parametrize(
    ("client_secret", "lifetime_seconds", "message"),
    [("wrong-horse", 60, r"refused the request for a token \(invalid_client\)"), (PASSWORD, -60, "rejected the OAUTH")],
)
def test_token_error_states_cause_without_secret(
    secure_broker, token_endpoint, monkeypatch, client_secret, lifetime_seconds, message
):
    monkeypatch.setenv("BIDREPLAY_KAFKA_CLIENT_SECRET", client_secret)
    token_endpoint.lifetime_seconds = lifetime_seconds
    with pytest.raises(replay.InputError, match=message) as error_info:
        replay.watch(kafka=secure_broker.secure_address)
    assert "horse" not in str(error_info.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"PASSWORD_FILE": "", "PASSWORD": "wrong-horse"}, "rejected the username or password"),
        ({"PASSWORD_FILE": "", "PASSWORD": "wrong-horse", "MECHANISM": "plain"}, "rejected the username or password"),
        ({"CA_FILE": ""}, "is not trusted"),
        ({"TLS": "false"}, "match the listener's TLS and SASL settings"),
        ({"PASSWORD_FILE": "missing"}, "BIDREPLAY_KAFKA_PASSWORD_FILE cannot be used"),
    ],
)
def test_authentication_error_states_cause_without_password(secure_broker, set_credentials, overrides, message):
    set_credentials(**overrides)
    result = run_cli("serve", "-c", "experiment.toml", "--kafka", secure_broker.secure_address, timeout=30)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert message in result.stderr
    assert "horse" not in result.stderr
