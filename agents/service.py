"""The `serve` command: validates its arguments, creates the topics, and runs a worker."""

import asyncio
import gc
import logging
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from aiokafka.errors import KafkaError
from faust.exceptions import FaustError

from bidreplay.agents.aiokafka_patches import apply_aiokafka_patches
from bidreplay.agents.app import run_consumers
from bidreplay.agents.checkpointing import CheckpointingConsumer
from bidreplay.agents.context import WorkerContext
from bidreplay.agents.live.consumer import SourceConsumer
from bidreplay.agents.live.join_consumer import JoinSourceConsumer
from bidreplay.agents.live.source import SourceTopic, StartPosition, fetch_run_id
from bidreplay.agents.plan_cache import PlanCache
from bidreplay.agents.prometheus import PrometheusCollector
from bidreplay.agents.registration import register_worker
from bidreplay.agents.run_definition import RunDefinition
from bidreplay.agents.status import StatusPublisher
from bidreplay.agents.steps.replay import ScoreStep
from bidreplay.agents.steps.topology import STEP_NAMES, list_step_types
from bidreplay.agents.worker import FaustWorker
from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.core.parallel import raise_mmap_threshold
from bidreplay.engine.errors import InputError, format_suggestion
from bidreplay.engine.experiment.requirements import check_model_present, get_schema_with_all_roles
from bidreplay.replay.compatibility import check_currency, check_role_meanings
from bidreplay.replay.defaults import DEFAULT_PREFIX
from bidreplay.replay.experiment_loader import ExperimentSource, load_experiment_and_model
from bidreplay.replay.ingest.live_join import JoiningReader
from bidreplay.replay.ingest.stream import LiveReader
from bidreplay.replay.output.atomic import StrPath
from bidreplay.replay.transport.cluster import Cluster
from bidreplay.replay.transport.errors import translate_kafka_error
from bidreplay.replay.transport.security import SOURCE_KAFKA_ENVIRONMENT_PREFIX
from bidreplay.replay.transport.status_topic import create_status_topic
from bidreplay.replay.transport.topics import TopicSet, create_live_option_error


def serve(
    experiment: ExperimentSource = None,
    model: StrPath | None = None,
    *,
    kafka: str,
    live: str | None = None,
    wins: str | None = None,
    losses: str | None = None,
    clicks: str | None = None,
    conversions: str | None = None,
    source_kafka: str | None = None,
    schema_registry: str | None = None,
    start: StartPosition = "end",
    run: str | None = None,
    accept_gaps: bool = False,
    decisions: bool = True,
    only: Sequence[str] | None = None,
    prefix: str = DEFAULT_PREFIX,
    replication_factor: int | None = None,
    metrics_port: int | None = None,
    metrics_host: str = "127.0.0.1",
    on_ready: Callable[[str], None] = lambda description: None,
) -> None:
    """Run a worker until SIGTERM or SIGINT. This function must be called from the main thread.

    Args:
        experiment: A TOML file or its tables. The default is the experiment that `model` was trained for.
        model: The model directory.
        kafka: Bootstrap servers as HOST:PORT, separated by commas.
        live: A topic of JSON records to process. With None, the worker processes replays.
        wins: The topic of the win notices to join to the requests of `live`. It is on the same cluster.
        losses: The same for loss notices.
        clicks: The same for clicks, which revise the metrics after their events have been settled.
        conversions: The same for conversions.
        source_kafka: The bootstrap servers of the cluster that has `live`, if it is not `kafka`.
        schema_registry: The URL of the Schema Registry, for live topics that hold Avro records.
        start: Where a new live run starts reading. An existing run resumes from its checkpoints.
        run: The name of the live run. A worker continues the run of that name with its budgets and totals, also with
            another model or other policy code. With None, such a change starts a new run.
        accept_gaps: Whether a live run skips and counts records that expired unread. With False, it stops at them.
        decisions: Whether to publish the floors and bids of each live event.
        only: The steps to run, from "score", "settle" and "sum". The default is all three.
        prefix: The prefix of topic and consumer group names.
        replication_factor: The replication factor of new topics, or None for the broker's default.
        metrics_port: The port on which to serve Prometheus metrics, or None for no server.
        metrics_host: The address on which to serve them.
        on_ready: A callback that receives a one-line description once the worker has joined its consumer groups.
    """
    apply_aiokafka_patches()
    cluster = Cluster(kafka, prefix, replication_factor)
    step_names = _parse_step_names(only)
    is_scoring = ScoreStep.name in step_names
    for option, is_set in (
        ("--source-kafka", source_kafka is not None),
        ("--schema-registry", schema_registry is not None),
        ("--accept-gaps", accept_gaps),
        (f"--start {start}", start != "end"),
    ):
        if is_set and live is None:
            raise create_live_option_error(option)

    plan_cache = PlanCache(*load_experiment_and_model(experiment, model), publish_decisions=decisions)
    notice_topics = {"wins": wins, "losses": losses, "clicks": clicks, "conversions": conversions}
    own_topics = TopicSet.from_experiment(prefix, plan_cache.experiment, plan_cache.model_info, live, notice_topics)
    topics = own_topics.with_run_name(run)
    reader = None
    sources: list[SourceTopic] = []
    if live is None:
        # The log is not known yet, so assume that it has every optional column.
        _check_model(plan_cache, get_schema_with_all_roles(plan_cache.experiment))
    else:
        reader = _create_reader(live, topics, plan_cache)
        _check_model(plan_cache, reader.schema)
        check_currency(f'the topic "{live}"', reader.provenance.currency, plan_cache.experiment, plan_cache.model)
        plan_cache.get_plan(reader.schema)  # An invalid experiment must fail now, and not on the first record.
        if is_scoring:
            source_cluster = _open_source_cluster(cluster, source_kafka, schema_registry)
            sources = [SourceTopic.open(source_cluster, name, start) for name in (live, *topics.notice_topics.values())]
    if run is not None and topics.run_id is None and fetch_run_id(cluster, topics) != run:
        raise InputError(f"--run {run} no longer exists: its topics now hold {fetch_run_id(cluster, topics)}.")
    cluster.create_topics(topics.get_required_topics(publish_decisions=decisions))
    if live is not None and reader is not None:
        schema, currency = reader.schema, reader.provenance.currency
        parameters = plan_cache.get_own_parameters(schema)
        proposal = RunDefinition.from_worker(
            plan_cache.experiment, schema, live, currency, own_topics.fingerprint, parameters, topics.notice_topics
        )
        topics = register_worker(cluster, topics, plan_cache, schema, proposal)
        # The run's policy order decides the order of the reader's columns.
        reader = _create_reader(live, topics, plan_cache)
    prometheus = PrometheusCollector(plan_cache.model)
    status_topic = create_status_topic(cluster)
    live_run_id = (topics.run_id or fetch_run_id(cluster, topics)) if topics.is_live else None

    async def run_worker(temp_directory: str, description: str) -> BaseException | None:
        context = WorkerContext(plan_cache, cluster, topics, prometheus, accept_gaps=accept_gaps)
        consumers: list[CheckpointingConsumer[Any]] = []
        if step_types := [step_type for name in step_names for step_type in list_step_types(topics, name)]:
            consumers.append(FaustWorker(context, step_types, temp_directory))
        if sources and isinstance(reader, JoiningReader):
            consumers.append(JoinSourceConsumer(context, sources, reader))
        elif sources and reader:
            consumers.append(SourceConsumer(context, sources, reader))
        status_publisher = StatusPublisher(context, consumers, status_topic, live_run_id)
        return await run_consumers(context, consumers, status_publisher, lambda: on_ready(description))

    with (
        prometheus.start_server(metrics_host, metrics_port),
        tempfile.TemporaryDirectory(prefix="bidreplay-") as temp_directory,
    ):
        device = "CPU"
        if is_scoring:
            device = plan_cache.warm_up(reader.schema if reader else _guess_replay_schema(plan_cache))
        _configure_process()
        identity = f"as run {live_run_id}" if topics.is_live else f"in consumer group {topics['workers']}"
        description = f"Serving {', '.join(step_names)} on the {device}, {identity}."
        failure = asyncio.run(run_worker(temp_directory, description))
    if isinstance(failure, KafkaError | FaustError | TimeoutError):
        address = kafka if source_kafka is None else f"{kafka} or {source_kafka}"
        raise translate_kafka_error(failure, address, remedy="No data was lost. Restart the worker.")
    if failure is not None:
        raise failure


