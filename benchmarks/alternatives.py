"""The alternative implementations that speed.py starts, one in each process.

A process prints "ready" when it has started, waits for a line on stdin, and prints its totals as JSON when it is done.
Each function imports its own libraries, so that the producer, for example, does not load TensorFlow.
"""

import json
import pickle
import sys
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from bidreplay.replay.ingest.formats.ipinyou import CORE_COLUMNS as IPINYOU_COLUMNS

REQUIRED_COLUMNS = [
    *("id", "time", "user_agent", "region", "city", "exchange", "domain", "url"),
    *("slot", "width", "height", "visibility", "format", "floor", "price"),
]
MICRO_BATCH_SIZE = 4096
PANDAS_PREDICTION_BATCH_SIZE = 4000
PANDAS_CHUNK_SIZE = 100 * PANDAS_PREDICTION_BATCH_SIZE
"""The survival curves of a whole day would not fit in memory."""
SIZE_RADIX = 10_000
"""Packs an ad's width and height into one integer."""
FAUST_GROUP_JOIN_SECONDS = 5


def read_clicked_ids(impression_log):
    click_log = Path(impression_log).with_name(Path(impression_log).name.replace("imp.", "clk."))
    return [line.partition("\t")[0] for line in click_log.read_text().splitlines()]


def extract_hour(timestamp):
    """Return the hour of an iPinYou timestamp, which is the integer yyyyMMddHHmmssSSS."""
    return timestamp // 10**7 % 100


def wait_for_start_signal():
    print("ready", flush=True)
    sys.stdin.readline()


def print_totals(simulator):
    print(json.dumps(simulator.compute_totals()), flush=True)


def run_pandas(config, model, log, decisions_path):
    """Replay `log` with pandas and batched calls of the compiled networks, and write the decisions as Parquet."""
    import numpy as np
    import pandas as pd
    from reference_pipeline import MICROS_PER_CPM, AuctionSimulator, Scorer, parse_user_agent

    scorer = Scorer(config, model)
    feature_count = len(scorer.id_lookups)

    def predict(ids):
        padded_ids = np.pad(ids.astype(np.int32), ((0, -len(ids) % PANDAS_PREDICTION_BATCH_SIZE), (0, 0)))
        batches = map(scorer.network, padded_ids.reshape(-1, PANDAS_PREDICTION_BATCH_SIZE, feature_count))
        return [np.concatenate(outputs)[: len(ids)] for outputs in zip(*batches, strict=True)]

    predict(np.zeros((PANDAS_PREDICTION_BATCH_SIZE, feature_count), np.int32))
    simulator = AuctionSimulator(scorer.plan, scorer.parameters)
    wait_for_start_signal()

    frame = pd.read_csv(log, sep="\t", header=None, engine="pyarrow").set_axis(IPINYOU_COLUMNS, axis=1)
    frame = frame[REQUIRED_COLUMNS].sort_values("time", kind="stable")
    frame["hour"] = extract_hour(frame["time"])
    agent_codes, user_agents = pd.factorize(frame["user_agent"].fillna(""))
    systems, browsers = zip(*map(parse_user_agent, user_agents), strict=True)
    size_codes, packed_sizes = pd.factorize(frame["width"] * SIZE_RADIX + frame["height"])
    sizes = [f"{size // SIZE_RADIX}x{size % SIZE_RADIX}" for size in packed_sizes]
    derived_features = {"os": (agent_codes, systems), "browser": (agent_codes, browsers), "size": (size_codes, sizes)}
    ids = np.empty((len(frame), feature_count), np.int32)
    for column, (name, (id_by_value, unknown_id)) in enumerate(scorer.id_lookups.items()):
        codes, values = derived_features.get(name) or pd.factorize(frame[name], use_na_sentinel=False)
        # pandas reads the text "null" as NaN, which turns a column of integers into floats.
        keys = [None if pd.isna(value) else str(value).removesuffix(".0") for value in np.asarray(values).tolist()]
        value_ids = [id_by_value.get(key, unknown_id) for key in keys]
        ids[:, column] = np.array(value_ids)[codes]

    prices = frame["price"].to_numpy()
    clicks = frame["id"].isin(read_clicked_ids(log)).to_numpy()
    decisions = []
    for start in range(0, len(frame), PANDAS_CHUNK_SIZE):
        chunk = slice(start, start + PANDAS_CHUNK_SIZE)
        decisions.append(simulator.process_batch(*predict(ids[chunk]), prices[chunk], clicks[chunk]))
    frame[["floor", "rap", "paced"]] = np.hstack(decisions).T / MICROS_PER_CPM
    frame[["id", "time", "floor", "rap", "paced"]].to_parquet(decisions_path)
    print_totals(simulator)


def run_producer(address, topic, log, event_count):
    """Publish `log` for Quix Streams or Faust: one JSON record for each event, with only the columns they need."""
    from quixstreams import Application

    wait_for_start_signal()
    events = arrow_csv.read_csv(
        log,
        arrow_csv.ReadOptions(column_names=IPINYOU_COLUMNS),
        arrow_csv.ParseOptions(delimiter="\t"),
        arrow_csv.ConvertOptions(include_columns=REQUIRED_COLUMNS),
    ).sort_by("time")
    events = events.append_column("click", pc.is_in(events["id"], pa.array(read_clicked_ids(log))))
    column_names = events.column_names
    with Application(address, producer_extra_config={"linger.ms": 20}, loglevel=None).get_producer() as producer:
        for batch in events[: int(event_count)].to_batches(MICRO_BATCH_SIZE):
            columns = [column.to_numpy(zero_copy_only=False).tolist() for column in batch.columns]
            for row in zip(*columns, strict=True):
                producer.produce(topic, orjson.dumps(dict(zip(column_names, row, strict=True))))


