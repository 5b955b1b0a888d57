"""The options that define a study, and those that define the inputs of the predict level."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bids_app.core.options import ColumnName, RunOptions, declare_option
from bids_app.dataset.options import SelectionOptions
from bids_app.participant.options import QualityOptions


@dataclass(frozen=True, kw_only=True)
class TableOptions(SelectionOptions, RunOptions):
    """The input tables that the group and predict levels both read."""

    title = "group level"

    group_column: ColumnName = declare_option("group", "the diagnosis", "COL")
    site_column: ColumnName | None = declare_option(
        None, "default: site, else the scanner in each scan's sidecar", "COL"
    )
    features_table: tuple[Path, ...] = declare_option((), "participant_id, optional session_id, then numbers", "F")
    id_column: ColumnName | None = declare_option(None, "the heading of the ids, where it is not participant_id", "COL")
    accept: tuple[str, ...] = declare_option((), "columns or people whose doubtful values are true", "NAME")
    qc_overrides: Path | None = declare_option(
        None, "participant_id, optional session_id and modality, and qc", "F.tsv"
    )


@dataclass(frozen=True, kw_only=True)
class StudyOptions(TableOptions, QualityOptions):
    """An empty tuple of columns selects those default columns that have values, and `("none",)` selects none."""

    title = "group level"

    control_label: str | None = declare_option(None, "default: a usual spelling, such as control, HC or CN", "L")
    groups: tuple[str, ...] = declare_option((), "only these, in this order", "G")
    features: tuple[str, ...] = declare_option(
        (),
        "volumes, planimetry, MEASURE-roi, MEASURE-pca, skeleton, skeleton-fa (or -md, -ad, -rd) or a table's "
        "name, where MEASURE is gm, thickness, dti, fa, md, ad, rd or fw; a bundled atlas's name can stand for roi; "
        "a+b joins sets "
        "(default: volumes, planimetry, gm-roi, thickness-roi, dti-roi, fw-roi, and tables)",
        "SET",
    )
    atlas: tuple[Path, ...] = declare_option(
        (), "a label image NAME.nii.gz in MNI space, for sets MEASURE-NAME", "FILE"
    )
    template: Literal["mni", "study", "representative"] = declare_option("mni", "what scans are aligned to")
    covariates: tuple[ColumnName, ...] = declare_option(
        (), "to regress out, or none (default: age sex site motion tiv)", "COL"
    )
    match_on: tuple[ColumnName, ...] = declare_option((), "to balance, or none (default: age sex site motion)", "COL")
    clinical_scores: tuple[ColumnName, ...] = declare_option(
        (), "to describe the groups by, and to test against measures and stage", "COL"
    )
    demographic_tests: Literal["welch", "paper"] = declare_option(
        "welch", "in Table 1; paper chooses each by its residuals"
    )
    split_column: ColumnName | None = declare_option(None, "holds train or validation for each person", "COL")


@dataclass(frozen=True, kw_only=True)
class PredictOptions(TableOptions):
    title = "predict level"

    model: Path | None = declare_option(
        None, "a group run's model folder; also give --features-table if it used one", "DIR"
    )
    local_controls: str | None = declare_option(None, "the group whose people set a new site's offsets", "LABEL")
