"""Compares the folded qd-cox network that bidreplay serves with the original one under Keras."""

from functools import partial

import numpy as np
import tensorflow as tf
from harness import measure_min_seconds, parse_options, print_table
from workload_logs import generate_log

from bidreplay import replay
from bidreplay.engine.core.events import select_features
from bidreplay.engine.core.progress import ignore_progress
from bidreplay.models.features.encoder import PredictorInputs
from bidreplay.models.inference.predictor_set import PredictorSet
from bidreplay.models.networks.architectures import apply_paper_network, to_tensors
from bidreplay.replay.job import ReplayJob

EVENT_COUNT = 50_000
EXPERIMENT = {"floors": {"a": {"policy": "qd-cox"}}}


def main():
    directory = parse_options(__doc__, "folded_network").out
    log, model = generate_log(directory, EVENT_COUNT), directory / "model"
    if not model.exists():
        replay.train(log, EXPERIMENT, out=model)
    job = ReplayJob.open(log, EXPERIMENT, model)
    with job.prepare_replay(directory, ignore_progress) as prepared:
        inputs = PredictorInputs(select_features(next(prepared.iter_batches()).rows), job.model.encoder)
    [spec] = job.required_predictors.values()
    predict_folded = PredictorSet.from_model(job.model, [spec]).predict_functions[spec.key]
    weights = job.model.load_weights(spec)
    network = partial(apply_paper_network, job.model.encoder, to_tensors(weights))

    def predict_with_keras(function, batch_size):
        ids = inputs.ids
        return np.concatenate([function(ids[start : start + batch_size]) for start in range(0, len(ids), batch_size)])

    rows = []
    for use_xla in (False, True):
        function = tf.function(
            lambda ids: tf.nn.softplus(network(ids)[:, 0]) * weights["scale"].item(), jit_compile=use_xla
        )
        for batch_size in (256, 1024, 4096):
            difference = np.abs(predict_with_keras(function, batch_size) / predict_folded(inputs) - 1).max()
            keras_seconds = measure_min_seconds(predict_with_keras, function, batch_size)
            time_ratio = keras_seconds / measure_min_seconds(predict_folded, inputs)
            rows.append(["XLA" if use_xla else "Graph", batch_size, f"{time_ratio:.2f}", f"{difference:.0e}"])
    header = ["Compiled as", "Batch size", "Relative time", "Largest difference"]
    print_table("qd-cox through Keras, on one thread", header, rows)


if __name__ == "__main__":
    main()
