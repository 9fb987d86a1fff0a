"""The speed benchmark's experiment as an engineer would implement it for one log, without bidreplay's pipeline.

It reuses bidreplay's folded networks, tuned parameters, bid formula and pacing arithmetic, so that the results can be
compared.
It omits the rest of bidreplay's work: row validation, price intervals, breakdowns and the report.
"""

import math
from bisect import bisect_left
from functools import cache
from itertools import pairwise

import numpy as np
import tensorflow as tf
from keras import ops

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.bidders.formulas import compute_averse_profit_bids
from bidreplay.engine.bidders.pacing import PacingState
from bidreplay.engine.core.columns import PolicyId
from bidreplay.engine.core.money import MICROS_PER_CPM
from bidreplay.engine.core.windows import Window
from bidreplay.engine.experiment.plan import ExecutionPlan, tune_plan
from bidreplay.engine.floors.hazard import HazardParameters
from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.models.features.encoder import get_vocabulary_name
from bidreplay.models.networks.folding import fold_dense_layer, load_dense_layer
from bidreplay.models.predictors import click
from bidreplay.replay.experiment_loader import load_experiment_and_model
from bidreplay.replay.ingest.formats import ipinyou

WINDOW_SIZE = 10_000
RISK = 0.2
CALIBRATION_INTERVAL = 100
"""The number of events between updates of the floor's calibration."""
CALIBRATION_MEMORY = 400
"""The number of events over which calibration absorbs a change in the market."""
BIDDER_NAMES = ("rap", "paced")
PACED_INDEX = BIDDER_NAMES.index("paced")
NO_BID = -1


@cache
def parse_user_agent(user_agent):
    """Return the operating system and the browser."""
    return [
        next((name for marker, name in names_by_marker.items() if marker in user_agent.lower()), "other")
        for names_by_marker in (ipinyou.SYSTEMS_BY_SUBSTRING, ipinyou.BROWSERS_BY_SUBSTRING)
    ]


def split_at_multiples(position, event_count, interval):
    """Return the (start, stop) offsets that split a batch, starting at `position`, at each multiple of `interval`."""
    return pairwise([0, *range(interval - position % interval, event_count, interval), event_count])


class Scorer:
    """The hazard network and the click network, compiled into one XLA function.

    Attributes:
        network: Maps feature ids to the conditional survival probability of each price cell, and to pCTR.
        id_lookups: For each feature, a dictionary from value to id, and the id of unknown values.
        parameters: The result of bidreplay's tuning, for `AuctionSimulator`.
        plan: The policies that bidreplay creates from `parameters`.
    """

    def __init__(self, config, model_directory):
        experiment, model = load_experiment_and_model(config, model_directory)
        schema = LogSchema("second-price", frozenset(model.manifest.roles))
        self.parameters = tune_plan(experiment, schema, model.tuning_data)
        self.plan = ExecutionPlan.from_parameters(experiment, schema, self.parameters)

        encoder = model.encoder
        hazard_weights = model.load_weights(PredictorSpec("hazard"))
        hidden_layer = fold_dense_layer(encoder, encoder.features, hazard_weights, "embedding0", "hidden0")
        output_layer = load_dense_layer(hazard_weights, "output0")
        click_spec = PredictorSpec("click")
        predict_pctr = click.load(click_spec, encoder, model.load_weights(click_spec)).forward

        def run_networks(ids):
            return ops.sigmoid(-output_layer(ops.relu(hidden_layer(ids)))), predict_pctr(ids)

        self.network = tf.function(run_networks, jit_compile=True)

        self.id_lookups = {}
        for name in encoder.features:
            id_range = encoder.get_id_range(name)
            unknown_id = id_range.stop - 1
            vocabulary = encoder.vocabularies[get_vocabulary_name(name)]
            self.id_lookups[name] = dict(zip(vocabulary, range(id_range.start, unknown_id), strict=True)), unknown_id

    def encode_records(self, records):
        """Return the feature ids of `records`, shape (event_count, feature_count)."""
        columns = [
            [id_by_value.get(str(record[name]), unknown_id) for record in records]
            for name, (id_by_value, unknown_id) in self.id_lookups.items()
        ]
        return np.array(columns, np.int32).T

    def score_ids(self, ids):
        """Return the network's outputs. The batch is padded to a power of two, so that few shapes are compiled."""
        padded_ids = np.zeros((1 << (len(ids) - 1).bit_length(), ids.shape[1]), np.int32)
        padded_ids[: len(ids)] = ids
        return [output.numpy()[: len(ids)] for output in self.network(padded_ids)]

    def warm_up(self, max_batch_size):
        """Compile the network for every power of two up to `max_batch_size`."""
        for exponent in range(max_batch_size.bit_length()):
            self.network(np.zeros((1 << exponent, len(self.id_lookups)), np.int32))


