"""Translates the exceptions of kafka-python and aiokafka into errors that tell the user what to do."""

import asyncio
import ssl
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from kafka import errors as kafka_errors

from bidreplay.engine.errors import InputError, ReplayFailedError
from bidreplay.replay.transport.oauth import TokenError
from bidreplay.replay.transport.security import SecurityConfig

# Both libraries expose the Kafka protocol's error code as `errno`, so these codes identify the errors of either.
_AUTHORIZATION_ERROR_CODES = {
    kafka_errors.TopicAuthorizationFailedError.errno,
    kafka_errors.GroupAuthorizationFailedError.errno,
    kafka_errors.ClusterAuthorizationFailedError.errno,
}
_PROBE_TIMEOUT_MS = 2000


def translate_kafka_error(
    error: BaseException, address: str, remedy: str = "Check the broker, and try again."
) -> InputError | ReplayFailedError:
    """Return an `InputError` for an authorization failure, and otherwise a `ReplayFailedError` that states `remedy`."""
    if getattr(error, "errno", None) in _AUTHORIZATION_ERROR_CODES:
        return InputError(
            f"Kafka at {address} does not authorize this user ({error!r}). "
            "Grant the permissions that docs/kafka.md lists."
        )
    return ReplayFailedError(f"Kafka at {address} failed: {error!r}. {remedy}")


@contextmanager
def translate_client_errors(address: str) -> Iterator[None]:
    """Apply `translate_kafka_error` to any kafka-python error that the block raises."""
    try:
        yield
    except kafka_errors.KafkaError as error:
        raise translate_kafka_error(error, address) from None


def create_topic_refusal_error(
    address: str, topic: str, replication_factor: int | None, error_code: int, broker_message: str | None
) -> InputError:
    """Return the error for a broker's refusal to create `topic`. It quotes the broker's reason."""
    error_name = kafka_errors.for_code(error_code).message
    reason = f"{error_name}: {broker_message}" if broker_message else error_name
    if error_code == kafka_errors.InvalidReplicationFactorError.errno:
        return InputError(
            f"Kafka at {address} has too few brokers for the replication factor "
            f"({replication_factor or "the broker's default"}) of {topic} ({reason}). "
            "Pass a lower --replication-factor."
        )
    if error_code in _AUTHORIZATION_ERROR_CODES:
        problem = f"has no topic {topic}, and does not let this user create it"
    else:
        problem = f"refused to create the topic {topic}"
    return InputError(
        f"Kafka at {address} {problem} ({reason}). `bidreplay topics` lists the topics that an operator must create."
    )


def diagnose_connection_failure(address: str, security: SecurityConfig) -> str:
    """Return a message that explains why a client could not connect to `address`.

    kafka-python only logs the cause, so this connects once more with aiokafka, which raises it.
    """
    # Imported here so that commands which use only kafka-python do not load aiokafka.
    from aiokafka import errors as aiokafka_errors
    from aiokafka.conn import create_conn

    async def connect() -> None:
        host, _, port = address.split(",")[0].rpartition(":")
        connection = await create_conn(
            host.strip("[]"),
            int(port),
            request_timeout_ms=_PROBE_TIMEOUT_MS,
            **security.get_client_config(is_async=True),
        )
        connection.close()

    prefix = security.environment_prefix
    token_rejection = (
        f"Kafka at {address} rejected the OAUTHBEARER token. Check that the listener enables this mechanism and "
        f"accepts the token's issuer and audience, and check {prefix}_SCOPE and {prefix}_EXTENSIONS."
    )
    try:
        # The calling thread may already be running an event loop.
        with ThreadPoolExecutor(1) as executor:
            executor.submit(asyncio.run, connect()).result()
        if security.token_provider is not None:
            # aiokafka does not read the broker's answer to a token, so it connects even with an invalid one.
            return token_rejection
    except TokenError as error:
        return str(error)
    except aiokafka_errors.SaslAuthenticationFailed, aiokafka_errors.UnsupportedSaslMechanismError:
        if security.token_provider is not None:
            return token_rejection
        return (
            f"Kafka at {address} rejected the username or password (mechanism {security.mechanism}). "
            f"Check {prefix}_USERNAME, {prefix}_PASSWORD and {prefix}_MECHANISM."
        )
    except ssl.SSLCertVerificationError as error:
        return f"the certificate of {address} is not trusted ({error.verify_message}). Set {prefix}_CA_FILE."
    except ssl.SSLError, ConnectionResetError, aiokafka_errors.KafkaError:
        pass
    except OSError:
        return f"no Kafka broker answers at {address}. Check the address, or start one with `make broker`."
    return (
        f"{address} accepts connections, but does not respond as a Kafka broker. "
        f"Check that {prefix}_TLS and {prefix}_USERNAME match the listener's TLS and SASL settings."
    )
