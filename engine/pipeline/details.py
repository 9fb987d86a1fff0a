"""Builds detail records, which hold a policy's evaluation criteria, curve and segments."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

from bidreplay.engine.core.columns import PolicyId
from bidreplay.engine.core.money import NANOS_PER_CURRENCY_UNIT
from bidreplay.engine.experiment.baselines import get_floor_baseline
from bidreplay.engine.experiment.plan import ExecutionPlan
from bidreplay.engine.metrics.bidder_auctions import BIDDER_SEGMENT_UNITS
from bidreplay.engine.metrics.blocks import BlockAccumulator
from bidreplay.engine.metrics.floor_response import RESPONSE_UNITS
from bidreplay.engine.metrics.floors import FLOOR_SEGMENT_UNITS
from bidreplay.engine.metrics.records import DetailRecord, EvaluationCriteria
from bidreplay.engine.metrics.segments import SegmentAccumulator


@dataclass(frozen=True)
class DetailRecordBuilder:
    plan: ExecutionPlan
    segments: Mapping[str, SegmentAccumulator]
    blocks: BlockAccumulator
    position: int

    def build_record(self, policy_id: PolicyId, curve: list[float] | None) -> DetailRecord:
        is_floor = policy_id.side == "floors"
        segments = {
            column: list(accumulator.iter_largest(_get_metric_sources(policy_id, accumulator.sums)))
            for column, accumulator in self.segments.items()
        }
        return DetailRecord(
            kind="detail",
            position=self.position,
            side=policy_id.record_side,
            policy=policy_id.name,
            terms=self._get_floor_criteria(policy_id) if is_floor else self._get_bidder_criteria(policy_id),
            curve=curve,
            segments=segments,
            blocks=self.blocks.get_series(_get_metric_sources(policy_id, self.blocks.sums, RESPONSE_UNITS)),
        )

    def _get_floor_criteria(self, policy_id: PolicyId) -> EvaluationCriteria:
        experiment = self.plan.experiment
        coverage_target = None if policy_id.is_implicit else experiment.floors[policy_id.name].get_coverage_target()
        target, risk = coverage_target or (None, None)
        baseline = get_floor_baseline(experiment, policy_id)
        return EvaluationCriteria(
            baseline=None if baseline == policy_id else [baseline.record_side, baseline.name],
            measure="revenue",
            target=target,
            risk=risk,
            value_per_click=None,
            is_adaptive=not policy_id.is_implicit and experiment.floors[policy_id.name].is_adaptive,
        )

    def _get_bidder_criteria(self, policy_id: PolicyId) -> EvaluationCriteria:
        comparison = self.plan.comparisons.get(policy_id)
        bidder = self.plan.reported_bidders[policy_id]
        campaign = bidder.campaign
        value_per_click = campaign.value_per_click
        criteria = EvaluationCriteria(
            baseline=[comparison.baseline.record_side, comparison.baseline.name] if comparison else None,
            measure=comparison.measure if comparison else campaign.action,
            target=None,
            risk=None,
            value_per_click=None if value_per_click is None else value_per_click / NANOS_PER_CURRENCY_UNIT,
            equal_spend_measure=comparison.equal_spend_measure if comparison else None,
            is_adaptive=bidder.is_adaptive,
        )
        if campaign.value_per_conversion is not None:
            criteria["value_per_conversion"] = campaign.value_per_conversion / NANOS_PER_CURRENCY_UNIT
        if comparison and comparison.differing_rates:
            criteria["differing_rates"] = list(comparison.differing_rates)
        return criteria


def _get_metric_sources(
    policy_id: PolicyId, measure_names: Container[str], extra_units: Mapping[str, int] | None = None
) -> dict[str, tuple[str, int]]:
    """Map each of a policy's metrics to its measure name and divisor, if that name is in `measure_names`."""
    units = FLOOR_SEGMENT_UNITS if policy_id.side == "floors" else BIDDER_SEGMENT_UNITS
    sources = {
        metric: (policy_id.get_segment_measure(metric), divisor)
        for metric, divisor in {**units, **(extra_units or {})}.items()
    }
    return {metric: source for metric, source in sources.items() if source[0] in measure_names}
