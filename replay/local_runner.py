"""Runs the score, settle and aggregate steps in the calling process."""

from collections.abc import Iterable
from contextlib import closing
from functools import partial

from bidreplay.engine.core.events import EventBatch
from bidreplay.engine.core.messages import EndOfStream
from bidreplay.engine.core.parallel import map_parallel
from bidreplay.engine.core.progress import Progress
from bidreplay.engine.pipeline.aggregate import MetricsAggregator
from bidreplay.engine.pipeline.score import score_batch
from bidreplay.engine.pipeline.settle import SettlementProcessor
from bidreplay.models.inference.predictor_set import PredictorSet
from bidreplay.replay.ingest.spool import DEFAULT_BATCH_SIZE
from bidreplay.replay.job import PreparedReplay
from bidreplay.replay.output.run_directory import RunWriter


def load_predictors(replay: PreparedReplay) -> PredictorSet:
    """Load and compile the predictors that `replay` requires."""
    predictors = PredictorSet.from_model(replay.model, replay.required_predictors.values(), DEFAULT_BATCH_SIZE)
    predictors.warm_up(searches=replay.plan.curve_searches)
    return predictors


def replay_locally(writer: RunWriter, progress: Progress, batch_size: int = DEFAULT_BATCH_SIZE) -> None:
    """Replay every event of `writer.replay`, and pass the decisions and metrics records to `writer`."""
    replay = writer.replay
    predictors = load_predictors(replay)
    processor = SettlementProcessor(replay.plan)
    run_metadata = replay.provenance.to_run_metadata(replay.experiment, replay.schema, replay.model_info)
    aggregator = MetricsAggregator(replay.plan, run_metadata)

    progress("Replaying", 0, replay.counts.replayed)
    scored_batches = map_parallel(partial(score_batch, replay.plan, predictors), replay.iter_batches(batch_size))
    record_batches(map(processor.settle_batch, scored_batches), aggregator, writer, progress)
    writer.add_records(aggregator.finish(EndOfStream(replay.counts, predictors.device)))


def record_batches(
    settled_batches: Iterable[EventBatch], aggregator: MetricsAggregator, writer: RunWriter, progress: Progress
) -> None:
    """Pass the decisions and metrics of `settled_batches` to `writer`. A batch is aggregated while the next settles."""

    def record_batch(batch: EventBatch) -> int:
        writer.add_decisions(batch)
        writer.add_records(aggregator.add_batch(batch))
        return batch.stop

    with closing(map_parallel(record_batch, settled_batches, thread_count=1)) as positions:
        for position in positions:
            progress("Replaying", position, writer.replay.counts.replayed)
