"""The `publish` command: sends a log to running workers as batches, or to a test topic as JSON records."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.core.events import EventBatch, RowCounts
from bidreplay.engine.core.notices import REQUEST_STREAM
from bidreplay.engine.core.progress import Progress, ignore_progress
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.requirements import check_model_present, infer_live_schema
from bidreplay.replay.defaults import DEFAULT_PREFIX, DEFAULT_STALL_TIMEOUT
from bidreplay.replay.experiment_loader import ExperimentSource
from bidreplay.replay.ingest.converter import RECORD_COLUMN
from bidreplay.replay.ingest.log import LogSource
from bidreplay.replay.ingest.rejections import RejectionWriter
from bidreplay.replay.ingest.stream import get_wall_time_ms
from bidreplay.replay.ingest.topic_records import STREAM_COLUMN, read_topic_records
from bidreplay.replay.job import ReplayJob
from bidreplay.replay.output.atomic import StrPath, create_output_directory, generate_run_id
from bidreplay.replay.publisher import publish_replay, throttle_batches
from bidreplay.replay.result_consumer import ResultConsumer
from bidreplay.replay.transport.cluster import Cluster
from bidreplay.replay.transport.producer import open_producer
from bidreplay.replay.transport.topics import TopicSet, check_notice_topics, get_test_topic

_MAX_PENDING_JSON_RECORDS = 10_000
_JSON_BATCH_SIZE = 4096


def publish(
    logs: LogSource,
    experiment: ExperimentSource = None,
    model: StrPath | None = None,
    *,
    kafka: str,
    live: str | None = None,
    wins: str | None = None,
    losses: str | None = None,
    clicks: str | None = None,
    conversions: str | None = None,
    speed: float | None = None,
    prefix: str = DEFAULT_PREFIX,
    replication_factor: int | None = None,
    patience: float = DEFAULT_STALL_TIMEOUT,
    progress: Progress = ignore_progress,
    on_topics: Callable[[Mapping[str, str]], None] = lambda notice_topics: None,
) -> tuple[str, RowCounts]:
    """Send a log to the workers that serve the same experiment and model, or to a live topic.

    Args:
        logs: The log files.
        experiment: A TOML file or its tables. The default is the experiment that `model` was trained for.
        model: The model directory.
        kafka: Bootstrap servers as HOST:PORT, separated by commas.
        live: A topic that receives one JSON record for each event, in place of a replay. It is created if missing.
        wins: The topic for the log's win notices, if it has them in side files. The default is `live` + ".wins".
        losses: The same for loss notices.
        clicks: The same for click notices.
        conversions: The same for conversion notices.
        speed: A multiple of the log's recorded event rate, or None for no limit.
        prefix: The prefix of topic and consumer group names.
        replication_factor: The replication factor of new topics, or None for the broker's default.
        patience: The seconds without progress after which the call raises `ReplayFailedError`.
        progress: A callback that receives progress updates.
        on_topics: A callback that receives the topic of each notice type before the first record is sent.

    Returns:
        The run id and the row counts. Any rejected rows are written to runs/ID/rejected.csv.
    """
    cluster = Cluster(kafka, prefix, replication_factor)
    job = ReplayJob.open(logs, experiment, model, use_default_policies=live is None)
    if speed is not None:
        if not speed > 0:  # The negation also rejects NaN.
            raise InputError(f"--speed must be above 0, got {speed:g}.")
        if "time" not in job.log.schema.roles:
            raise InputError(f"--speed requires a time column, and {job.log.paths[0]} has none. Set log.columns.time.")
    named_topics = {"wins": wins, "losses": losses, "clicks": clicks, "conversions": conversions}
    notice_topics = _select_notice_topics(job, live, named_topics)
    cluster.check_connection()
    on_topics(notice_topics)
    run_id = generate_run_id()
    output_directory = Path("runs", run_id)
    with create_output_directory(output_directory) as staging_directory:
        sender = _LogSender(job, cluster, staging_directory, speed, patience, progress)
        counts = sender.send_replay(run_id) if live is None else sender.send_json_records(live, notice_topics)
    if not counts.rejected:
        shutil.rmtree(output_directory)
    return run_id, counts


@dataclass(frozen=True)
class _LogSender:
    job: ReplayJob
    cluster: Cluster
    staging_directory: Path
    speed: float | None
    timeout_seconds: float
    progress: Progress

    def send_replay(self, run_id: str) -> RowCounts:
        job = self.job
        check_model_present(job.experiment, job.log.schema, job.model_info)
        topics = TopicSet.from_experiment(self.cluster.prefix, job.experiment, job.model_info)
        self.cluster.create_topics(topics.get_required_topics())
        with (
            job.prepare_replay(self.staging_directory, self.progress) as replay,
            self.cluster.open_consumer(topics["metrics"], from_beginning=False) as consumer,
        ):
            result_consumer = ResultConsumer(consumer, topics, run_id, self.timeout_seconds)
            publish_replay(self.cluster, replay, result_consumer, self.speed, self.progress)
        return replay.counts

    def send_json_records(self, topic: str, notice_topics: Mapping[str, str]) -> RowCounts:
        log = self.job.log
        _check_live_compatibility(self.job)
        topics = {REQUEST_STREAM: topic, **notice_topics}
        self.cluster.create_topics([get_test_topic(name) for name in topics.values()])
        rejection_writer = RejectionWriter(self.staging_directory)
        if notice_topics or log.mappings[0].group_by:
            with read_topic_records(log, rejection_writer, self.progress) as records:
                self._send_batches(records.iter_batches(), topics, records.counts.replayed + len(records.notices))
            return records.counts
        with log.read_events([], rejection_writer, self.progress, include_json_records=True) as events:
            self._send_batches(events.iter_batches(), topics, events.counts.replayed)
        return events.counts

    def _send_batches(self, batches: Iterator[EventBatch], topics: Mapping[str, str], record_count: int) -> None:
        """Send each record to the topic of its stream. Small batches keep the topics in step with each other."""
        if self.speed is not None:
            batches = throttle_batches(batches, self.speed)
        # A queue of unacknowledged requests would let their notices overtake them, by longer than an outage lasts.
        max_pending_count = 0 if len(topics) > 1 else _MAX_PENDING_JSON_RECORDS
        with ExitStack() as stack:
            producers = {
                stream: stack.enter_context(open_producer(self.cluster, topic, self.timeout_seconds, max_pending_count))
                for stream, topic in topics.items()
            }
            for batch in batches:
                for start in range(0, len(batch.rows), _JSON_BATCH_SIZE):
                    rows = batch.rows[start : start + _JSON_BATCH_SIZE]
                    # With one timestamp, an outage between two topics does not separate a request from its notices.
                    timestamp_ms = get_wall_time_ms()
                    for stream, producer in producers.items():
                        stream_rows = rows.filter(pc.equal(rows[STREAM_COLUMN], stream)) if len(topics) > 1 else rows
                        values = stream_rows[RECORD_COLUMN].view(pa.binary()).to_pylist()
                        producer.send_records((([], value) for value in values), timestamp_ms)
                    self.progress("Publishing", batch.start + start + len(rows), record_count)


def _select_notice_topics(job: ReplayJob, live: str | None, named_topics: Mapping[str, str | None]) -> dict[str, str]:
    """Return the topic of each notice type that the log has in side files."""
    notice_types = job.log.mappings[0].file.notice_files
    for notice_type in check_notice_topics(live, named_topics):
        if notice_type not in notice_types:
            raise InputError(
                f"--{notice_type} names a topic, but {job.log.paths[0]} has no side file of {notice_type}. "
                f"Set log.{notice_type}, or remove --{notice_type}."
            )
    if live is None:
        return {}
    return check_notice_topics(live, {name: named_topics[name] or f"{live}.{name}" for name in notice_types})


def _check_live_compatibility(job: ReplayJob) -> None:
    """Check that a live worker will read the JSON records as the same auctions that the log contains."""
    experiment = job.experiment
    mapping = job.log.mappings[0]
    if mapping.file.roles:
        raise InputError(f"--live cannot send {job.log.paths[0]}: a topic cannot be read as {mapping.file.format}.")
    if mapping.group_by and not experiment.log.group_by:
        raise InputError(
            f"each row of {job.log.paths[0]} is a bid, which a live worker cannot detect. "
            f"Add [log] group_by = {json.dumps(list(mapping.group_by))} to {experiment.origin}."
        )
    if not experiment.policies or job.is_model_missing:
        return
    auction_type = job.log.schema.auction
    if infer_live_schema(experiment, job.model_info).auction != auction_type:
        raise InputError(
            f"{job.log.paths[0]} contains {auction_type} auctions, but JSON records do not state the auction type. "
            f'Add [auction] type = "{auction_type}" to {experiment.origin}.'
        )
