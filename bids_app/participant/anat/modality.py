"""The record of the T1w modality."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bids_app.core.measures import T1W_DEFINITION, BlockSpec
from bids_app.participant.modality import (
    FeatureSetCatalog,
    InputCheck,
    Modality,
    StatusesByModality,
    StatusFields,
    TemplateSupport,
)
from bids_app.report.captions import ORIENTATION_CAPTION, FigureCaption

if TYPE_CHECKING:
    from bids_app.participant.jobs import ScanJob

_CAPTIONS = {
    "overlays_T1w": FigureCaption(
        "Whole brain",
        "The red line should follow the inside of the skull, and the blue line the white matter. In the last row the "
        f"orange line should fit the deep white matter, though not every fold. {ORIENTATION_CAPTION}",
        "The rows show tissues, regions, cortical thickness from 1 mm (purple) to 4.5 mm (yellow), and the brain "
        "warped to the template. ",
    ),
    "brainstem_T1w": FigureCaption(
        "Brainstem and nuclei",
        "Each outline should follow its structure. The brainstem's parts end at planes, so their borders are straight. "
        "A T1w barely shows the small nuclei, which are placed by the atlas and not measured. Each bar is 10 mm.",
    ),
    "planimetry_T1w": FigureCaption(
        "Planimetry",
        "The midbrain (red) and pons (blue) are outlined in the midline, between Oba's lines (yellow), and the bar is "
        "10 mm. Each red line beside them is one typical line of a width, and should run from edge to edge.",
    ),
}
_FEATURE_SETS = FeatureSetCatalog(
    measures_by_prefix={"gm": ("gm",), "thickness": ("thickness",)},
    atlases=("HarvardOxford",),
    special_blocks=(
        BlockSpec("volumes", "volumes", ("volume",)),
        BlockSpec("staging-volumes", "staging-volumes", ("volume",)),
        BlockSpec("planimetry", "planimetry", ("area", "width", "ratio", "index")),
        BlockSpec("mrpi", "mrpi", ("index",)),
        BlockSpec("volumes-parkscan", "bundled", ("volume",), "parkscan"),
        BlockSpec("thickness-parkscan", "bundled", ("thickness",), "parkscan"),
        BlockSpec("volumes-Neuromorphometrics", "bundled", ("volume",), "Neuromorphometrics"),
    ),
    default_sets=("volumes", "planimetry", "gm-roi", "thickness-roi"),
    additional_sets=("volumes-parkscan", "thickness-parkscan", "volumes-Neuromorphometrics"),
    normative_sets=("volumes", "staging-volumes", "planimetry"),
    user_atlas_prefixes=("gm",),
)


def _check_inputs(job: ScanJob) -> InputCheck:
    from bids_app.participant.anat.preflight import check_t1w_inputs

    return check_t1w_inputs(job.scans)


def _run_stage(job: ScanJob, visit_statuses: StatusesByModality, temporary_directory: Path) -> StatusFields:
    from bids_app.participant.anat.stage import run_t1w_stage

    return run_t1w_stage(job, temporary_directory)


def _load_template_support() -> TemplateSupport:
    from bids_app.participant.anat.template import T1W_TEMPLATE_SUPPORT

    return T1W_TEMPLATE_SUPPORT


def _describe_methods(stages: set[str], protocols: Sequence[Mapping[str, str]]) -> Iterator[str]:
    from bids_app.core.atlases.pack import TEMPLATE_SPACE

    yield (
        "T1-weighted (T1w) runs of one protocol were averaged, denoised by non-local means (Coupé 2008), corrected for "
        f"bias, registered to {TEMPLATE_SPACE} by local correlation with a penalty on bending energy, and divided into "
        "partial-volume fractions of grey matter, white matter and cerebrospinal fluid, after any white-matter lesions "
        "were filled. Regional volumes were summed with the warp's Jacobian, the brainstem was divided by planes "
        "through its landmarks, and intracranial volume was measured to the skull's inner table."
    )
    if "thickness" in stages:
        yield "Cortical thickness was measured by projection (Dahnke 2013)."
    if "planimetry" in stages:
        yield "Midbrain and pons were outlined in the midsagittal plane (Oba 2005)."


T1W = Modality(
    definition=T1W_DEFINITION,
    check_inputs=_check_inputs,
    run=_run_stage,
    captions=_CAPTIONS,
    qc_hint="Motion blurs a scan, and so raises its smoothness.",
    feature_sets=_FEATURE_SETS,
    load_template_support=_load_template_support,
    credited_atlases=("T1w", "intracranial", "priors", "Neuromorphometrics", "Infratentorial"),
    methods_subject="T1w scans",
    describe_methods=_describe_methods,
    references={
        "Coupé 2008": "Coupé et al. 2008, IEEE Transactions on Medical Imaging 27:425",
        "Dahnke 2013": "Dahnke et al. 2013, NeuroImage 65:336",
        "Oba 2005": "Oba et al. 2005, Neurology 64:2050",
    },
)
