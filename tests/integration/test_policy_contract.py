"""The contract that every floor policy and bidder must meet in the score, settle and aggregate steps.

Each case is replayed alone, in two configurations, with one small model that is trained once for all cases.
"""

import re
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from contract_logs import write_buyer_log, write_floors_file
from pydantic import TypeAdapter, with_config

from bidreplay import replay
from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.bidders import BIDDERS
from bidreplay.engine.core.arrays import to_numpy
from bidreplay.engine.core.columns import PAID_COLUMN, WAIVED_COLUMN, PolicyId, Scenario
from bidreplay.engine.core.events import EventBatch, Outcomes, RowCounts
from bidreplay.engine.core.messages import EndOfStream
from bidreplay.engine.core.money import MAX_MICROS
from bidreplay.engine.core.progress import ignore_progress
from bidreplay.engine.core.stored import STORED_FORMAT
from bidreplay.engine.experiment.plan import ExecutionPlan, PlanParameters, tune_plan
from bidreplay.engine.floors import FLOORS
from bidreplay.engine.pipeline.aggregate import AggregationState, MetricsAggregator
from bidreplay.engine.pipeline.score import score_batch
from bidreplay.engine.pipeline.settle import SettlementProcessor
from bidreplay.engine.pipeline.settle_state import SettlementState
from bidreplay.models.inference.predictor_set import PredictorSet
from bidreplay.replay.job import ReplayJob

pytestmark = pytest.mark.training

EVENT_COUNT = 1500
OUTCOME_COLUMNS = [field.name for field in fields(Outcomes) if field.name != "floor" and field.default is not None]
BUDGET = {"budget": "1/4"}
FLOORS_FILE = "floors.json"

FLOOR_CASES = {
    "hazard": {"policy": "hazard", "calibrate": False},
    "hazard-calibrated": {"policy": "hazard", "risk": [0.1, 0.3]},
    "hazard-calibrated-fill": {"policy": "hazard", "risk": 0.4, "target": "fill"},
    "hazard-revenue": {"policy": "hazard", "maximize": "revenue"},
    "logged": {"policy": "logged"},
    "fixed": {"policy": "fixed", "floor": 1.5},
    "column": {"policy": "column", "column": "proposal"},
    "prebid-one-group": {"policy": "prebid", "file": FLOORS_FILE, "group": "by-size"},
    "prebid-all-groups": {"policy": "prebid", "file": FLOORS_FILE},
    **{
        f"{policy}-calibrated" if calibrate else policy: {"policy": policy, "calibrate": calibrate, **options}
        for policy, options in {
            "quantile": {},
            "qd-cox": {},
            "qd": {},
            "mve": {},
            "lube": {},
            "bootstrap": {"networks": 2},
        }.items()
        for calibrate in (False, True)
    },
    "custom-stateless": {"policy": "contract_policies:StatelessFloor"},
    "custom-stateful": {"policy": "contract_policies:StatefulFloor"},
}
BIDDER_CASES = {
    "paced": {"policy": "paced", **BUDGET},
    "paced-profit": {"policy": "paced", "objective": "profit", "when_short": "cap", **BUDGET},
    "paced-unlimited": {"policy": "paced", "objective": "profit"},
    "paced-targeted-with-floor": {"policy": "paced", "where": "site <> 'news'", "floor": "calibrated", **BUDGET},
    "paced-in-portfolio": {
        "policy": "paced",
        "budget": ["1/8", "1/16"],
        "max_cpc": 0.03,
        "flight": {"start": "2025-03-04", "end": "2025-03-04", "budget": 2.0},
        "frequency_cap": {"key": "site", "impressions": 15, "period": "1h"},
        "portfolio": "ours",
    },
    "logged": {"policy": "logged", **BUDGET},
    "column": {"policy": "column", "column": "proposal", "when_short": "cap", **BUDGET},
    **{policy: {"policy": policy, **BUDGET} for policy in ("linear", "rnp", "rnr", "rap", "rar", "ortb")},
    "rap-gaussian": {"policy": "rap", "tune": "gaussian", "aversion": 0.5, **BUDGET},
    "rmp": {"policy": "rmp", "aversion": 0.1, **BUDGET},
    "custom-stateless": {"policy": "contract_policies:StatelessBidder", **BUDGET},
    "custom-stateful": {"policy": "contract_policies:StatefulBidder", **BUDGET},
}
CASES = {"floors": FLOOR_CASES, "bidders": BIDDER_CASES}