class AuctionSimulator:
    """Calibrates the floor, charges both bidders' budgets, and computes the metrics of each window."""

    def __init__(self, plan, parameters):
        self._load_tuned_parameters(plan, parameters)
        self._cell_start_cpms = (self._cell_starts / MICROS_PER_CPM).astype(np.float32)
        self._candidate_thresholds = [(lower + upper) / 2 for lower, upper in pairwise(self._candidate_logits)]
        self._coverage_logit = math.log((1 - RISK) / RISK)
        self._miss_count = 0
        self._pacing_state = PacingState()
        self._start_window()
        self.position = 0
        self.window_metrics = []

    def process_batch(self, conditional_survival, pctr, price_cpms, clicks):
        """Return the floors and each bidder's bids in micros, shape (3, event_count). A missing bid is `NO_BID`."""
        pctr = pctr.astype(np.float64)
        prices = np.asarray(price_cpms, np.int64) * MICROS_PER_CPM
        clicks = np.asarray(clicks)
        event_budget = self._budget / MICROS_PER_CPM / WINDOW_SIZE
        rap_cpms = compute_averse_profit_bids(
            self._click_value * pctr, event_budget=event_budget, **self._rap_parameters
        )
        rap_bids = (rap_cpms * MICROS_PER_CPM).astype(np.int64)
        decisions = []
        for start, stop in split_at_multiples(self.position, len(prices), WINDOW_SIZE):
            events = slice(start, stop)
            floors = self._select_floors(conditional_survival[events], prices[events])
            bids, wins = self._settle_bids(pctr[events], prices[events], rap_bids[events])
            decisions.append(np.vstack([floors, bids]))
            self._window_chunks.append([prices[events], pctr[events], clicks[events], floors, *wins])
            self.position += stop - start
            if self.position % WINDOW_SIZE == 0:
                self._close_window()
        return np.hstack(decisions)

    def compute_totals(self):
        """Return the sum of each metric over the closed windows."""
        return {name: sum(metrics[name] for metrics in self.window_metrics) for name in self.window_metrics[0]}

    def _load_tuned_parameters(self, plan, parameters):
        hazard = HazardParameters.model_validate(parameters.floors["hazard"])
        self._cell_starts = np.array(hazard.objective.cell_starts)
        self._candidate_kappas = np.array(hazard.calibration.settings, np.float32)
        self._candidate_logits = plan.get_floor("hazard").selector.coverage_logits
        self._pacing_controller = plan.bidders[PolicyId("bidders", "paced")].selector
        self._rap_parameters = parameters.bidders["rap"]
        campaign = parameters.campaigns["rap"]
        self._budget = campaign.budget
        self._click_value = campaign.value_per_click / MICROS_PER_CPM

    def _select_floors(self, conditional_survival, prices):
        """Compute the floors of only the candidate that calibration selects. The last candidate is a floor of 0."""
        survival = np.ones((len(prices), len(self._cell_starts)), np.float32)
        np.cumprod(conditional_survival, axis=1, out=survival[:, 1:])
        floors = np.zeros(len(prices), np.int64)
        for start, stop in split_at_multiples(self.position, len(prices), CALIBRATION_INTERVAL):
            candidate_index = bisect_left(self._candidate_thresholds, self._coverage_logit)
            if candidate_index < len(self._candidate_kappas):
                scores = survival[start:stop] * (self._cell_start_cpms + self._candidate_kappas[candidate_index])
                floors[start:stop] = self._cell_starts[scores.argmax(axis=1)]
            self._miss_count += np.count_nonzero(floors[start:stop] > prices[start:stop])
            if (self.position + stop) % CALIBRATION_INTERVAL == 0:
                excess_misses = self._miss_count - RISK * CALIBRATION_INTERVAL
                logit = self._coverage_logit + excess_misses / (CALIBRATION_MEMORY * RISK * (1 - RISK))
                self._coverage_logit = min(max(logit, self._candidate_logits[0] - 1), self._candidate_logits[-1] + 1)
                self._miss_count = 0
        return floors

    def _settle_bids(self, pctr, prices, rap_bids):
        """Return each bidder's bids and wins, for events of one window."""
        state = self._pacing_state
        budgets = self._remaining_budgets
        is_stopped = self._is_stopped
        window_start = self.position - self.position % WINDOW_SIZE
        next_update, multiplier = self._get_pacing_step()
        bids = [], []
        wins = [], []
        events = zip(pctr.tolist(), prices.tolist(), rap_bids.tolist(), strict=True)
        for position, (click_rate, price, rap_bid) in enumerate(events, self.position):
            if position >= next_update:
                window = Window(window_start, window_start + WINDOW_SIZE)
                self._pacing_controller.update_multiplier(state, budgets[PACED_INDEX], window, position, position)
                next_update, multiplier = self._get_pacing_step()
            for bidder, bid in enumerate((rap_bid, int(click_rate * multiplier))):
                is_won = not is_stopped[bidder] and bid >= price
                # A conditional expression is faster than min() in this loop.
                bids[bidder].append(NO_BID if is_stopped[bidder] else bid if bid < budgets[bidder] else budgets[bidder])
                if is_won and price > budgets[bidder]:
                    is_won = False
                    is_stopped[bidder] = not (bidder == PACED_INDEX and state.is_final_phase)
                elif is_won:
                    budgets[bidder] -= price
                wins[bidder].append(is_won)
        return bids, [np.array(bidder_wins) for bidder_wins in wins]

    def _get_pacing_step(self):
        """Return the position of the next pacing update, and the bid in micros for a pCTR of 1 until then."""
        state = self._pacing_state
        return min(state.next_update_position, state.next_update_clock), math.exp(state.log_multiplier) * MICROS_PER_CPM

    def _start_window(self):
        self._remaining_budgets = [self._budget] * len(BIDDER_NAMES)
        self._is_stopped = [False] * len(BIDDER_NAMES)
        self._window_chunks = []
        self._pacing_state.next_update_position = 0

    def _close_window(self):
        prices, pctr, clicks, floors, *wins = map(np.concatenate, zip(*self._window_chunks, strict=True))
        covered_floors = floors[floors <= prices]
        cost_order = (prices / pctr).argsort()
        metrics = {
            "covered": len(covered_floors),
            "captured": covered_floors.sum() / MICROS_PER_CPM,
            "morp": np.median(covered_floors) / MICROS_PER_CPM,
            "hindsight": np.interp(self._budget, prices[cost_order].cumsum(), pctr[cost_order].cumsum()),
        }
        for name, is_won, is_stopped in zip(BIDDER_NAMES, wins, self._is_stopped, strict=True):
            metrics[f"{name} impressions"] = is_won.sum()
            metrics[f"{name} clicks"] = clicks @ is_won.astype(int)
            metrics[f"{name} expected_clicks"] = pctr @ is_won
            metrics[f"{name} spend"] = prices @ is_won / (1000 * MICROS_PER_CPM)
            metrics[f"{name} early_stop_rate"] = is_stopped
        self.window_metrics.append({name: float(value) for name, value in metrics.items()})
        self._pacing_controller.record_spend(self._pacing_state, self._remaining_budgets[PACED_INDEX], 0)
        self._start_window()
