"""Loads a user's policy class, and adapts it to the engine's policy interfaces."""

import importlib
import json
import math
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
from pydantic import ConfigDict, Field

from bidreplay.engine import own
from bidreplay.engine.core.events import Requests
from bidreplay.engine.core.money import MISSING, Micros, to_micros
from bidreplay.engine.core.tagged_json import decode_tagged_json, encode_tagged_json
from bidreplay.engine.errors import InputError
from bidreplay.engine.policy.base import CandidateGenerator, PolicyConfig
from bidreplay.engine.policy.failures import PolicyEventError
from bidreplay.engine.policy.feedback import BidFeedback, FloorFeedback
from bidreplay.engine.policy.module_importer import use_policy_directory
from bidreplay.engine.policy.stateful import PolicyInputs, StatefulPolicy, StateSlot, find_fixed_step_stop

_MAX_STEP_SIZE = 100_000
_USER_CODE_LOCK = threading.Lock()
"""Batches are scored on several threads, and a user's class need not be thread-safe."""


class CustomPolicyConfig(PolicyConfig):
    """The table of a `module:Class` policy. Unknown keys are passed to the class's constructor."""

    model_config = ConfigDict(extra="allow")

    module_folder: str = Field("", exclude=True)
    """The directory from which the module is imported. The experiment loader sets it."""
    module_digest: str = ""
    """A digest of the module's source, so that workers with different code use different topics."""

    base_class: ClassVar[type[own.Floor | own.Bidder]]

    @cached_property
    def adapter(self) -> CustomPolicyAdapter:
        return _load_custom_policy(self.policy, self.module_folder, self.base_class, self.model_extra or {})

    @property
    def is_adaptive(self) -> bool:
        return self.adapter.has_state

    def get_text_columns(self) -> list[str]:
        return list(self.adapter.policy.columns)


@dataclass
class GenericPolicyState:
    state: str
    """The policy's state as JSON, so that it has the same types before and after a recovery."""
    feedback: dict[str, list[float | None]] = field(default_factory=dict)
    """The feedback received so far in the current step, with None for NaN."""
    text_feedback: dict[str, list[str | None]] = field(default_factory=dict)
    """A bidder's declared columns for the same events."""
    learning_errors: list[str] = field(default_factory=list)
    """The messages of the calls of `learn` that failed in the current batch."""


