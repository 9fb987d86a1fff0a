"""The results that the terminal and the HTML report display, from a summary or from a run's metrics records."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from bidreplay.engine.analysis.run_metrics import RunMetrics
from bidreplay.engine.metrics.records import TotalMetrics
from bidreplay.engine.metrics.schema import CumulativeBidderMetrics, FloorMetrics
from bidreplay.report.explanations import explain_verdicts
from bidreplay.report.recommendations import explain_recommendations
from bidreplay.report.summary import Recommendation, Summary, Verdicts


@dataclass(frozen=True)
class RunResults:
    event_count: int
    currency: str | None
    in_sample: bool
    floors: Mapping[str, FloorMetrics]
    bidders: Mapping[str, CumulativeBidderMetrics]
    portfolios: Mapping[str, CumulativeBidderMetrics]
    baselines: Mapping[str, TotalMetrics]
    verdicts: Verdicts
    recommendations: dict[str, Recommendation]

    @classmethod
    def from_summary(cls, summary: Summary) -> Self:
        return cls(
            event_count=summary["events"]["replayed"],
            currency=summary["currency"],
            in_sample=summary["in_sample"],
            floors=summary["floors"],
            bidders=summary["bidders"],
            portfolios=summary["portfolios"],
            baselines=summary["baselines"],
            verdicts=summary["verdicts"],
            recommendations=summary["recommendations"],
        )

    @classmethod
    def from_run_metrics(cls, run_metrics: RunMetrics) -> Self:
        verdicts = explain_verdicts(run_metrics)
        return cls(
            event_count=run_metrics.aggregated_count,
            currency=run_metrics.metadata["setting"]["currency"] if run_metrics.metadata else None,
            in_sample=run_metrics.in_sample,
            floors=run_metrics.get_metrics("floors"),
            bidders=run_metrics.get_metrics("bidders"),
            portfolios=run_metrics.get_metrics("portfolios"),
            baselines=run_metrics.get_metrics("baselines"),
            verdicts=verdicts,
            recommendations=explain_recommendations(run_metrics, verdicts),
        )
