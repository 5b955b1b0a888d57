"""The participant, group and predict levels as functions."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import scipy.linalg  # noqa: F401 (loads its BLAS now, so that a level can limit it to one thread)

from bids_app.cli.configure import resolve_settings
from bids_app.cli.console import log_to_stderr
from bids_app.cli.main import resolve_level_settings
from bids_app.core.options import Settings
from bids_app.dataset.options import SelectionOptions
from bids_app.dataset.orphaned_scans import find_orphaned_scans
from bids_app.dataset.participant_derivatives import ParticipantDerivatives
from bids_app.group.prediction import outputs
from bids_app.group.prediction.run import run_predict_level
from bids_app.group.run import run_group_level
from bids_app.participant.run import run_participant_level
from parkscan.data_frames import format_feature_table, split_feature_tables, store_feature_table

_STORED_TABLE_DIRECTORY = "sourcedata/tables"  # in the output directory


@dataclass(frozen=True, eq=False)
class ParticipantResult:
    """The result of `participant`. Its tables are read on first use.

    Attributes
    ----------
    output_dir : pathlib.Path
        The directory that holds the outputs.
    measures : pandas.DataFrame
        The rows of `read_measures` for the selected participants and sessions.
    scans : pandas.DataFrame
        A row for each visit and modality, with its scanner and its quality-control metrics.
    """

    _selection: SelectionOptions

    @property
    def output_dir(self) -> Path:
        return self._selection.output_dir

    @cached_property
    def _derivatives(self) -> ParticipantDerivatives:
        selection = self._selection
        orphaned_scans = find_orphaned_scans(selection.bids_dir, self.output_dir)
        return ParticipantDerivatives.from_directory(
            self.output_dir, selection.participant_label, selection.session_label, ignored_scans=orphaned_scans
        )

    @cached_property
    def measures(self) -> pd.DataFrame:
        table, _ = self._derivatives.build_wide_table()
        return table

    @cached_property
    def scans(self) -> pd.DataFrame:
        return self._derivatives.build_scan_table().drop(columns="protocol")


@dataclass(frozen=True, eq=False)
class GroupResult:
    """The result of `group`.

    Attributes
    ----------
    folder : pathlib.Path
        The directory that holds every file of the run.
    tables : dict of {str: pandas.DataFrame}
        The analyses' tables by their path in `folder`, without ``.tsv``, such as ``"classification/summary"``.
    findings : list of str
        The main results as sentences, as at the top of the report.
    notes : list of str
        The steps that were skipped, and the assumptions that were made.
    report : pathlib.Path
        The study's HTML report.
    model : pathlib.Path
        The directory of the saved model, to pass to `predict`.
    """

    folder: Path
    tables: dict[str, pd.DataFrame]
    findings: list[str]
    notes: list[str]

    @property
    def report(self) -> Path:
        """The study's HTML report."""
        return self.folder / "report.html"

    @property
    def model(self) -> Path:
        """The directory of the saved model, to pass to `predict`."""
        return self.folder / "model"


@dataclass(frozen=True, eq=False)
class PredictResult:
    """The result of `predict`.

    Attributes
    ----------
    predictions : pandas.DataFrame
        The rows of ``predictions.tsv``. Check the column ``warnings`` before using a row.
    validation : pandas.DataFrame or None
        The model's performance on the participants with a known diagnosis, or None if there are none.
    report : pathlib.Path
        The HTML summary of all predictions.
    """

    predictions: pd.DataFrame
    validation: pd.DataFrame | None
    report: Path


def _store_data_frames(
    data_frames: dict[str, pd.DataFrame], level: str, settings: Settings, stack: ExitStack
) -> list[Path]:
    """Write `data_frames` as files, and return their paths. They outlast `stack` only if the run saves its settings."""
    if level == "group" and not settings.values["dry_run"]:
        directory = settings.values["output_dir"] / _STORED_TABLE_DIRECTORY
    else:
        directory = Path(stack.enter_context(TemporaryDirectory(prefix="parkscan-")))
    paths = []
    for name, table in data_frames.items():
        content = format_feature_table(name, table, settings.values["id_column"])
        paths.append(stack.enter_context(store_feature_table(directory, name, content)))
    return paths


