"""Publishes a buyer's day as separate topics to real workers while faults are injected, and waits for its totals."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from cli_process import CliProcess
from helpers import wait_until
from kafka_helpers import collect_totals, consume_metrics, create_topic, wait_until_ready
from live_simulation import select_latest_records

from bidreplay import replay

NOTICE_PARTITION_COUNTS = {"wins": 3, "losses": 2, "clicks": 2, "conversions": 1}


class JoinCluster(ExitStack):
    """The source topics and the workers of one run. The workers are killed when the context exits."""

    def __init__(self, broker, prefix, config, model=None):
        super().__init__()
        self._broker = broker
        self._prefix = prefix
        self._config = config
        self._model = model
        self._topics = {"live": create_topic(broker, f"{prefix}-requests")}
        for notice_type, partition_count in NOTICE_PARTITION_COUNTS.items():
            self._topics[notice_type] = create_topic(broker, f"{prefix}-{notice_type}", partition_count)
        self._workers = []

    def add_worker(self):
        options = {"config": self._config, "model": self._model, "kafka": self._broker.address, "prefix": self._prefix}
        arguments = [f"--{name}={value}" for name, value in (options | self._topics).items() if value is not None]
        worker = CliProcess("serve", *arguments)
        self.callback(worker.communicate)
        self.callback(worker.kill)
        self._workers.append(wait_until_ready(worker))

    def kill_worker(self):
        """Kill the oldest worker, and start another if it was the only one."""
        self._workers.pop(0).kill()
        if not self._workers:
            self.add_worker()

    def rebalance(self):
        """Add a second worker, or stop the older of two."""
        if len(self._workers) == 1:
            self.add_worker()
        else:
            self._workers.pop(0).terminate()

    def restart_broker(self):
        self._broker.kill()
        self._broker.start()

    def publish_log(self, log, speed, faults, max_interval_seconds, seed=0):
        """Publish `log`, and call each of `faults` after a random interval, beginning with the first record."""
        rng, task_names = random.Random(seed), set()
        with ThreadPoolExecutor() as executor:
            future = executor.submit(
                replay.publish,
                log,
                self._config,
                self._model,
                kafka=self._broker.address,
                speed=speed,
                patience=120,
                progress=lambda task_name, done, total: task_names.add(task_name),
                **self._topics,
            )
            wait_until(lambda: "Publishing" in task_names or future.done())
            for inject_fault in faults:
                time.sleep(rng.uniform(max_interval_seconds / 2, max_interval_seconds))
                inject_fault()
        future.result()

    def wait_for_final_records(self, event_count, timeout):
        """Wait until no notice can revise the first `event_count` events. Return the progress, totals and windows."""
        latest = {}

        def is_final():
            assert [worker.poll() for worker in self._workers] == [None] * len(self._workers)
            latest.update(select_latest_records(consume_metrics(self._broker, self._prefix)))
            return any(record["join"]["final_position"] == event_count for record in latest.get("progress", []))

        wait_until(is_final, timeout, poll_interval=2)
        return latest["progress"][0], collect_totals(latest["total"]), latest["window"]


def count_notices(log):
    """Return the number of rows in each side file of the generated `log`."""
    return {
        notice_type: len(log.with_suffix(f".{notice_type}.csv").read_text().splitlines()) - 1
        for notice_type in NOTICE_PARTITION_COUNTS
    }
