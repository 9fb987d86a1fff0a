"""The decision object, with which a Python service gets floors and bids and reports their outcomes."""

import logging
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from bidreplay.engine.auction.imputation import DriftState
from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.core.money import MICROS_PER_CPM
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.plan import ExecutionPlan, tune_plan
from bidreplay.engine.experiment.requirements import check_model_present, get_replay_predictors, infer_live_schema
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.engine.pipeline.deferred_settlement import DeferredSettlement, DeferredState, ScoredRequests
from bidreplay.engine.pipeline.pending import PendingDecision
from bidreplay.engine.pipeline.score import score_requests
from bidreplay.models.inference.predictor_set import PredictorSet
from bidreplay.models.storage import Model
from bidreplay.replay.compatibility import check_currency, check_role_meanings
from bidreplay.replay.deciding import state_file
from bidreplay.replay.deciding.outcomes import Outcome, create_outcomes, parse_outcome
from bidreplay.replay.deciding.requests import Request, RequestReader
from bidreplay.replay.experiment_loader import ExperimentSource, load_experiment_and_model
from bidreplay.replay.output.atomic import StrPath

_logger = logging.getLogger("bidreplay")


@dataclass(frozen=True)
class Decision:
    """The floors and bids for one impression.

    Attributes:
        key: Identifies the decision to `Decider.record_outcome`. It is unique across restarts, and safe in a URL.
        position: The number of earlier decisions.
        id: The value of the `id` role. For OpenRTB, it is the ids of the request and the impression, joined by "/".
        floors: The floor of each floor policy, as a CPM.
        bids: The bid of each bidder as a CPM, or None if it does not bid.
        pctr: The predicted click-through rate, if the request or the model gives one.
        pcvr: The probability of a conversion given a click, if the request or the model gives one.
    """

    key: str
    position: int
    id: str | None
    floors: dict[str, float]
    bids: dict[str, float | None]
    pctr: float | None
    pcvr: float | None