CONFIGURATIONS = {
    "first-price-count-windows": {"auction": {"type": "first-price", "shading": 0.1}, "window": {"events": 400}},
    "second-price-time-windows": {"auction": {"type": "second-price"}, "window": {"duration": "1h"}},
}
CASE_IDS = [
    f"{side}/{name}/{configuration}"
    for side in CASES
    for case_index, name in enumerate(CASES[side])
    for configuration_index, configuration in enumerate(CONFIGURATIONS)
    if re.search("hazard|paced|stateful", name) or (case_index + configuration_index) % 2
]
"""The default policies and the stateful custom ones run in both configurations, and the others alternate."""
STATEFUL_CASE_IDS = [case_id for case_id in CASE_IDS if re.search("calibrated|stateful|paced(?!-unlimited)", case_id)]


@with_config(STORED_FORMAT)
@dataclass
class Checkpoint:
    settlement: SettlementState = field(default_factory=SettlementState)
    aggregation: AggregationState = field(default_factory=AggregationState)


CHECKPOINT_ADAPTER = TypeAdapter(Checkpoint)


@dataclass(frozen=True)
class ReplayResult:
    columns: dict[str, list]
    """Every policy's floors, bids, costs and early stops, by column name."""
    records: list[dict]


@dataclass(frozen=True)
class CaseReplay:
    """The inputs of the three steps for one case."""

    plan: ExecutionPlan
    schema: LogSchema
    predictors: PredictorSet
    rows: pa.RecordBatch

    @cached_property
    def expected_result(self):
        """The result of replaying all events as one batch."""
        return self.run_steps()

    def score_events(self, start=0, stop=EVENT_COUNT):
        return score_batch(self.plan, self.predictors, EventBatch(start, self.rows[start:stop]))

    def run_steps(self, cut_positions=(), *, restore_state=False):
        """Replay batches that end at `cut_positions`. With `restore_state`, state passes through JSON after each."""
        state = Checkpoint()
        columns, records = {}, []
        for start, stop in pairwise(sorted({0, *cut_positions, EVENT_COUNT})):
            settled = SettlementProcessor(self.plan, state.settlement).settle_batch(self.score_events(start, stop))
            records += MetricsAggregator(self.plan, {}, state.aggregation).add_batch(settled)
            for name, values in iter_result_columns(self.plan, settled.rows):
                columns.setdefault(name, []).extend(values.tolist())
            if restore_state:
                state = CHECKPOINT_ADAPTER.validate_json(CHECKPOINT_ADAPTER.dump_json(state))
        end = EndOfStream(RowCounts(EVENT_COUNT, EVENT_COUNT, 0, 0))
        records += MetricsAggregator(self.plan, {}, state.aggregation).finish(end)
        return ReplayResult(columns, records)

    def with_scrambled_outcomes(self, start):
        """Return a copy whose outcomes from position `start` on are shuffled, with a third of their prices."""
        order = np.append(np.arange(start), np.random.default_rng(start).permutation(np.arange(start, EVENT_COUNT)))
        columns = dict(zip(self.rows.schema.names, self.rows.columns, strict=True))
        assert PAID_COLUMN not in columns
        for name in [*OUTCOME_COLUMNS, WAIVED_COLUMN]:
            columns[name] = to_numpy(self.rows, name)[order]
        for name in ("low", "high", "second"):
            prices = columns[name][start:]
            prices[(prices > 0) & (prices <= MAX_MICROS)] //= 3
        return replace(self, rows=pa.record_batch(columns))


def iter_result_columns(plan, settled_rows):
    """Yield each result column with its name. Until a bidder's best case is forked, it equals the worst case."""
    for policy_id in plan.floors:
        yield policy_id.get_decision_column(), to_numpy(settled_rows, policy_id.get_decision_column())
    for policy_id in plan.settlement_order:
        for get_name in (policy_id.get_decision_column, policy_id.get_cost_column, policy_id.get_stop_column):
            for name in map(get_name, Scenario):
                yield name, to_numpy(settled_rows, name if name in settled_rows.schema.names else get_name())


def create_experiment(directory, configuration_name, floors=None, bidders=None):
    """Return the tables of an experiment. A bidder's `floor` refers to a calibrated policy, which is added."""
    floors, bidders = dict(floors or {}), bidders or {}
    for name, table in floors.items():
        if "file" in table:
            floors[name] = table | {"file": str(directory / table["file"])}
    floors |= {table["floor"]: {"policy": "hazard", "risk": 0.3} for table in bidders.values() if "floor" in table}
    log = {"features": {"placement": ["site", "size"]}}
    return CONFIGURATIONS[configuration_name] | {"log": log, "floors": floors, "bidders": bidders}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("contract")
    write_buyer_log(directory / "training.parquet", 3000, "2025-03-03", seed=1)
    write_buyer_log(directory / "replay.parquet", EVENT_COUNT, "2025-03-04", seed=2)
    write_floors_file(directory / FLOORS_FILE)
    return directory