def encode_records(scorer, records):
    """Return the event ids, feature ids, prices and clicks of decoded JSON records."""
    from reference_pipeline import parse_user_agent

    for record in records:
        record["os"], record["browser"] = parse_user_agent(record["user_agent"])
        record["size"] = f"{record['width']}x{record['height']}"
        record["hour"] = extract_hour(int(record["time"]))
    event_ids = [record["id"] for record in records]
    prices = [record["price"] for record in records]
    clicks = [record["click"] in {True, "true"} for record in records]
    return event_ids, scorer.encode_records(records), prices, clicks


def run_quix(config, model, address, topic, event_count, output, stage):
    """Consume `topic` in micro-batches and publish window metrics. If `output` is "decisions", publish those too.

    The stage "all" does all the work. Budgets depend on event order, so two processes form a pipeline instead of
    sharing the partitions: "encode" sends one record for each micro-batch to "decide". This balances their load.
    """
    from quixstreams import Application
    from quixstreams.sinks import BatchingSink
    from reference_pipeline import MICROS_PER_CPM, AuctionSimulator, Scorer

    scorer = Scorer(config, model)
    if stage != "encode":
        scorer.warm_up(MICRO_BATCH_SIZE)
    simulator = AuctionSimulator(scorer.plan, scorer.parameters)
    app = Application(
        address,
        consumer_group=f"{topic}.{stage}",
        auto_offset_reset="earliest",
        commit_every=1 if stage == "decide" else MICRO_BATCH_SIZE,
        commit_interval=0.2,
        loglevel=None,
    )
    producer = app.get_producer()

    def decide_events(event_ids, feature_ids, prices, clicks):
        start_position = simulator.position
        published_window_count = len(simulator.window_metrics)
        decisions = simulator.process_batch(*scorer.score_ids(feature_ids), prices, clicks)
        if output == "decisions":
            rows = zip(event_ids, (decisions.T / MICROS_PER_CPM).tolist(), strict=True)
            for position, (event_id, (floor, rap_bid, paced_bid)) in enumerate(rows, start_position):
                decision = {
                    "position": position,
                    "id": event_id,
                    "floors": {"hazard": floor},
                    "bids": {"rap": rap_bid, "paced": paced_bid},
                }
                producer.produce(f"{topic}.decisions", orjson.dumps(decision))
        for metrics in simulator.window_metrics[published_window_count:]:
            producer.produce(f"{topic}.metrics", orjson.dumps(metrics))

    class StageSink(BatchingSink):
        def setup(self):
            wait_for_start_signal()

        def write(self, batch):
            values = [item.value for item in batch]
            if stage == "encode":
                producer.produce(f"{topic}.encoded", pickle.dumps(encode_records(scorer, values)))
            else:
                for events in map(pickle.loads, values) if stage == "decide" else [encode_records(scorer, values)]:
                    decide_events(*events)
            producer.flush()
            if simulator.position == int(event_count):
                print_totals(simulator)

    name, deserializer = (f"{topic}.encoded", "bytes") if stage == "decide" else (topic, "json")
    app.dataframe(app.topic(name, value_deserializer=deserializer, key_deserializer="bytes")).sink(StageSink())
    app.run()


def run_faust(config, model, address, topic, event_count, data_directory):
    """Consume `topic` one event at a time with a Faust agent, and publish window metrics."""
    import asyncio

    import faust
    from reference_pipeline import WINDOW_SIZE, AuctionSimulator, Scorer

    scorer = Scorer(config, model)
    scorer.warm_up(1)
    simulator = AuctionSimulator(scorer.plan, scorer.parameters)

    async def run_app():
        app = faust.App(
            topic,
            broker=f"kafka://{address}",
            datadir=data_directory,
            stream_recovery_delay=0,
            web_enabled=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
        )
        metrics_topic = app.topic(f"{topic}.metrics")

        @app.agent(app.topic(topic, value_serializer="raw"))
        async def process_events(stream):
            async for value in stream:
                _, feature_ids, prices, clicks = encode_records(scorer, [orjson.loads(value)])
                simulator.process_batch(*scorer.score_ids(feature_ids), prices, clicks)
                if simulator.position % WINDOW_SIZE == 0:
                    await (await metrics_topic.send(value=simulator.window_metrics[-1]))
                if simulator.position == int(event_count):
                    print_totals(simulator)

        await app.start()
        await asyncio.sleep(FAUST_GROUP_JOIN_SECONDS)
        print("ready", flush=True)  # The agent needs no start signal: it is idle until the producer starts.
        await asyncio.Event().wait()

    asyncio.run(run_app())


if __name__ == "__main__":
    functions = {"pandas": run_pandas, "producer": run_producer, "quix": run_quix, "faust": run_faust}
    functions[sys.argv[1]](*sys.argv[2:])
