"""The predict level's files: a table for each participant, and predictions.tsv, which merges them."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from bids_app.core.errors import ParkscanError
from bids_app.core.messages import Message
from bids_app.dataset import files
from bids_app.dataset.manifest import OutputManifest, lock_dataset_manifest
from bids_app.dataset.migrations.outputs import find_legacy_prediction_files, find_legacy_prediction_summaries
from bids_app.dataset.tables.rows import VISIT_COLUMNS
from bids_app.group.prediction.model import SavedModel
from bids_app.group.prediction.scoring import PredictionResult
from bids_app.group.prediction.visit_warnings import format_visit_warning

PREDICTIONS_FORMAT_VERSION = 1
_COLUMN_DESCRIPTIONS = {
    "predicted_group": "The likeliest group. Each probability_ column assumes that all groups are equally common",
    "warnings": "What makes this prediction doubtful. Each stage_ column counts that group's events, from 0",
    "classifier": "Which of the model's classifiers suited the data that this visit has",
    "group": "The known diagnosis, if any; it takes no part in the prediction",
    "in_training": "1 if the model was trained on this scan or row",
    "order": "Of the visit within its person, from 0",
    "model": "A fingerprint of the model. Each z_ column after it is a z-score against the study's controls",
}
_MERGED_TABLE_NAME = "predictions.tsv"
_WARNING_SEPARATOR = "; "
_HEADER_PREFIX = "participant_id\tsession_id\tpredicted_group\t"
_SUMMARY_TABLE_NAMES = ("validation", "confusion")  # removed if a run no longer writes them


def list_z_score_columns(model: SavedModel) -> dict[str, tuple[str, str]]:
    """Return the block and the feature of each z-score column of the predictions of `model`."""
    return {
        f"z_{name}_{feature}": (name, feature)
        for name, block in model.blocks.items()
        if block.norms
        for feature in block.columns or ()
    }


def build_prediction_row(
    model: SavedModel, visit: tuple[str, str], result: PredictionResult, metadata: dict[str, Any]
) -> dict[str, Any]:
    """Return the row of predictions.tsv for `visit`. Every row of one `model` has the same columns.

    The columns `predicted_group` and `classifier` have fixed positions, and exist even if no component fills them.
    """
    row: dict[str, Any] = dict(zip(VISIT_COLUMNS, (visit[0], visit[1] or None), strict=True))
    row["predicted_group"] = None
    for score in result.component_scores:
        row |= score.cells
    row["warnings"] = _WARNING_SEPARATOR.join(map(str, result.warnings)) or None
    row["classifier"] = row.pop("classifier", None)
    row |= metadata
    z_scores = result.z_scores
    for column, (block_name, feature) in list_z_score_columns(model).items():
        row[column] = z_scores.get(block_name, {}).get(feature)
    return row


def _get_table_path(output_directory: Path, participant_id: str) -> Path:
    return output_directory / participant_id / f"{participant_id}_predictions.tsv"


def _write_predictions(manifest: OutputManifest, path: Path, text: str, sidecar: dict[str, Any]) -> None:
    """Write the table `text` to `path`, and `sidecar` beside it, through `manifest`."""
    sidecar_path = path.with_suffix(".json")
    if not manifest.is_recorded(path):
        manifest.register_legacy_files(find_legacy_prediction_files(manifest.output_directory, path))
    manifest.write_files({path: text, sidecar_path: files.format_json(sidecar)})


def write_participant_predictions(
    output_directory: Path,
    model: SavedModel,
    rows: list[dict[str, Any]],
    warnings: Mapping[str, Sequence[Message]],
    input_digest: str,
) -> None:
    """Write one participant's table of predictions, and its sidecar.

    Parameters
    ----------
    output_directory : Path
    model : SavedModel
    rows : list of dict
        The result of `build_prediction_row` for each of the participant's visits.
    warnings : mapping
        The warnings of each visit, by session. The sidecar keeps their display text for the job that merges the tables.
    input_digest : str
        A digest of the participant's rows in the input tables.
    """
    participant_id = rows[0]["participant_id"]
    blocks = model.context.block_specs
    stored_warnings = {
        session_id: [{"code": warning.code, "text": format_visit_warning(warning, blocks)} for warning in messages]
        for session_id, messages in warnings.items()
    }
    sidecar = {"InputsHash": input_digest, "format_version": PREDICTIONS_FORMAT_VERSION, "Warnings": stored_warnings}
    text = files.format_table(pd.DataFrame(rows))
    _write_predictions(
        OutputManifest(output_directory, participant_id),
        _get_table_path(output_directory, participant_id),
        text,
        sidecar,
    )


def _read_display_warning(output_directory: Path, participant_id: str, session_id: str) -> str:
    """Return the display text of a visit's warnings, which is empty if its sidecar is unreadable or lacks them."""
    try:
        sidecar = files.read_json(_get_table_path(output_directory, participant_id).with_suffix(".json"))
        return _WARNING_SEPARATOR.join(warning["text"] for warning in sidecar["Warnings"][session_id])
    except ParkscanError, KeyError, TypeError:
        return ""


