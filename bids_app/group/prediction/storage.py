"""Reading and writing a saved model, which is a directory with `model.json` and `arrays.npz`.

Neither file can name code: the types come from the annotations of `SavedModel` and from the registry of analyses.
`model.json` has a checksum of `arrays.npz` and a checksum of its own content.
"""

import hashlib
import json
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from bids_app.core.errors import DataError, MissingInputError, UsageError
from bids_app.dataset import files
from bids_app.dataset.migrations.model import (
    LEGACY_MODEL_FORMATS,
    add_borrowed_versions,
    compute_legacy_model_digest,
    migrate_model,
)
from bids_app.dataset.model_codec import ModelCodec
from bids_app.group.component import ModelComponent
from bids_app.group.prediction.model import SavedModel
from bids_app.group.prediction.schema import STORED_KEYS
from bids_app.group.registry import ANALYSES

MODEL_FORMAT_VERSION = 3
_CHECKSUM_KEY = "content_sha256"
_FINGERPRINT_LENGTH = 12
_MAX_DOCUMENT_MB = 200


@cache
def load_component_classes() -> dict[str, type[ModelComponent]]:
    """Return the class of each registered analysis's component, by the name of the analysis."""
    return {analysis.name: analysis.load_component_class() for analysis in ANALYSES if analysis.load_component_class}


@cache
def _build_codec() -> ModelCodec[SavedModel]:
    classes = load_component_classes()
    stored_keys = dict(STORED_KEYS)
    for component_class in classes.values():
        stored_keys |= component_class.stored_keys
    return ModelCodec(SavedModel, stored_keys, {ModelComponent: classes})


def compute_content_checksum(document: dict[str, Any]) -> str:
    """Return the SHA-256 digest of the canonical form of `document`.

    The digest is independent of whitespace, string escapes and the notation of numbers (`1.0` or `1`). It depends
    on the order of keys, because that determines the order of a model's groups and covariates.

    Parameters
    ----------
    document : dict
        A parsed `model.json`. Its own checksum, if it has one, is excluded.
    """

    def parse_number(text: str) -> float:
        return float(text) + 0.0  # The addition converts -0.0 to 0.0.

    content = {key: value for key, value in document.items() if key != _CHECKSUM_KEY}
    canonical = json.loads(json.dumps(content), parse_int=parse_number, parse_float=parse_number)
    return hashlib.sha256(json.dumps(canonical, separators=(",", ":")).encode()).hexdigest()


def write_model(directory: Path, model: SavedModel) -> None:
    """Write `model` in the current format.

    Parameters
    ----------
    directory : Path
        The directory that receives `model.json` and `arrays.npz`. It is created if necessary.
    model : SavedModel
        The model to save.
    """
    arrays: dict[str, Any] = {}
    content = _build_codec().encode(model, arrays)
    with files.replace_file_atomically(directory / "arrays.npz") as temporary_path:
        np.savez_compressed(temporary_path, **arrays)
    header = {"format_version": MODEL_FORMAT_VERSION, "arrays_sha256": files.hash_file(directory / "arrays.npz")}
    checksum = compute_content_checksum(header | content)
    files.write_json(directory / "model.json", header | {_CHECKSUM_KEY: checksum} | content)


def _read_arrays(path: Path, expected_checksum: object) -> dict[str, np.ndarray]:
    """Read the archive at `path`. Raise `ValueError` unless its SHA-256 digest is `expected_checksum`."""
    if files.hash_file(path) != expected_checksum:
        raise ValueError(f"{path.name} does not match arrays_sha256, and may belong to another model")
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)


def _read_verified_model(directory: Path) -> tuple[SavedModel, str]:
    """Return the model in `directory` and its digest. Raise `ValueError` if the model is damaged."""
    document_path = directory / "model.json"
    try:
        document = files.read_json(document_path, max_size_mb=_MAX_DOCUMENT_MB)
    except DataError as error:
        raise ValueError(str(error)) from error

    format_version = document.get("format_version")
    if not isinstance(format_version, int) or format_version < 1:
        raise ValueError(f"format_version is {format_version!r}, not a positive integer")
    if format_version > MODEL_FORMAT_VERSION:
        raise DataError(
            f"the model in {directory} has format {format_version}, but this parkscan reads formats up to "
            f"{MODEL_FORMAT_VERSION}; either it needs a newer parkscan, or the model is damaged"
        )

    arrays = _read_arrays(directory / "arrays.npz", document.get("arrays_sha256"))
    # A checksum is verified whatever format_version says, so that an edit of that number is detected too.
    if format_version in LEGACY_MODEL_FORMATS and _CHECKSUM_KEY not in document:
        digest = compute_legacy_model_digest(document_path)
        document = migrate_model(document, arrays)
    else:
        digest = compute_content_checksum(document)
        if digest != document.get(_CHECKSUM_KEY):
            raise ValueError(f"{document_path.name} does not match its {_CHECKSUM_KEY}")
    if unknown_names := document.get("components", {}).keys() - load_component_classes().keys():
        raise DataError(
            f"the model in {directory} has a component of the analysis {min(unknown_names)!r}, which this parkscan "
            "lacks; use the release that trained it, or a newer one"
        )
    return _build_codec().decode(add_borrowed_versions(document), arrays), digest


def read_model(directory: Path | None) -> tuple[SavedModel, str]:
    """Read and verify a model of any released format.

    Parameters
    ----------
    directory : Path or None
        The value of `--model`: the model's directory, or the analysis directory that contains it.

    Returns
    -------
    model : SavedModel
    fingerprint : str
        A short digest that identifies the model in its predictions.

    Raises
    ------
    UsageError
        If `directory` is None.
    MissingInputError
        If `model.json` or `arrays.npz` is missing.
    DataError
        If the model is damaged, has a newer format, or needs a feature set that this release lacks.
    """
    if directory is None:
        raise UsageError("predict needs --model, such as OUTPUT_DIR/group/main/model of the training study")
    if (directory / "model/model.json").is_file():
        directory /= "model"
    if missing := [name for name in ("model.json", "arrays.npz") if not (directory / name).is_file()]:
        raise MissingInputError(f"{directory} lacks {' and '.join(missing)}; give the whole of group/NAME/model")
    try:
        model, digest = _read_verified_model(directory)
    except (ValueError, zipfile.BadZipFile) as error:
        raise DataError(
            f"the model is damaged ({error}); replace {directory} with an unedited copy, or train the model again"
        ) from error
    model.get_block_specs()  # Raises DataError for a feature set that this release lacks.
    return model, digest[:_FINGERPRINT_LENGTH]


def get_model_name(directory: Path | None) -> str:
    """Return the name of the analysis that holds the model `directory`, or the directory's own if it was copied."""
    assert directory is not None
    directory = directory.resolve()
    is_in_analysis = directory.name == "model" and (directory.parent / "analysis.json").exists()
    return directory.parent.name if is_in_analysis else directory.name
