"""Reads and writes the model directory: JSON, Parquet and NumPy arrays, never pickle. See docs/formats.md."""

import hashlib
import json
import unicodedata
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from bidreplay.engine.auction.outcomes import AuctionType
from bidreplay.engine.core.arrays import Array
from bidreplay.engine.core.integer_text import restore_vocabulary_integers
from bidreplay.engine.core.stored import STORED_FORMAT, stored_as
from bidreplay.engine.errors import InputError
from bidreplay.engine.experiment.requirements import ModelInfo
from bidreplay.engine.policy.base import PredictorSpec
from bidreplay.engine.policy.price_model import PRICE_MODEL_PREDICTOR, PriceModel
from bidreplay.engine.policy.tuning_data import TrainingTotals, TuningData, ValidationPredictions
from bidreplay.models.base import FitReport, Weights
from bidreplay.models.features.encoder import FeatureEncoder, FeatureGroups
from bidreplay.models.sequence_hashes import iter_sequence_hashes

MODEL_VERSION = 2
_MODEL_ID_LENGTH = 16
_MANIFEST_FILE = "model.json"
_ENCODER_FILE = "vocabulary.json"
_SAMPLE_FILE = "sample.parquet"
_SEQUENCES_FILE = "sequences.npz"
_WEIGHTS_FILE = "weights_{index}.npz"
_PREDICTIONS_FILE = "held_out_{index}.npz"


class PredictorEntry(BaseModel):
    """A fitted predictor. Its index in `ModelManifest.predictors` is part of its file names."""

    model_config = STORED_FORMAT

    spec: Annotated[PredictorSpec, stored_as("need")]
    report: FitReport


class ModelManifest(BaseModel):
    """The contents of model.json."""

    model_config = STORED_FORMAT

    version: int = MODEL_VERSION
    id: str = ""
    """A digest of the directory's data files and, from version 2, of every other field."""
    experiment: dict[str, Any]
    """The tables of the experiment that the model was trained for."""
    auction: AuctionType
    roles: list[str]
    """The column roles of the training log."""
    currency: str | None
    file_digests: Annotated[list[str], stored_as("files")]
    """The digests of the training log's files."""
    features: dict[str, list[str]]
    """Feature names by group."""
    excluded_features: Annotated[dict[str, str], stored_as("left_out")]
    """The reason for which each excluded column was not used as a feature."""
    totals: TrainingTotals
    rejected_count: Annotated[int, stored_as("rejected")]
    """The number of rejected rows in the training log."""
    device: str
    """The device that ran the training: "CPU" or "GPU"."""
    predictors: Annotated[list[PredictorEntry], stored_as("parts")]


@dataclass(frozen=True)
class Model:
    """An opened model directory. Weights are read on demand."""

    path: Path
    manifest: ModelManifest
    encoder: FeatureEncoder
    tuning_data: TuningData

    @classmethod
    def open(cls, path: Path) -> Self:
        """Read the model directory `path`. Raise `InputError` if it is missing, damaged or in a newer format."""
        if not (path / _MANIFEST_FILE).is_file():
            raise InputError(
                f"{path} is not a model directory: it has no {_MANIFEST_FILE}. Create one with `bidreplay train`."
            )
        try:
            manifest = _read_manifest(path)
            encoder = _read_encoder(path / _ENCODER_FILE, manifest.features)
            predictions = {
                entry.spec.key: _read_predictions(path / _PREDICTIONS_FILE.format(index=index))
                for index, entry in enumerate(manifest.predictors)
            }
            sample = pq.ParquetFile(path / _SAMPLE_FILE).read().combine_chunks().to_batches()[0]
            price_model = None
            if PRICE_MODEL_PREDICTOR.key in predictions:
                index = list(predictions).index(PRICE_MODEL_PREDICTOR.key)
                price_model = PriceModel.from_weights(_read_arrays(path / _WEIGHTS_FILE.format(index=index)))
        except (OSError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"{path} is damaged ({cause}). Copy it again, or train again.") from None
        return cls(
            path, manifest, encoder, TuningData(manifest.totals, sample, predictions, encoder.features, price_model)
        )

    @property
    def info(self) -> ModelInfo:
        """The facts about the model that packages outside `models` depend on."""
        manifest = self.manifest
        return ModelInfo(
            manifest.id,
            manifest.auction,
            frozenset(manifest.roles),
            manifest.currency,
            self.encoder.input_columns,
            self.tuning_data.price_model,
        )

    def load_weights(self, spec: PredictorSpec) -> Weights:
        """Read the weights of `spec`, which must be one of the model's predictors."""
        index = [entry.spec.key for entry in self.manifest.predictors].index(spec.key)
        return _read_arrays(self.path / _WEIGHTS_FILE.format(index=index))

    def load_sequence_hashes(self) -> Array:
        """Read the hashes of the training log's event sequences. For a version 1 model, hash its tuning sample."""
        if self.manifest.version == 1:
            return next(iter_sequence_hashes([self.tuning_data.sample]))
        return _read_arrays(self.path / _SEQUENCES_FILE)["hashes"]

    def check_predictors(self, specs: Iterable[PredictorSpec], origin: str) -> None:
        """Raise `InputError` if the model lacks one of `specs`. `origin` names the experiment that requires them."""
        available_keys = self.tuning_data.predictions.keys()
        for spec in specs:
            if spec.key not in available_keys:
                raise InputError(
                    f"{origin} needs {spec.key}, which the model {self.path} lacks: "
                    f"it has {', '.join(available_keys) or 'no predictor'}. "
                    "Train it again with this experiment, on a log with the same columns."
                )


