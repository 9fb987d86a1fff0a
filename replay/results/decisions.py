"""Reads selected columns and rows of a run's `decisions/`."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset as ds

from bidreplay.engine.errors import InputError, format_suggestion
from bidreplay.replay.output.run_directory import DECISIONS_DIRECTORY, translate_read_errors

_EVENT_COLUMNS = ("position", "id", "time")


class DecisionReader:
    """The decisions of the finished run in `directory`.

    Args:
        directory: The run directory.
        event_count: The number of events that the run replayed.
        cost_suffixes: The suffix that names the basis of each bidder's costs, by bidder name.
    """

    def __init__(self, directory: Path, event_count: int, cost_suffixes: Mapping[str, str]) -> None:
        self._directory = directory
        with translate_read_errors(directory):
            paths = sorted((directory / DECISIONS_DIRECTORY).glob("part-*.parquet"))
            self._dataset = ds.dataset([str(path) for path in paths], format="parquet")
            if (row_count := self._dataset.count_rows()) != event_count:
                raise ValueError(f"{DECISIONS_DIRECTORY}/ has {row_count:,} rows for {event_count:,} events")
        self._stored_names: dict[str, str] = {}
        for stored_name in self._dataset.schema.names:
            kind, _, policy_name = stored_name.partition(":")
            name = f"cost{cost_suffixes[policy_name]}:{policy_name}" if kind == "cost" else stored_name
            self._stored_names[name] = stored_name

    @property
    def column_names(self) -> list[str]:
        return list(self._stored_names)

    def select_columns(self, columns: str | Iterable[str] | None, policies: str | Iterable[str] | None) -> list[str]:
        """Return `columns`, and with `policies` also their columns and those that identify an event."""
        if columns is None and policies is None:
            return self.column_names
        selected_names = _check_names("columns", columns, self.column_names)
        if policies is None:
            return selected_names
        owners = {name: name.partition(":")[2] for name in self.column_names if ":" in name}
        policy_names = _check_names("policies", policies, list(dict.fromkeys(owners.values())))
        event_names = [name for name in _EVENT_COLUMNS if name in self._stored_names]
        policy_columns = [name for name, owner in owners.items() if owner in policy_names]
        return list(dict.fromkeys([*event_names, *selected_names, *policy_columns]))

    def read_table(self, column_names: list[str], start: int, stop: int | None) -> pa.Table:
        """Read the events at the positions from `start` to before `stop`. Other row groups are skipped."""
        for parameter, position in (("start", start), ("stop", stop or 0)):
            if position < 0:
                raise InputError(f"{parameter} must be an event position of at least 0, got {position}.")
        condition = ds.field("position") >= start
        if stop is not None:
            condition &= ds.field("position") < stop
        with translate_read_errors(self._directory):
            return self._dataset.to_table(self._get_projection(column_names), filter=condition)

    def iter_tables(self, column_names: list[str], batch_size: int) -> Iterator[pa.Table]:
        """Yield tables of `batch_size` events in position order. The last may be shorter."""
        pending = None
        with translate_read_errors(self._directory):
            projection = self._get_projection(column_names)
            for fragment in self._dataset.get_fragments():
                # A scan of the whole dataset would read ahead of a slow caller without limit.
                for row_group in fragment.split_by_row_group():
                    table = row_group.to_table(self._dataset.schema, projection)
                    pending = table if pending is None else pa.concat_tables([pending, table])
                    while len(pending) >= batch_size:
                        yield pending.slice(0, batch_size)
                        pending = pending.slice(batch_size)
        if pending is not None and len(pending):
            yield pending

    def _get_projection(self, column_names: list[str]) -> dict[str, ds.Expression]:
        return {name: ds.field(self._stored_names[name]) for name in column_names}


def _check_names(parameter: str, names: str | Iterable[str] | None, valid_names: list[str]) -> list[str]:
    requested_names = [names] if isinstance(names, str) else list(names or ())
    for name in requested_names:
        if name not in valid_names:
            raise InputError(
                f'{parameter} names "{name}", which the decisions do not have.{format_suggestion(name, valid_names)} '
                f"They have: {', '.join(valid_names)}."
            )
    return requested_names