@pytest.fixture(scope="module")
def model(input_directory):
    # First price requires every predictor that second price does.
    experiment = create_experiment(input_directory, "first-price-count-windows", **CASES)
    return replay.train(input_directory / "training.parquet", experiment, out=input_directory / "model")


@pytest.fixture(scope="module")
def predictors(model):
    """Every predictor of the model, so that each network is compiled once."""
    return PredictorSet.from_model(model, [entry.spec for entry in model.manifest.predictors])


@pytest.fixture(scope="module", params=CASE_IDS)
def case(request, input_directory, model, predictors, tmp_path_factory):
    side, name, configuration_name = request.param.split("/")
    experiment = create_experiment(input_directory, configuration_name, **{side: {name: CASES[side][name]}})
    job = ReplayJob.open(input_directory / "replay.parquet", experiment, model.path)
    with job.prepare_replay(tmp_path_factory.mktemp("run"), ignore_progress) as prepared:
        rows = pa.concat_batches([batch.rows for batch in prepared.iter_batches()])
        return CaseReplay(prepared.plan, prepared.schema, predictors.select_keys(prepared.required_predictors), rows)


@pytest.mark.parametrize(("registry", "cases"), [(FLOORS, FLOOR_CASES), (BIDDERS, BIDDER_CASES)], ids=list(CASES))
def test_every_registered_policy_has_a_case(registry, cases):
    assert registry.keys() - {table["policy"] for table in cases.values()} == set()


def test_case_has_both_wins_and_losses_in_several_windows(case):
    """A policy that never sells or never wins would meet the rest of the contract trivially."""
    totals = {
        PolicyId.from_record(record["side"], record["policy"]): record["figures"]
        for record in case.expected_result.records
        if record["kind"] == "total"
    }
    for policy_id in case.plan.floors:
        assert 0 < totals[policy_id]["fill"]["low"] < 1
    for policy_id in case.plan.bidders:
        assert 0 < totals[policy_id]["impression_rate"] < 1
        assert totals[policy_id]["full_windows"] == 3
        assert "best_case" in totals[policy_id]


@pytest.mark.parametrize("batch_size", [67, 400])
def test_results_do_not_depend_on_batch_size(case, batch_size):
    assert case.run_steps(range(0, EVENT_COUNT, batch_size)) == case.expected_result


def test_results_are_unchanged_when_state_is_restored_from_json(case):
    # The fixed positions isolate single events on both sides of a window boundary, a policy step and the run's ends.
    cut_positions = [1, 399, 400, 401, 699, 700, 701, EVENT_COUNT - 1]
    cut_positions += np.random.default_rng(0).integers(1, EVENT_COUNT, 10).tolist()
    assert case.run_steps(cut_positions, restore_state=True) == case.expected_result


def test_candidates_do_not_depend_on_outcomes(case):
    expected_rows = case.score_events().rows
    scrambled_rows = case.with_scrambled_outcomes(0).score_events().rows
    assert scrambled_rows["low"] != expected_rows["low"]
    assert case.plan.generators.keys() <= set(expected_rows.schema.names)
    outcome_columns = [*OUTCOME_COLUMNS, WAIVED_COLUMN]
    assert scrambled_rows.drop_columns(outcome_columns) == expected_rows.drop_columns(outcome_columns)


@pytest.mark.parametrize("position", [0, 455, 700, 1199])
def test_decisions_do_not_depend_on_their_own_or_later_outcomes(case, position):
    expected_result = case.expected_result
    scrambled_result = case.with_scrambled_outcomes(position).run_steps()
    assert scrambled_result.records != expected_result.records
    for policy_id in [*case.plan.floors, *case.plan.settlement_order]:
        for name in map(policy_id.get_decision_column, Scenario):
            assert scrambled_result.columns[name][: position + 1] == expected_result.columns[name][: position + 1]


@pytest.mark.parametrize("case", STATEFUL_CASE_IDS, indirect=True)
def test_stateful_policy_responds_to_earlier_outcomes(case):
    """Without this response, the previous test could not detect feedback that arrives too early."""
    scrambled_result = case.with_scrambled_outcomes(0).run_steps()
    explicit_policies = [
        policy_id for policy_id in [*case.plan.floors, *case.plan.settlement_order] if not policy_id.is_implicit
    ]
    assert explicit_policies
    for policy_id in explicit_policies:
        name = policy_id.get_decision_column()
        assert scrambled_result.columns[name] != case.expected_result.columns[name]


def test_plan_from_json_parameters_gives_the_same_results(case, model):
    parameters_json = tune_plan(case.plan.experiment, case.schema, model.tuning_data).model_dump_json()
    parameters = PlanParameters.model_validate_json(parameters_json)
    plan = ExecutionPlan.from_parameters(case.plan.experiment, case.schema, parameters)
    assert replace(case, plan=plan).run_steps() == case.expected_result