def write_model(
    directory: Path,
    manifest: ModelManifest,
    encoder: FeatureEncoder,
    tuning_data: TuningData,
    weights_by_key: Mapping[str, Weights],
    sequence_hashes: Array,
) -> None:
    """Write a model into the existing `directory`. The stored manifest gets the id of the written files."""
    _write_encoder(directory / _ENCODER_FILE, encoder)
    pq.write_table(pa.table(tuning_data.sample), directory / _SAMPLE_FILE, compression="zstd")
    for index, entry in enumerate(manifest.predictors):
        _write_arrays(directory / _WEIGHTS_FILE.format(index=index), weights_by_key[entry.spec.key])
        _write_predictions(directory / _PREDICTIONS_FILE.format(index=index), tuning_data.predictions[entry.spec.key])
    _write_arrays(directory / _SEQUENCES_FILE, {"hashes": sequence_hashes})
    model_id = _compute_model_id(directory, json.loads(manifest.model_dump_json()))
    stored_manifest = manifest.model_copy(update={"id": model_id})
    (directory / _MANIFEST_FILE).write_text(stored_manifest.model_dump_json(indent=2), "utf-8")


def _read_manifest(directory: Path) -> ModelManifest:
    document = json.loads((directory / _MANIFEST_FILE).read_bytes())
    if document["version"] > MODEL_VERSION:
        raise InputError(f"{directory} is in model format {document['version']}. Upgrade bidreplay to open it.")
    manifest = ModelManifest.model_validate(document)
    if manifest.id != _compute_model_id(directory, document):
        raise ValueError(f"its contents do not match the id in {_MANIFEST_FILE}")
    return manifest


def _compute_model_id(directory: Path, manifest_document: dict[str, Any]) -> str:
    file_names = [_ENCODER_FILE, _SAMPLE_FILE]
    for index in range(len(manifest_document["parts"])):
        file_names += [_WEIGHTS_FILE.format(index=index), _PREDICTIONS_FILE.format(index=index)]
    digest = hashlib.sha256()
    if manifest_document["version"] > 1:
        file_names.append(_SEQUENCES_FILE)
        # Hashing the parsed document makes the id independent of indentation and line endings.
        digest.update(json.dumps(manifest_document | {"id": ""}).encode())
    for file_name in file_names:
        digest.update((directory / file_name).read_bytes())
    return digest.hexdigest()[:_MODEL_ID_LENGTH]


def _read_encoder(path: Path, groups: FeatureGroups) -> FeatureEncoder:
    document = json.loads(path.read_bytes())
    for table in ("values", "items"):
        for values in document[table].values():
            values[:] = [value and unicodedata.normalize("NFC", value) for value in values]
    vocabularies = {name: restore_vocabulary_integers(values) for name, values in document["values"].items()}
    return FeatureEncoder(groups, vocabularies, document["edges"], document["items"])


def _write_encoder(path: Path, encoder: FeatureEncoder) -> None:
    document = {"values": encoder.vocabularies, "edges": encoder.bin_edges, "items": encoder.list_items}
    path.write_text(json.dumps(document), "utf-8")


def _read_predictions(path: Path) -> ValidationPredictions:
    arrays = _read_arrays(path)
    return ValidationPredictions(arrays["rows"], arrays["values"], arrays.get("axis"))


def _write_predictions(path: Path, predictions: ValidationPredictions) -> None:
    arrays = {"rows": predictions.rows, "values": predictions.values}
    if predictions.axis is not None:
        arrays["axis"] = predictions.axis
    _write_arrays(path, arrays)


def _read_arrays(path: Path) -> dict[str, Array]:
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)


def _write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    np.savez(path, allow_pickle=False, **arrays)
