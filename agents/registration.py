"""Registers a worker with its live run on the state topic, before the worker consumes any record."""

import asyncio
import logging
import secrets
from collections.abc import Mapping
from dataclasses import replace

from aiokafka.errors import KafkaError

from bidreplay.agents.plan_cache import PlanCache
from bidreplay.agents.run_definition import RunDefinition
from bidreplay.agents.state.snapshot_store import Snapshot, SnapshotStore
from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.errors import InputError, prefix_errors
from bidreplay.engine.experiment.revisions import RevisionParameters
from bidreplay.replay.transport.async_producer import AsyncProducer
from bidreplay.replay.transport.cluster import Cluster
from bidreplay.replay.transport.errors import translate_kafka_error
from bidreplay.replay.transport.metrics_consumer import has_recent_metrics
from bidreplay.replay.transport.topics import TopicSet

# These values are stored on the state topic.
_DEFINITION_KEY_PREFIX = "run/"
_REVISION_KEY_PREFIX = "revision/"

_logger = logging.getLogger("bidreplay")


def register_worker(
    cluster: Cluster, topics: TopicSet, plan_cache: PlanCache, schema: LogSchema, proposal: RunDefinition
) -> TopicSet:
    """Join the live run of `topics`, or start it as `proposal` defines it. Return `topics` with the run's id."""

    async def register_with_broker() -> RunDefinition:
        producer = AsyncProducer(cluster)
        try:
            await producer.start()
            store = SnapshotStore(cluster, topics["state"], producer.send_ordered)
            snapshots = await store.load_latest()
            new_definition = proposal
            if topics.run_id is not None and not snapshots:
                run_id = await _select_run_id(cluster, topics, topics.run_id)
                new_definition = proposal.model_copy(update={"run_id": run_id})
            return await join_run(store, snapshots, topics, plan_cache, schema, new_definition)
        finally:
            await producer.stop()

    try:
        definition = asyncio.run(register_with_broker())
    except KafkaError as error:
        raise translate_kafka_error(error, cluster.address) from None
    return replace(topics, run_id=definition.run_id)


async def join_run(
    store: SnapshotStore,
    snapshots: Mapping[str, Snapshot],
    topics: TopicSet,
    plan_cache: PlanCache,
    schema: LogSchema,
    proposal: RunDefinition,
) -> RunDefinition:
    """Make `plan_cache` continue the run in `store`, and store the revision of its model. Return the run's definition.

    Args:
        store: The run's state topic.
        snapshots: The result of `store.load_latest`.
        topics: The run's topics.
        plan_cache: The worker's plans.
        schema: The schema of the live topic.
        proposal: The definition to store if the run has none.

    Raises:
        InputError: The worker's experiment or model cannot continue the run.
    """
    run_name = topics.run_id or topics.fingerprint
    definition = _find_definition(snapshots)
    if definition is None:
        if topics.run_id is None and proposal.fingerprint != topics.fingerprint:
            raise InputError(
                f"the run with the fingerprint {topics.fingerprint} was started by an earlier version, which did not "
                "store its plan. Start a worker once with the run's own experiment, code and model, then change them."
            )
        # Workers that start together each write a definition under a unique key. The first on the topic is the run's.
        key = _DEFINITION_KEY_PREFIX + secrets.token_hex(8)
        await store.save(key, Snapshot(0, proposal.model_dump_json().encode()))
        snapshots = await store.load_latest()
        definition = _find_definition(snapshots)
        assert definition is not None
    definition.check_successor(proposal, run_name)

    documents = find_revision_documents(snapshots)
    latest_revision = definition.first_revision
    if documents:
        latest_revision = RevisionParameters.model_validate_json(next(reversed(documents.values())))
    plan_cache.continue_run(definition.policy_order, latest_revision)
    with prefix_errors(f"--run {run_name}"):
        own_revision = plan_cache.get_own_parameters(schema)
    if proposal.first_revision.parameters.price_model and not own_revision.parameters.price_model:
        _logger.warning("warning: the run started without a price model, so it does not use that of the new model.")

    for revision in (definition.first_revision, own_revision):
        if revision.id not in documents:
            documents[revision.id] = revision.model_dump_json().encode()
            await store.save(f"{_REVISION_KEY_PREFIX}{revision.id}", Snapshot(0, documents[revision.id]))
    first_id = definition.first_revision.id
    plan_cache.add_revisions({first_id: documents[first_id]} | documents)
    return definition


def find_revision_documents(snapshots: Mapping[str, Snapshot]) -> dict[int, bytes]:
    """Return the JSON of each `RevisionParameters` among `snapshots` by id, from the oldest to the newest."""
    return {
        int(key.removeprefix(_REVISION_KEY_PREFIX)): snapshot.state
        for key, snapshot in snapshots.items()
        if key.startswith(_REVISION_KEY_PREFIX)
    }


def _find_definition(snapshots: Mapping[str, Snapshot]) -> RunDefinition | None:
    for key, snapshot in snapshots.items():
        if key.startswith(_DEFINITION_KEY_PREFIX):
            return RunDefinition.model_validate_json(snapshot.state)
    return None


async def _select_run_id(cluster: Cluster, topics: TopicSet, run_name: str) -> str:
    """Return the id of a new run: its name, with a suffix if a removed run has left metrics under that name."""
    if await asyncio.to_thread(has_recent_metrics, cluster, topics["metrics"], run_name):
        return f"{run_name}-{secrets.token_hex(3)}"
    return run_name