@dataclass(frozen=True)
class CustomPolicyAdapter(StatefulPolicy[GenericPolicyState, FloorFeedback | BidFeedback]):
    """Runs a user's policy, validates its output, and names it in every error."""

    name: str
    policy: own.Floor | own.Bidder
    rate_columns: tuple[str | None, str | None] = (None, None)
    """A bidder's own columns for pCTR and pCVR."""

    state_slot: ClassVar[StateSlot] = "generic"

    @property
    def has_state(self) -> bool:
        return self.create_state().state != "null"

    def split_stages(self) -> tuple[CandidateGenerator | None, StatefulPolicy[Any, Any]]:
        """Return the score and settle stages. A stateless policy runs in the first, and any other in the second."""
        if not self.has_state:
            return CandidateGenerator(lambda requests: self._decide_requests(requests, "null", 0)), StatefulPolicy()
        return None, self

    def create_state(self) -> GenericPolicyState:
        with _add_error_context(self.name):
            return GenericPolicyState(json.dumps(self.policy.start(), allow_nan=False))

    def begin_step(self, state: GenericPolicyState, inputs: PolicyInputs, start: int) -> int:
        return find_fixed_step_stop(inputs, start, self.policy.step)

    def decide(self, state: GenericPolicyState, inputs: PolicyInputs, rows: slice) -> Micros:
        assert inputs.requests is not None
        return self._decide_requests(inputs.requests[rows], state.state, inputs.positions.item(rows.start))

    def update(self, state: GenericPolicyState, feedback: FloorFeedback | BidFeedback) -> None:
        """Append `feedback` to the buffer, and call the policy's `learn` if the step is complete."""
        # A checkpoint of state format 1 can hold part of a step with fewer keys.
        buffered_count = max(map(len, state.feedback.values()), default=0)
        columns = feedback.to_columns()
        if isinstance(feedback, BidFeedback) and feedback.progress is not None:
            requests = feedback.progress.requests.with_rates(*self.rate_columns)
            rates = {"pctr": requests.pctr, "pcvr": requests.pcvr}
            columns |= {name: values for name, values in rates.items() if values is not None}
            for name in self.policy.columns:
                state.text_feedback.setdefault(name, [None] * buffered_count).extend(
                    requests.get_text(name).to_pylist()
                )
        for name, values in columns.items():
            buffer = state.feedback.setdefault(name, [None] * buffered_count)
            buffer.extend(None if math.isnan(value) else value for value in values.tolist())
        if feedback.stop_position % self.policy.step:
            return
        step_feedback: own.Feedback = {name: np.array(values, object) for name, values in state.text_feedback.items()}
        step_feedback |= {name: np.array(values, np.float64) for name, values in state.feedback.items()}
        try:
            state.state = self._compute_next_state(state.state, step_feedback)
        except InputError as error:
            state.learning_errors.append(str(error))
        state.feedback, state.text_feedback = {}, {}

    def _compute_next_state(self, state_json: str, feedback: own.Feedback) -> str:
        with _add_error_context(self.name):
            next_state = self.policy.learn(json.loads(state_json), feedback)
            if next_state is None:
                raise ValueError("learn must return the next state, got None")
            return json.dumps(next_state, allow_nan=False, default=lambda array: array.tolist())

    def _decide_requests(self, requests: Requests, state_json: str, start_index: int) -> Micros:
        compute_amounts = partial(self._compute_amounts, state_json)
        try:
            return compute_amounts(requests)
        except InputError as error:
            raise PolicyEventError(str(error), compute_amounts, requests, start_index) from error.__cause__

    def _compute_amounts(self, state_json: str, requests: Requests) -> Micros:
        policy, event_count = self.policy, len(requests)
        with _USER_CODE_LOCK, _add_error_context(self.name):
            hook = policy.floors if isinstance(policy, own.Floor) else policy.bids
            events = own.Events(requests.with_rates(*self.rate_columns))
            amounts = np.asarray(hook(events, json.loads(state_json)), np.float64)
            if amounts.shape not in {(), (event_count,)}:
                raise ValueError(f"it must return a scalar or shape ({event_count},), got shape {amounts.shape}")
            amounts = np.broadcast_to(amounts, event_count)
            is_invalid = (amounts < 0) | np.isinf(amounts) | (np.isnan(amounts) & isinstance(policy, own.Floor))
            if is_invalid.any():
                raise ValueError(f"it must return finite, non-negative amounts, got {amounts[is_invalid][0]}")
        return np.where(np.isnan(amounts), MISSING, to_micros(amounts))


def import_policy_class(name: str, directory: str, base_class: type[own.Floor | own.Bidder]) -> Any:
    """Return the class that `name` gives as `module:Class`."""
    module_name, _, class_name = name.partition(":")
    with _add_error_context(name), use_policy_directory(directory, module_name):
        policy_class = getattr(importlib.import_module(module_name), class_name)
        if not (isinstance(policy_class, type) and issubclass(policy_class, base_class)):
            raise TypeError(f"it must be a subclass of bidreplay.engine.own.{base_class.__name__}")
    return policy_class


def _load_custom_policy(
    name: str, directory: str, base_class: type[own.Floor | own.Bidder], arguments: dict[str, Any]
) -> CustomPolicyAdapter:
    """Instantiate the class that `name` gives as `module:Class`."""
    policy_class = import_policy_class(name, directory, base_class)
    with _add_error_context(name), use_policy_directory(directory, name.partition(":")[0]):
        # The round trip gives the constructor the same values here as in a Kafka worker.
        policy = policy_class(**decode_tagged_json(encode_tagged_json(arguments)))
        if isinstance(policy.columns, str):
            raise ValueError(f"columns must be a list of names, got {policy.columns!r}")
        if not (isinstance(policy.step, int) and 0 < policy.step <= _MAX_STEP_SIZE):
            raise ValueError(f"step must be an integer from 1 to {_MAX_STEP_SIZE:,}, got {policy.step!r}")
    return CustomPolicyAdapter(name, policy)


@contextmanager
def _add_error_context(name: str) -> Iterator[None]:
    """Convert any exception to an `InputError` that names the policy and the line of the user's module."""
    try:
        yield
    except Exception as error:
        filename = name.partition(":")[0].rpartition(".")[2] + ".py"
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(filename)]
        location = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        raise InputError(f"the policy {name} failed{location}: {type(error).__name__}: {error}") from error