class Decider:
    """Decides on requests as a replay does, and learns from the outcomes that it is given.

    Threads may share one object. Their calls take effect one at a time. Until a bid has an outcome, its full amount is
    reserved, so no order of outcomes can exceed a budget, a goal or a frequency cap.
    """

    def __init__(
        self,
        experiment: ExperimentSource = None,
        model: StrPath | None = None,
        *,
        state: StrPath | None = None,
        missing_outcome: Literal["charge", "lost"] = "charge",
        max_pending: int = 100_000,
    ) -> None:
        """Load the model, tune the policies and compile the networks.

        Args:
            experiment: The policies and settings. The default is the model's experiment.
            model: A model directory, if a policy needs one.
            state: A file that `save_state` wrote with the same experiment. The model may differ.
            missing_outcome: How a decision is settled if it has no outcome within `join.win_timeout`. With "charge",
                each of its bids is charged in full. With "lost", its bids lost and it did not sell.
            max_pending: The most decisions that await an outcome. Beyond it, the oldest times out early.
        """
        if missing_outcome not in {"charge", "lost"}:
            raise InputError(f'missing_outcome must be "charge" or "lost", got {missing_outcome!r}.')
        if not isinstance(max_pending, int) or max_pending < 1:
            raise InputError(f"max_pending must be a positive integer, got {max_pending!r}.")
        self._is_missing_outcome_lost = missing_outcome == "lost"
        self._max_pending = max_pending
        config, opened_model = load_experiment_and_model(experiment, model)
        schema = _infer_schema(config, opened_model)
        self._timeout_seconds = config.join.get_timeout_ms("wins", config.log) / 1000
        model_info = opened_model.info if opened_model else None
        model_id = model_info.id if model_info else None
        self._reader = RequestReader(config, model_info)

        settings = state_file.compute_setting_digests(config, schema.auction)
        saved_state = None if state is None else state_file.read_state(Path(state), settings, config.origin)
        tuning_data = opened_model.tuning_data if opened_model else None
        parameters = tune_plan(config, schema, tuning_data, saved_state.campaigns if saved_state else None)
        if model_info and not any(policy.is_adaptive for policy in config.floors.values()) and not config.bidders:
            # No decision depends on an estimated price.
            model_info, parameters.price_model = replace(model_info, price_model=None), None
        self._plan = ExecutionPlan.from_parameters(config, schema, parameters)
        specs = get_replay_predictors(config, schema, model_info)
        self._predictors = PredictorSet.from_model(opened_model, specs.values(), chunk_size=1)
        self._predictors.warm_up(searches=self._plan.curve_searches)

        self._state = saved_state or state_file.DeciderState(
            settings, model_id, parameters.campaigns, DeferredState(), {}
        )
        if self._state.model_id != model_id:
            _forget_price_estimates(self._state)
            self._state.model_id = model_id
        self._state.pending = self._pending = OrderedDict(self._state.pending)
        self._settlement = DeferredSettlement(self._plan, self._state.engine, self._pending.values())
        self._key_suffix = secrets.token_hex(6)
        self._lock = threading.Lock()
        self._save_lock = threading.Lock()

    @property
    def pending_count(self) -> int:
        """The number of decisions that await an outcome."""
        return len(self._pending)

    def decide(self, request: Request) -> list[Decision]:
        """Decide on one request. An invalid one raises `InputError`, and changes nothing.

        Args:
            request: The fields of one row of the log, or an OpenRTB bid request, as a mapping or as JSON text. One
                without a time is given the current time. Outcome fields are not read.

        Returns:
            One decision for each impression. There are none if `log.where` or the rules of OpenRTB filter the request.
        """
        return self.decide_batch([request])[0]

    def decide_batch(
        self, requests: Sequence[Request], outcomes: Sequence[Outcome] | None = None
    ) -> list[list[Decision]]:
        """Return what `decide` would for each request in turn, but faster. If one is invalid, none is decided.

        Args:
            requests: The requests. They may hold at most `max_pending` impressions.
            outcomes: For requests from the past, the outcome of each. It is recorded before the next request is
                decided, as in a replay. Each request must then have at most one impression.
        """
        if isinstance(requests, str | bytes) or not isinstance(requests, Sequence):
            raise InputError(f"requests must be a list of requests, got a {type(requests).__name__}.")
        if outcomes is not None and len(outcomes) != len(requests):
            raise InputError(f"outcomes must have the length of requests, {len(requests)}, got {len(outcomes)}.")
        outcome_values = None if outcomes is None else list(map(parse_outcome, outcomes))
        results: list[list[Decision]] = [[] for _ in requests]
        with self._lock:
            events, request_indices = self._reader.read_requests(requests)
            if not request_indices:
                return results
            if len(events) > self._max_pending:
                raise InputError(
                    f"the batch has {len(events):,} impressions, but max_pending is {self._max_pending:,}."
                )
            if outcomes is not None and len(set(request_indices)) < len(events):
                raise InputError("a request has several impressions, so give their outcomes to record_outcome.")
            scored = ScoredRequests(events, *score_requests(self._plan, self._predictors, events))
            if outcome_values is None:
                for index, decision in zip(request_indices, self._decide_scored(scored), strict=True):
                    results[index].append(decision)
                return results
            for row, index in enumerate(request_indices):
                results[index] = self._decide_scored(scored.slice_rows(row, row + 1))
                self._apply_outcome(results[index][0].key, outcome_values[index])
        return results

    def record_outcome(self, key: str, outcome: Outcome) -> bool:
        """Charge a decision's bids if they won, release their reservations, and let the policies learn.

        Args:
            key: The decision's `key`.
            outcome: Any of the flags `won` and `sold`, and of the CPMs `price` and `second`, with the meanings of those
                roles in a log. `won` refers to the decision's bid and `sold` to its floor, unless `bid` or `floor`
                gives the amount that was used. Other keys are ignored.

        Returns:
            False if the outcome was ignored, because the decision already has one, has timed out or is unknown.
        """
        if not isinstance(key, str):
            raise InputError(f"key must be the string decision.key, got a {type(key).__name__}.")
        values = parse_outcome(outcome)
        with self._lock:
            if is_pending := key in self._pending:
                self._apply_outcome(key, values)
        return is_pending

    def save_state(self, path: StrPath) -> None:
        """Write the budgets, the policies' states and the pending decisions to `path`, or atomically replace it."""
        # The second lock keeps an older state from replacing a newer one, while decisions continue during the write.
        with self._save_lock:
            with self._lock:
                body = state_file.encode_state(self._state)
            state_file.write_state(Path(path), body)

    def _decide_scored(self, scored: ScoredRequests) -> list[Decision]:
        now = time.time()
        self._expire_decisions(now, self._max_pending - len(scored.rows))
        start = self._state.engine.position
        ids = scored.rows["id"].to_pylist() if "id" in self._reader.mapping.roles else [None] * len(scored.rows)
        decisions = []
        for row, pending in enumerate(self._settlement.decide_requests(scored)):
            key = f"{start + row}-{self._key_suffix}"
            pending.deadline = now + self._timeout_seconds
            self._pending[key] = pending
            floors = {name: floor / MICROS_PER_CPM for name, floor in pending.floors.items()}
            bids: dict[str, float | None] = dict.fromkeys(self._plan.experiment.bidders)
            bids |= {name: bid.amount / MICROS_PER_CPM for name, bid in pending.bids.items()}
            decisions.append(Decision(key, start + row, ids[row], floors, bids, pending.pctr, pending.pcvr))
        return decisions

    def _apply_outcome(self, key: str, values: Mapping[str, int], *, is_lost: bool = False) -> None:
        outcomes = create_outcomes(values, self._pending[key], self._plan.context.auction)
        for message in self._settlement.apply_outcome(self._pending.pop(key), outcomes, is_lost=is_lost):
            _logger.warning("warning: %s. The policy keeps its previous state.", message)

    def _expire_decisions(self, now: float, max_count: int) -> None:
        while self._pending:
            key, decision = next(iter(self._pending.items()))
            if decision.deadline > now and len(self._pending) <= max_count:
                break
            if self._is_missing_outcome_lost:
                self._apply_outcome(key, _describe_unsold_auction(decision), is_lost=True)
            else:
                self._settlement.charge_in_full(self._pending.pop(key))


def _infer_schema(experiment: Experiment, model: Model | None) -> LogSchema:
    """Return the schema of a log like the training log, and check that the experiment and the model fit it."""
    model_info = model.info if model else None
    schema = infer_live_schema(experiment, model_info)
    check_model_present(experiment, schema, model_info)
    check_currency("the requests", experiment.log.currency, experiment, model)
    if model is None:
        return LogSchema(schema.auction, schema.roles)
    model.check_predictors(experiment.get_required_predictors(schema).values(), experiment.origin)
    check_role_meanings(experiment, schema, model)
    return LogSchema(schema.auction, schema.roles - ({"won", "sold"} - model.info.roles))


def _forget_price_estimates(state: state_file.DeciderState) -> None:
    """Remove the parts of a state that are relative to the price model with which it was saved."""
    state.engine.settlement.price_drift = DriftState()
    for decision in state.pending.values():
        decision.price_outputs = None


def _describe_unsold_auction(decision: PendingDecision) -> dict[str, int]:
    return {"sold": 0, "floor": min(decision.floors.values(), default=decision.logged_floor)}