def _create_reader(topic: str, topics: TopicSet, plan_cache: PlanCache) -> LiveReader:
    reader_type = JoiningReader if topics.has_join else LiveReader
    return reader_type(topic, plan_cache.experiment, plan_cache.model_info, list(topics.notice_topics))


def _parse_step_names(only: Sequence[str] | None) -> list[str]:
    step_names = list(dict.fromkeys(only or STEP_NAMES))
    for name in step_names:
        if name not in STEP_NAMES:
            suggestion = format_suggestion(name, STEP_NAMES)
            raise InputError(f'--only must be one of {", ".join(STEP_NAMES)}, got "{name}".{suggestion}')
    return step_names


def _check_model(plan_cache: PlanCache, schema: LogSchema) -> None:
    experiment = plan_cache.experiment
    if plan_cache.model is not None:
        plan_cache.model.check_predictors(experiment.get_required_predictors(schema).values(), experiment.origin)
        check_role_meanings(experiment, schema, plan_cache.model)
    check_model_present(experiment, schema, plan_cache.model_info)


def _guess_replay_schema(plan_cache: PlanCache) -> LogSchema | None:
    """Return the training log's schema, which a replayed log usually has, if the experiment can be tuned for it."""
    if (model := plan_cache.model_info) is None:
        return None
    schema = LogSchema.from_roles(plan_cache.experiment.auction.type or model.auction, model.roles)
    try:
        _check_model(plan_cache, schema)
        plan_cache.get_plan(schema)
    except InputError:
        return None
    return schema


def _open_source_cluster(cluster: Cluster, source_address: str | None, schema_registry_url: str | None) -> Cluster:
    if source_address is not None:
        cluster = Cluster(source_address, cluster.prefix, environment_prefix=SOURCE_KAFKA_ENVIRONMENT_PREFIX)
    source_cluster = replace(cluster, schema_registry_url=schema_registry_url)
    source_cluster.value_decoder.check_connection()
    return source_cluster


def _configure_process() -> None:
    """Silence the Kafka libraries and tune the interpreter for latency. Call this after the networks are loaded."""
    # These libraries log every retry and rebalance, and raise any error that they cannot recover from.
    for library in ("faust", "mode", "aiokafka"):
        logging.getLogger(library).addHandler(logging.NullHandler())
    # Without this, each full collection traverses all of TensorFlow's objects and delays every event.
    gc.freeze()
    raise_mmap_threshold()
    # The threshold exceeds the record count of a batch, so records are freed before a collection traverses them.
    gc.set_threshold(50_000)
    # Faust fetches on a separate thread, which must acquire the GIL promptly.
    sys.setswitchinterval(0.001)
