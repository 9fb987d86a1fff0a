"""Checks that a log, an experiment and a model can be used together."""

import re
from collections.abc import Collection, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from bidreplay.engine.auction.outcomes import LogSchema
from bidreplay.engine.auction.spend import LoggedSpend
from bidreplay.engine.core.money import MICROS_PER_CPM
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.requirements import get_replay_predictors
from bidreplay.engine.experiment.schema import Experiment
from bidreplay.models.sequence_hashes import iter_sequence_hashes
from bidreplay.models.storage import Model
from bidreplay.replay.ingest.expression_columns import find_expression_columns
from bidreplay.replay.ingest.log import LogReader, SpooledEvents

_MAX_PRICE_RATIO = 30
"""Markets do not move by this factor. Prices in cents, or per impression, differ from CPMs by more."""
MIN_PRICE_COUNT = 100
"""A log with fewer prices has no reliable mean price."""
_BIDDER_ROLES = ("pctr", "pcvr", "click", "conversion", "value")
"""Bidders are tuned on these. The auction's outcomes may be mapped freely, and `check_price_unit` checks their unit."""


def check_required_roles(log: LogReader, experiment: Experiment) -> None:
    """Raise `InputError` if `log` has no column for a role that a policy or the window requires."""
    config_paths_by_role = {
        role: config_path for config_path, policy in experiment.policies.items() for role in policy.get_required_roles()
    }
    if experiment.window.duration is not None:
        config_paths_by_role["time"] = "window.duration"
    for role, config_path in config_paths_by_role.items():
        if role not in log.schema.roles:
            raise InputError(
                f'{log.paths[0]} has no column "{role}", which {config_path} in {experiment.origin} needs. '
                f'Map a column to it with [log.columns] {role} = "...".'
            )


def check_currency(log_name: str, currency: str | None, experiment: Experiment, model: Model | None) -> None:
    """Raise `InputError` if a policy or the model declares a currency other than `currency`, which is the log's."""
    currencies_by_source = {config_path: policy.get_currencies() for config_path, policy in experiment.policies.items()}
    if model is not None and model.manifest.currency:
        currencies_by_source[f"the model {model.path}"] = {model.manifest.currency}
    for source, declared_currencies in currencies_by_source.items():
        currencies = sorted(filter(None, {*declared_currencies, currency}))
        if len(currencies) > 1:
            raise InputError(f"{source} and {log_name} mix {' and '.join(currencies)}. Convert them to one currency.")


def check_price_unit(log_name: str, logged_spend: LoggedSpend, model: Model) -> None:
    """Raise `InputError` if the mean prices of the log and of the model's training log suggest different units.

    The floors, budgets and click values that come from a model are in the unit of its training log.
    """
    training_totals = model.manifest.totals
    if not training_totals.impressions or logged_spend.impression_count < MIN_PRICE_COUNT:
        return
    training_cpm = training_totals.spend / training_totals.impressions / MICROS_PER_CPM
    log_cpm = logged_spend.amount / logged_spend.impression_count / MICROS_PER_CPM
    if not 1 / _MAX_PRICE_RATIO < log_cpm / training_cpm < _MAX_PRICE_RATIO:
        raise InputError(
            f"the mean price in {log_name} is {log_cpm:.3g}, but the model {model.path} was trained on a mean "
            f"price of {training_cpm:.3g}. Express both in one unit with log.columns.price, or train again."
        )


def is_in_sample(log: LogReader, events: SpooledEvents, model: Model) -> bool:
    """Return whether the log overlaps the model's training log: by time if both have times, else by content."""
    training_traffic = model.manifest.totals.traffic
    if training_traffic is None or events.spool.time_range is None:
        if not set(model.manifest.file_digests).isdisjoint(log.compute_file_digests()):
            return True
        training_hashes = pa.array(model.load_sequence_hashes())
        log_hashes = iter_sequence_hashes(batch.rows for batch in events.iter_batches())
        return any(pc.is_in(hashes, training_hashes).true_count for hashes in log_hashes)
    first_time, last_time = events.spool.time_range
    return first_time <= training_traffic.last_event_time and training_traffic.first_event_time <= last_time


def check_role_meanings(
    experiment: Experiment,
    schema: LogSchema,
    model: Model,
    log_columns: Collection[str] = (),
    default_roles: Mapping[str, str] | None = None,
) -> None:
    """Raise `InputError` if a role that `model` depends on is mapped differently than in its training.

    A role may move to other columns if the log lacks those that it was trained on: they were renamed.

    Args:
        experiment: The experiment to run.
        schema: The schema of the log.
        model: The model.
        log_columns: The log's columns. A live topic has no header, so only the mapped ones are known to exist.
        default_roles: The expressions that the log's format gives to roles that an experiment does not map.
    """
    if not experiment.requires_model(schema) and not get_replay_predictors(experiment, schema, model.info):
        return
    training_mapping = model.manifest.experiment.get("log", {}).get("columns", {})
    current_mapping = {str(role): text for role, text in experiment.log.columns.items()}
    for role in _BIDDER_ROLES if experiment.bidders else ():
        if role not in model.manifest.roles or role not in schema.roles:
            continue
        default_text = (default_roles or {}).get(role, role)
        training_text, text = training_mapping.get(role, default_text), current_mapping.get(role, default_text)
        if _normalize_expression(training_text) == _normalize_expression(text):
            continue
        available_columns = {*log_columns, *find_expression_columns(text, log_columns)}
        if find_expression_columns(training_text, available_columns) <= available_columns:
            raise InputError(
                f'{experiment.origin} reads {role} from "{text}", but the model {model.path} was trained with '
                f'"{training_text}". Set log.columns.{role} to that, or train again.'
            )


def _normalize_expression(text: str) -> str:
    return re.sub(r'[\s"]', "", text.lower())