@contextmanager
def _configure_level(
    level: str, bids_dir: str | PathLike, output_dir: str | PathLike, options: dict[str, Any]
) -> Iterator[Settings]:
    """Yield the validated settings of `level`, and log to stderr meanwhile if `verbose` or `dry_run` is set."""
    values = {name: value for name, value in options.items() if value is not None}
    values |= {"bids_dir": bids_dir, "output_dir": output_dir}
    data_frames: dict[str, pd.DataFrame] = {}
    if "features_table" in values:
        values["features_table"], data_frames = split_feature_tables(values["features_table"])
    settings = resolve_level_settings(values, level)
    with ExitStack() as stack:
        if data_frames:
            paths = _store_data_frames(data_frames, level, settings, stack)
            settings = resolve_settings(values | {"features_table": [*settings.values["features_table"], *paths]})
        if settings.values["verbose"] or settings.values["dry_run"]:
            stack.enter_context(log_to_stderr(logging.DEBUG if settings.values["verbose"] else logging.INFO))
        yield settings


def participant(bids_dir: str | PathLike, output_dir: str | PathLike, **options: Any) -> ParticipantResult:
    """Measure every selected scan that is not up to date, as ``parkscan BIDS_DIR OUTPUT_DIR participant`` does.

    Parameters
    ----------
    bids_dir : path-like
        The BIDS dataset. It is never written to.
    output_dir : path-like
        The directory for the outputs. Up-to-date outputs in it are reused.
    **options
        The command's flags, with underscores for hyphens, such as ``participant_label=["01", "02"]``.

    Returns
    -------
    ParticipantResult
        The tables of measures and scans.

    Raises
    ------
    ParkscanError
        If an option or the dataset is invalid, or if any scan fails. Failed scans are listed after the others finish.
    """
    with _configure_level("participant", bids_dir, output_dir, options) as settings:
        run_participant_level(settings)
    return ParticipantResult(settings.get_options(SelectionOptions))


def group(bids_dir: str | PathLike, output_dir: str | PathLike, **options: Any) -> GroupResult:
    """Analyse a study, as ``parkscan BIDS_DIR OUTPUT_DIR group`` does.

    Parameters
    ----------
    bids_dir : path-like
        The BIDS dataset, of which only the tables are read.
    output_dir : path-like
        The participant level's output directory. The results are written under its subdirectory ``group``.
    **options
        The command's flags, with underscores for hyphens, such as ``covariates=["age", "sex"]``. ``features_table``
        also takes a DataFrame, or a dict of them by name, with the ids in a column or in the index. A copy is kept in
        ``sourcedata/tables`` of `output_dir`, for the saved settings.

    Returns
    -------
    GroupResult
        The tables, findings and paths of the analysis. After a dry run it has notes, but no tables or findings.

    Raises
    ------
    ParkscanError
        If an option or an input is invalid. The message is that of the command.
    """
    with _configure_level("group", bids_dir, output_dir, options) as settings:
        run_result = run_group_level(settings)
    return GroupResult(
        folder=run_result.output_directory,
        tables={name: table.reset_index(drop=True) for name, table in run_result.tables.items()},
        findings=[finding.text for result in run_result.results for finding in result.findings],
        notes=[str(note) for note in run_result.notes],
    )


def predict(bids_dir: str | PathLike, output_dir: str | PathLike, **options: Any) -> PredictResult:
    """Score new participants with a saved model, as ``parkscan BIDS_DIR OUTPUT_DIR predict`` does.

    Parameters
    ----------
    bids_dir : path-like
        The BIDS dataset of the new participants.
    output_dir : path-like
        The directory for their measures and predictions.
    **options
        The command's flags, with underscores for hyphens. ``model``, the saved model's directory, is required.
        ``features_table`` takes DataFrames, as in `group`.

    Returns
    -------
    PredictResult
        The predictions and their validation. After a dry run `predictions` is empty.

    Raises
    ------
    ParkscanError
        If an option or an input is invalid. The message is that of the command.
    """
    with _configure_level("predict", bids_dir, output_dir, options) as settings:
        validation_tables = run_predict_level(settings)
    output_directory = settings.get_options(SelectionOptions).output_dir
    predictions = pd.DataFrame() if settings.values["dry_run"] else outputs.read_merged_predictions(output_directory)
    return PredictResult(predictions, validation_tables.get("validation"), output_directory / "predictions.html")
