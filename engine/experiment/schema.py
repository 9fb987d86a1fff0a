"""A validated experiment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.bidders.base import BidderConfig
from bidreplay.engine.core.config import BaseConfig
from bidreplay.engine.errors import prefix_errors
from bidreplay.engine.experiment.guardrails import OptimizeConfig
from bidreplay.engine.experiment.join import JoinConfig
from bidreplay.engine.experiment.parsing import PolicyTables, parse_policies, parse_table
from bidreplay.engine.experiment.sections import AuctionConfig, LogConfig, ReportConfig, TrainConfig, WindowConfig
from bidreplay.engine.floors.base import FloorConfig
from bidreplay.engine.policy.base import PredictorSpec


class _ExperimentDocument(BaseConfig):
    log: dict[str, Any] = {}
    auction: dict[str, Any] = {}
    window: dict[str, Any] = {}
    join: dict[str, Any] = {}
    train: dict[str, Any] = {}
    report: dict[str, Any] = {}
    optimize: dict[str, Any] = {}
    floors: dict[str, dict[str, Any]] = {}
    bidders: dict[str, dict[str, Any]] = {}


@dataclass(frozen=True)
class Experiment:
    tables: Mapping[str, Any]
    """The source document, with sweeps unexpanded. It is stored with models and runs, and sent to workers."""
    origin: str
    """The experiment's name in error messages."""
    log: LogConfig
    auction: AuctionConfig
    window: WindowConfig
    join: JoinConfig
    train: TrainConfig
    report: ReportConfig
    optimize: OptimizeConfig
    floors: Mapping[str, FloorConfig]
    bidders: Mapping[str, BidderConfig]

    @classmethod
    def parse(cls, tables: Mapping[str, Any], origin: str = "the experiment") -> Self:
        """Validate the tables of an experiment file. An invalid one raises an `InputError` that names `origin`."""
        with prefix_errors(origin):
            document = parse_table(_ExperimentDocument, tables, "")
            floors, bidders = parse_policies(document.floors, document.bidders)
            log = parse_table(LogConfig, document.log, "log")
            return cls(
                tables=tables,
                origin=origin,
                log=log,
                auction=parse_table(AuctionConfig, document.auction, "auction"),
                window=parse_table(WindowConfig, {"timezone": log.timezone} | document.window, "window"),
                join=parse_table(JoinConfig, document.join, "join"),
                train=parse_table(TrainConfig, document.train, "train"),
                report=parse_table(ReportConfig, document.report, "report"),
                optimize=parse_table(OptimizeConfig, document.optimize, "optimize"),
                floors=floors,
                bidders=bidders,
            )

    def with_breakdowns(self, columns: Sequence[str]) -> Self:
        """Return a copy with `columns` appended to `report.by`."""
        if not columns:
            return self
        table = {"by": list(dict.fromkeys([*self.report.by, *columns]))}
        with prefix_errors(self.origin):
            report = parse_table(ReportConfig, table, "report")
        return replace(self, tables={**self.tables, "report": table}, report=report)

    def with_log(self, log: LogConfig) -> Self:
        """Return a copy with `log` as its `[log]` section."""
        return replace(self, tables={**self.tables, "log": log.model_dump(exclude_unset=True)}, log=log)

    def with_floors_only(self, floors: Mapping[str, FloorConfig]) -> Self:
        """Return a copy whose only policies are `floors`."""
        floor_tables = {name: config.model_dump(exclude_defaults=True) for name, config in floors.items()}
        return replace(self, tables={**self.tables, "floors": floor_tables, "bidders": {}}, floors=floors, bidders={})

    def with_policy_tables(self, floor_tables: PolicyTables, bidder_tables: PolicyTables) -> Self:
        """Return a copy with the policies of these tables, for an experiment that has none."""
        floors, bidders = parse_policies(floor_tables, bidder_tables)
        sides = {side: tables for side, tables in (("floors", floor_tables), ("bidders", bidder_tables)) if tables}
        return replace(self, tables={**self.tables, **sides}, floors=floors, bidders=bidders)

    @property
    def policies(self) -> dict[str, FloorConfig | BidderConfig]:
        """Every policy, keyed by `floors.NAME` or `bidders.NAME`."""
        floors = {f"floors.{name}": config for name, config in self.floors.items()}
        return floors | {f"bidders.{name}": config for name, config in self.bidders.items()}

    @property
    def has_adaptive_bidder(self) -> bool:
        return any(config.is_adaptive for config in self.bidders.values())

    def get_required_predictors(self, schema: LogSchema) -> dict[str, PredictorSpec]:
        """Return the predictors that the policies need for a log with `schema`, by key."""
        specs = [spec for config in self.policies.values() for spec in config.get_required_predictors(schema)]
        return {spec.key: spec for spec in specs}

    def requires_model(self, schema: LogSchema) -> bool:
        """Return whether any policy needs a predictor or statistics of a training log."""
        needs_tuning_data = any(bidder.requires_tuning_data(schema) for bidder in self.bidders.values())
        return needs_tuning_data or bool(self.get_required_predictors(schema))
