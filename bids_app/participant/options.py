"""The options of the participant level, and the thresholds of quality control (QC)."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from bids_app.core.options import Options, RunOptions, declare_option
from bids_app.dataset.options import SelectionOptions
from bids_app.participant.registry import MODALITIES

if TYPE_CHECKING:
    ModalityName = str
else:  # the parser and the validator take their choices from the Literal
    ModalityName = Literal[*MODALITIES]


@dataclass(frozen=True, kw_only=True)
class AbsoluteQcOptions(Options):
    """The QC thresholds that do not depend on the cohort, and so also apply to a participant's page."""

    title = "group level: exclusion"

    qc_step_mm: float = declare_option(3, "maximum displacement between consecutive volumes", "X", gt=0)
    qc_striped_volumes: int = declare_option(5, "maximum number of striped volumes", "N", ge=0)


@dataclass(frozen=True, kw_only=True)
class QualityOptions(AbsoluteQcOptions):
    """All QC thresholds, including those that are relative to the cohort."""

    exclusion: Literal["robust", "paper"] = declare_option("robust", "paper excludes at --qc-sds, where robust flags")
    qc_sds: float = declare_option(2, "above the mean in smoothness or displacement", "X", gt=0)
    qc_robust_sds: float = declare_option(
        3, "where the robust rule excludes", "X", implies={"exclusion": "robust"}, gt=0
    )


@dataclass(frozen=True, kw_only=True)
class DiffusionOptions(Options):
    """The options of diffusion preprocessing."""

    title = "participant level"

    distortion: Literal["auto", "reverse", "fieldmap", "t1w", "none"] = declare_option(
        "auto", "auto takes a reverse phase-encoded series, else a field map, else the T1w, else none"
    )
    denoise: Literal["mppca", "none"] = declare_option(
        "mppca", "mppca is skipped, with the reason, where it is not valid"
    )
    b0_threshold: float = declare_option(50, "b-values up to this count as 0", "B", ge=0, le=300)


@dataclass(frozen=True, kw_only=True)
class ScanOptions(SelectionOptions, RunOptions, AbsoluteQcOptions, DiffusionOptions):
    """Every option that a scan job reads."""

    title = "participant level"

    modalities: tuple[ModalityName, ...] = declare_option(tuple(MODALITIES), "which scans to measure")
    derivatives: Path | None = declare_option(
        None, "use QSIPrep's preprocessed diffusion series from this directory", "DIR"
    )
    save_preprocessed: bool = declare_option(False, "also write the corrected diffusion series, with its gradients")
