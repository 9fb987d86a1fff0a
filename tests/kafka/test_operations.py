"""Named live runs on the broker."""

import re
from contextlib import closing

import pytest
from avro_records import create_record_schema, encode_avro, open_registry, register_schema
from helpers import FIXED_FLOOR_EXPERIMENT, wait_until, write_file, write_rows
from kafka import KafkaProducer
from kafka_helpers import consume_json, create_topic, send_records, wait_for_live_totals, wait_until_ready

from bidreplay import replay
from bidreplay.agents.plan_cache import PlanCache
from bidreplay.agents.registration import register_worker
from bidreplay.agents.run_definition import RunDefinition
from bidreplay.engine.experiment.requirements import infer_live_schema
from bidreplay.replay.experiment_loader import load_experiment_and_model
from bidreplay.replay.transport.cluster import Cluster

EXPERIMENT = """\
[auction]
type = "second-price"
[window]
events = 100
[floors.learned]
policy = "quantile"
by = ["slot"]
calibrate = true
[floors.custom]
policy = "reserve:Reserve"
[bidders.greedy]
policy = "column"
column = "1000"
budget = "1/2"
"""
POLICY_MODULE = """\
from bidreplay.engine import own
class Reserve(own.Floor):
    columns = ["slot"]
    def start(self):
        return 0
    def floors(self, events, state):
        return events["slot"].astype(float)
"""
SCHEMA = create_record_schema("Auction", slot="string", price="double")


def test_avro_run_keeps_budget_through_failing_policy_and_model_change(start_worker, broker, prefix):
    write_file("experiment.toml", EXPERIMENT)
    write_file("reserve.py", POLICY_MODULE)
    models = []
    for price in (10, 40):
        log = write_rows("log.csv", [{"slot": index % 2, "price": price + index // 2 % 2} for index in range(200)])
        models.append(replay.train(log, "experiment.toml", out=f"model-{price}"))
    topic = create_topic(broker, f"{prefix}-auctions")

    with open_registry() as registry_url:
        header = register_schema(registry_url, SCHEMA)
        options = ["--live", topic, "--run", "shadow", "--schema-registry", registry_url]

        def send_slots(slots):
            send_records(broker, topic, [header + encode_avro(SCHEMA, {"slot": slot, "price": 15}) for slot in slots])

        # This worker keeps the first model, so it must load the second one's plan from the state topic.
        settle_worker = start_worker("-m", models[0].path, "--only", "settle", "--only", "sum", *options)
        score_worker = wait_until_ready(start_worker("-m", models[0].path, "--only", "score", *options))
        wait_until_ready(settle_worker)
        send_slots(["1"] * 10 + ["not a number"] + ["1"] * 10)
        wait_for_live_totals(broker, prefix, 21)
        score_worker.terminate()
        assert score_worker.wait(30) == 0
        send_slots(["1"] * 60)
        wait_until_ready(start_worker("-m", models[1].path, "--only", "score", *options))
        progress, totals = wait_for_live_totals(broker, prefix, 81)

    assert (progress["run"], progress["events"]) == (
        "shadow",
        {"read": 81, "replayed": 80, "filtered": 0, "rejected": 1},
    )
    # The budget is half of 100 events at a mean CPM of 10.5. It pays for 35 impressions at 15.
    bidder_totals = totals["bidders"]["greedy"]
    assert (bidder_totals["budget"], bidder_totals["impressions"]) == (pytest.approx(0.525), 35)
    decisions = consume_json(broker, f"{prefix}.decisions")
    assert [decision["model"] for decision in decisions] == [models[0].manifest.id] * 20 + [models[1].manifest.id] * 60
    assert decisions[0]["floors"]["learned"] <= 11 < decisions[-1]["floors"]["learned"]
    [rejection] = consume_json(broker, f"{prefix}.rejected")
    assert rejection["source"] == {"topic": topic, "partition": 0, "offset": 10}


def test_name_of_removed_run_gets_suffix_if_its_metrics_remain(broker, prefix):
    cluster = Cluster(broker.address, prefix)
    arguments = {"experiment": FIXED_FLOOR_EXPERIMENT, "live": "auctions", "run": "shadow", "prefix": prefix}
    topics = replay.topics(**arguments)

    def register_and_get_run_id():
        cluster.create_topics(topics.get_required_topics())
        plan_cache = PlanCache(*load_experiment_and_model(FIXED_FLOOR_EXPERIMENT, None))
        schema = infer_live_schema(plan_cache.experiment, None)
        revision = plan_cache.get_own_parameters(schema)
        proposal = RunDefinition.from_worker(plan_cache.experiment, schema, "auctions", None, "0", revision)
        return register_worker(cluster, topics, plan_cache, schema, proposal).run_id

    assert register_and_get_run_id() == "shadow"
    with closing(KafkaProducer(bootstrap_servers=broker.address)) as producer:
        producer.send(topics["metrics"], b"{}", b"shadow/progress").get(30)
    assert register_and_get_run_id() == "shadow"
    assert topics["state"] in replay.remove_topics(kafka=broker.address, **arguments)
    wait_until(lambda: not replay.remove_topics(kafka=broker.address, **arguments))
    run_id = register_and_get_run_id()
    assert re.fullmatch("shadow-[0-9a-f]{6}", run_id)
    assert register_and_get_run_id() == run_id
