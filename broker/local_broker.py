"""Runs a single Apache Kafka node on the loopback interface, for the tests, the benchmarks and `make broker`.

The Kafka libraries come from KAFKA_HOME if it is set, and otherwise from Maven. The data is deleted on exit.
"""

import argparse
import base64
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import Self

_POM_PATH = Path(__file__).resolve().with_name("pom.xml")
_LIBRARY_DIRECTORY = _POM_PATH.parents[1] / ".broker" / "libs"
_START_TIMEOUT_SECONDS = 90

_JAVA_OPTIONS = ("-Xmx1g", "-Xmn24m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1")
"""A small young generation keeps pauses short. The optimizing compiler would take a core from the clients."""
_PROPERTIES_TEMPLATE = """\
process.roles=broker,controller
node.id=1
listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}
advertised.listeners=PLAINTEXT://127.0.0.1:{port}
controller.listener.names=CONTROLLER
controller.quorum.voters=1@127.0.0.1:{controller_port}
log.dirs={data_directory}
auto.create.topics.enable=false
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
group.initial.rebalance.delay.ms=0
log.cleaner.backoff.ms=1000
"""


class NoBrokerError(Exception):
    """A prerequisite of the broker is missing: Java, the Kafka libraries or a free port."""


class LocalBroker:
    """A context manager that runs a broker at `address`.

    Args:
        port: The port to listen on. The default is any free port.
        extra_properties: Lines to append to server.properties. They may contain {port} and {controller_port}.
    """

    def __init__(self, port: int | None = None, extra_properties: str = "") -> None:
        self._port = port or find_free_port()
        self.address = f"127.0.0.1:{self._port}"
        self._properties_template = _PROPERTIES_TEMPLATE + extra_properties
        self._java_command = ["java", *_JAVA_OPTIONS, "-cp", str(_get_library_directory() / "*")]

    def __enter__(self) -> Self:
        if self._is_listening():
            raise NoBrokerError(f"{self.address} is in use. Choose another port.")
        self._directory = Path(tempfile.mkdtemp(prefix="bidreplay-broker-"))
        self._properties_path = self._directory / "server.properties"
        properties = self._properties_template.format(
            port=self._port, controller_port=find_free_port(), data_directory=self._directory / "data"
        )
        self._properties_path.write_text(properties)
        self._format_storage()
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self._directory)

    def start(self) -> None:
        """Start `process` and wait until it listens. After `kill`, this restarts the broker with the same data."""
        log_path = self._directory / "broker.log"
        with log_path.open("ab") as log_file:
            command = [*self._java_command, "kafka.Kafka", str(self._properties_path)]
            self.process = subprocess.Popen(command, stdout=log_file, stderr=log_file)
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while not self._is_listening():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                raise RuntimeError(f"The broker did not start:\n{log_path.read_text()[-3000:]}")
            time.sleep(0.1)

    def kill(self) -> None:
        """Kill `process` and wait for it to exit. The data is kept."""
        self.process.kill()
        self.process.wait()

    def _format_storage(self) -> None:
        # The id is 22 characters of base64. The first is fixed, because a leading "-" would be parsed as an option.
        cluster_id = "A" + base64.urlsafe_b64encode(uuid.uuid4().bytes).decode()[1:22]
        arguments = ["kafka.tools.StorageTool", "format", "-t", cluster_id, "-c", str(self._properties_path)]
        result = subprocess.run([*self._java_command, *arguments], capture_output=True, text=True)
        if result.returncode:
            shutil.rmtree(self._directory)
            raise NoBrokerError(f"Kafka 4 did not run (it is tested on Java 25):\n{result.stderr[-1000:]}")

    def _is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0


def find_free_port() -> int:
    """Return a loopback TCP port that is currently unused."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _get_library_directory() -> Path:
    if not shutil.which("java"):
        raise NoBrokerError("Java is missing. Install a Java 25 runtime.")
    if kafka_home := os.environ.get("KAFKA_HOME"):
        return Path(kafka_home, "libs")
    with _POM_PATH.open("rb") as pom_file:
        fcntl.flock(pom_file, fcntl.LOCK_EX)  # Parallel test processes must not download at the same time.
        pom = pom_file.read()
        # The copy records which pom.xml the libraries were downloaded for.
        pom_copy_path = _LIBRARY_DIRECTORY / "pom.xml"
        if not pom_copy_path.is_file() or pom_copy_path.read_bytes() != pom:
            _download_libraries()
            pom_copy_path.write_bytes(pom)
    return _LIBRARY_DIRECTORY


def _download_libraries() -> None:
    if not shutil.which("mvn"):
        raise NoBrokerError("Maven is missing. Install it, or set KAFKA_HOME to an unpacked Kafka 4.")
    shutil.rmtree(_LIBRARY_DIRECTORY, ignore_errors=True)
    command = ["mvn", "-q", "-B", "dependency:copy-dependencies", f"-DoutputDirectory={_LIBRARY_DIRECTORY}"]
    result = subprocess.run(command, cwd=_POM_PATH.parent, capture_output=True, text=True)
    if result.returncode:
        raise NoBrokerError(f"Maven could not download Kafka:\n{result.stdout[-1000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=9092)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with LocalBroker(parser.parse_args().port) as broker:
            print(f"Kafka is listening on {broker.address}. Stop it with Ctrl-C.", flush=True)
            broker.process.wait()
    except NoBrokerError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