def read_display_warnings(output_directory: Path, predictions: pd.DataFrame) -> list[str]:
    """Return the warnings of each row of `predictions` with display names, or else as the row has them."""
    rows = predictions[[*VISIT_COLUMNS, "warnings"]].fillna("").to_numpy()
    return [
        (_read_display_warning(output_directory, participant_id, session_id) or text) if text else ""
        for participant_id, session_id, text in rows
    ]


def has_up_to_date_predictions(
    output_directory: Path, participant_id: str, fingerprint: str, input_digest: str
) -> bool:
    """Return whether the model `fingerprint` has scored `participant_id` from table rows with `input_digest`."""
    path = _get_table_path(output_directory, participant_id)
    try:
        has_same_inputs = files.read_json(path.with_suffix(".json")).get("InputsHash") == input_digest
        return has_same_inputs and f"\t{fingerprint}" in files.read_text(path)
    except ParkscanError:
        return False


def has_removed_participants(output_directory: Path, participant_ids: Collection[str]) -> bool:
    """Return whether predictions.tsv has a participant who is not in `participant_ids`."""
    if not files.has_prefix(output_directory / _MERGED_TABLE_NAME, _HEADER_PREFIX):
        return False
    return not read_merged_predictions(output_directory)["participant_id"].isin(participant_ids).all()


def _build_merged_sidecar(model: SavedModel) -> dict[str, Any]:
    descriptions = dict(_COLUMN_DESCRIPTIONS)
    for component in model.components.values():
        descriptions |= component.describe_columns()
    return {
        "format_version": PREDICTIONS_FORMAT_VERSION,
        "Cautions": list(map(str, model.list_caveats())),
        **{name: {"Description": description} for name, description in descriptions.items()},
    }


def merge_predictions(
    output_directory: Path, model: SavedModel, fingerprint: str, participant_ids: Collection[str]
) -> tuple[list[str], list[str]]:
    """Concatenate into predictions.tsv the tables of `participant_ids` that have the model's `fingerprint`.

    Returns
    -------
    other_model_ids : list of str
        The participants who were omitted because another model scored them.
    other_dataset_ids : list of str
        The participants who have a table, but are not in `participant_ids`.
    """
    merged_header = ""
    bodies = []
    other_model_ids = []
    other_dataset_ids = []
    for path in sorted(output_directory.glob("sub-*/sub-*_predictions.tsv")):
        participant_id = path.parent.name
        header, _, body = files.read_text(path).partition("\n")
        if participant_id not in participant_ids:
            other_dataset_ids.append(participant_id)
        elif f"\t{fingerprint}" in body:
            merged_header = header
            bodies.append(body)
        else:
            other_model_ids.append(participant_id)
    text = f"{merged_header}\n{''.join(bodies)}"
    with lock_dataset_manifest(output_directory) as manifest:
        _write_predictions(manifest, output_directory / _MERGED_TABLE_NAME, text, _build_merged_sidecar(model))
    return other_model_ids, other_dataset_ids


def read_merged_predictions(output_directory: Path) -> pd.DataFrame:
    """Read predictions.tsv, and remove the escapes that keep spreadsheets from evaluating group names."""
    text_columns = dict.fromkeys([*VISIT_COLUMNS, "predicted_group", "group", "warnings", "classifier", "model"], str)
    table = pd.read_csv(
        output_directory / _MERGED_TABLE_NAME, sep="\t", dtype=text_columns, na_values="n/a", keep_default_na=False
    )
    for name in ("predicted_group", "group"):
        table[name] = table[name].map(files.unescape_formula, na_action="ignore")
    return table


def write_prediction_summary(output_directory: Path, page: str, tables: dict[str, pd.DataFrame]) -> None:
    """Write the overview `page` and the components' `tables`, and remove earlier tables that `tables` lacks."""
    page_path = output_directory / "predictions.html"
    paths = {name: output_directory / f"predictions_{name}.tsv" for name in (*_SUMMARY_TABLE_NAMES, *tables)}
    with lock_dataset_manifest(output_directory) as manifest:
        if not manifest.is_recorded(page_path):
            manifest.register_legacy_files(find_legacy_prediction_summaries(page_path))
        manifest.write_files({page_path: page} | {paths[name]: files.format_table(tables[name]) for name in tables})
        manifest.remove_files(path for name, path in paths.items() if name not in tables)
