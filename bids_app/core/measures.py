"""The table of measures: each modality's stages, measures and QC metrics, and the versions of their methods.

The layers below `bids_app.participant` look these up by name. The T1w's and diffusion's entries are written here,
because those layers also refer to some of them directly. The registry of modalities adds any other modality's.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class ProcessingStage:
    """A method of the participant level. Any release that changes its results increments `version`."""

    modality: str
    display_name: str
    version: int


CHANGE_METHOD_VERSION = 2  # of the change between one participant's visits, measured from the outputs of "tissues"


@dataclass(frozen=True)
class MeasureDefinition:
    """One value of the column `measure` in the regional tables.

    Attributes
    ----------
    degeneration_direction : {"lower", "higher"} or None
        The direction in which the degeneration of tissue changes the measure, if it has one.
    uses_study_template : bool
        Whether the measure is computed again when a study has its own template.
    voxel_scale_factor : float
        Scales the measure's map to about the magnitude of FA, so that maps can be concatenated.
    mask_criterion : (str, float) or None
        The measure whose cohort mean selects the voxels to analyse, and the minimum of that mean.
    is_cortical : bool
        Whether the map is 0, and undefined, outside the cortex.
    map_role : str or None
        The end of the map's file name, unless that names a diffusion model.
    """

    stage: str
    display_name: str
    unit: str | None
    degeneration_direction: Literal["lower", "higher"] | None
    format_spec: str = ".2f"
    uses_study_template: bool = False
    voxel_scale_factor: float = 1
    mask_criterion: tuple[str, float] | None = None
    is_cortical: bool = False
    map_role: str | None = None

    @property
    def modality(self) -> str:
        return PROCESSING_STAGES[self.stage].modality

    @property
    def description(self) -> str:
        unit = f", in {self.unit}" if self.unit else ", with no unit"
        direction = f"; {self.degeneration_direction} where tissue degenerates" if self.degeneration_direction else ""
        return self.display_name + unit + direction


@dataclass(frozen=True)
class QcMetricDefinition:
    """One key of `qc` in a scan's status file."""

    stage: str
    display_name: str
    unit: str
    format_spec: str
    is_relative: bool = False  # whether a scan is flagged for a value far above the mean of its protocol


@dataclass(frozen=True)
class MotionCovariate:
    """The covariate that quantifies motion in one modality: the mean of `qc_metrics`."""

    stage: str
    qc_metrics: tuple[str, ...]
    display_name: str
    unit: str
    description: str  # of its column in measures.tsv


@dataclass(frozen=True, eq=False)
class ModalityDefinition:
    """One modality's entries in the table of measures, and the BIDS names of its files."""

    name: str  # in --modalities, in tables and in saved models
    display_name: str  # inside a sentence
    abbreviation: str  # in messages about the input files
    datatype: str  # the BIDS directory of its inputs and outputs, which other modalities may share
    suffix: str  # the BIDS suffix of its inputs, which also names its native space
    stages: Mapping[str, ProcessingStage]
    measures: Mapping[str, MeasureDefinition]
    qc_metrics: Mapping[str, QcMetricDefinition]
    motion: MotionCovariate | None = None

    @property
    def motion_variable(self) -> str:
        """The name of `motion` among a study's variables."""
        return f"motion ({self.name})"


FREE_WATER_MEASURES = ("fw", "fa_t")  # the measures whose values depend on whether one shell was fitted, or two
_GREY_MATTER_CRITERION = ("gm", 0.1)
_WHITE_MATTER_CRITERION = ("fa", 0.2)


def _define_diffusivity(display_name: str) -> MeasureDefinition:
    return MeasureDefinition(
        "diffusion",
        display_name,
        "mm²/s",
        "higher",
        ".2e",
        uses_study_template=True,
        voxel_scale_factor=1e3,
        mask_criterion=_WHITE_MATTER_CRITERION,
    )


_T1W_MEASURES = {
    "volume": MeasureDefinition("tissues", "Volume", "mm³", "lower", ",.0f"),
    "gm": MeasureDefinition(
        "tissues",
        "Jacobian-modulated grey matter",
        None,
        "lower",
        ".3f",
        uses_study_template=True,
        mask_criterion=_GREY_MATTER_CRITERION,
        map_role="label-GM_desc-modulated_probseg",
    ),
    "thickness": MeasureDefinition(
        "thickness",
        "Cortical thickness",
        "mm",
        "lower",
        mask_criterion=_GREY_MATTER_CRITERION,
        is_cortical=True,
        map_role="thickness",
    ),
    "area": MeasureDefinition("planimetry", "Midsagittal area", "mm²", "lower", ".0f"),
    "width": MeasureDefinition("planimetry", "Width", "mm", "lower"),
    "ratio": MeasureDefinition("planimetry", "Ratio of areas", None, None),
    "index": MeasureDefinition("planimetry", "Magnetic resonance parkinsonism index", None, "higher"),
}
_DIFFUSION_MEASURES = {
    "fa": MeasureDefinition(
        "diffusion",
        "Fractional anisotropy",
        None,
        "lower",
        ".3f",
        uses_study_template=True,
        mask_criterion=_WHITE_MATTER_CRITERION,
    ),
    "md": _define_diffusivity("Mean diffusivity"),
    "ad": _define_diffusivity("Axial diffusivity"),
    "rd": _define_diffusivity("Radial diffusivity"),
    "fw": MeasureDefinition(
        "diffusion",
        "Free-water fraction",
        None,
        "higher",
        ".3f",
        uses_study_template=True,
        mask_criterion=_WHITE_MATTER_CRITERION,
    ),
    "fa_t": MeasureDefinition(
        "diffusion",
        "Tissue FA, without free water",
        None,
        "lower",
        ".3f",
        uses_study_template=True,
        mask_criterion=_WHITE_MATTER_CRITERION,
    ),
    "coverage": MeasureDefinition(
        "diffusion", "Share of the region that was measured", None, None, map_role="desc-coverage_mask"
    ),
}
T1W_DEFINITION = ModalityDefinition(
    name="anat",
    display_name="T1w",
    abbreviation="T1w",
    datatype="anat",
    suffix="T1w",
    stages={
        "tissues": ProcessingStage("anat", "tissue volumes", version=3),
        "thickness": ProcessingStage("anat", "cortical thickness", version=3),
        "planimetry": ProcessingStage("anat", "planimetry", version=3),
        "smoothness": ProcessingStage("anat", "the T1w's smoothness", version=3),
    },
    measures=_T1W_MEASURES,
    qc_metrics={  # A diffusion series reports template_fit and snr too.
        "head_fit": QcMetricDefinition("tissues", "head against the template", "r", ".2f"),
        "template_fit": QcMetricDefinition("tissues", "brain against the template", "r", ".2f"),
        "snr": QcMetricDefinition("tissues", "signal to noise", "", ".1f"),
        "cnr": QcMetricDefinition("tissues", "grey-white contrast to noise", "", ".1f"),
        "smoothness_csf": QcMetricDefinition("smoothness", "smoothness of CSF", "mm", ".2f", is_relative=True),
        "smoothness_bone": QcMetricDefinition("smoothness", "smoothness of bone", "mm", ".2f", is_relative=True),
        "smoothness_soft_tissue": QcMetricDefinition(
            "smoothness", "smoothness of scalp", "mm", ".2f", is_relative=True
        ),
        "smoothness_of_bone_and_scalp": QcMetricDefinition("smoothness", "smoothness of bone and scalp", "mm", ".2f"),
    },
    motion=MotionCovariate(
        stage="smoothness",
        qc_metrics=("smoothness_bone", "smoothness_soft_tissue"),  # not that of CSF, which atrophy changes too
        display_name="T1w blur",
        unit="mm",
        description="The smoothness outside the brain, which motion raises",
    ),
)
DIFFUSION_DEFINITION = ModalityDefinition(
    name="dwi",
    display_name="diffusion",
    abbreviation="DWI",
    datatype="dwi",
    suffix="dwi",
    stages={"diffusion": ProcessingStage("dwi", "diffusion", version=2)},
    measures=_DIFFUSION_MEASURES,
    qc_metrics={
        "absolute_displacement": QcMetricDefinition(
            "diffusion", "mean displacement from the first b=0", "mm", ".2f", is_relative=True
        ),
        "relative_displacement": QcMetricDefinition(
            "diffusion", "mean displacement between volumes", "mm", ".2f", is_relative=True
        ),
        "max_relative_displacement": QcMetricDefinition(
            "diffusion", "largest displacement between volumes", "mm", ".2f"
        ),
        "tensor_misfit": QcMetricDefinition(
            "diffusion", "contrast that the gradient table does not explain", "", ".1%"
        ),
        "void_volume": QcMetricDefinition("diffusion", "brain with no usable signal", "mL", ".1f"),
        "striped_volumes": QcMetricDefinition("diffusion", "striped volumes", "", ".0f"),
        "outlier_slices": QcMetricDefinition("diffusion", "slices left out", "", ".0f"),
    },
    motion=MotionCovariate(
        stage="diffusion",
        qc_metrics=("relative_displacement",),
        display_name="diffusion motion",
        unit="mm",
        description="The mean displacement between volumes",
    ),
)

# `register_definition` fills these in place, so read them in functions, and not while a module is being imported.
MODALITY_DEFINITIONS: dict[str, ModalityDefinition] = {}
PROCESSING_STAGES: dict[str, ProcessingStage] = {}
MEASURE_DEFINITIONS: dict[str, MeasureDefinition] = {}
QC_METRIC_DEFINITIONS: dict[str, QcMetricDefinition] = {}
# The covariates that parkscan measures itself, where the dataset has no column for them.
STAGE_BY_COVARIATE = {"tiv": "tissues"}


def register_definition(definition: ModalityDefinition) -> None:
    """Add the entries of `definition` to the table of measures, unless they are already there.

    Raises
    ------
    ValueError
        If another modality has the same name, or a stage, measure or QC metric of the same name.
    """
    if MODALITY_DEFINITIONS.get(definition.name) is definition:
        return
    duplicate_names = (
        MODALITY_DEFINITIONS.keys() & {definition.name}
        | PROCESSING_STAGES.keys() & definition.stages.keys()
        | MEASURE_DEFINITIONS.keys() & definition.measures.keys()
        | QC_METRIC_DEFINITIONS.keys() & definition.qc_metrics.keys()
    )
    if duplicate_names:
        raise ValueError(f"modality {definition.name!r} redefines {sorted(duplicate_names)}; names must be unique")
    MODALITY_DEFINITIONS[definition.name] = definition
    PROCESSING_STAGES.update(definition.stages)
    MEASURE_DEFINITIONS.update(definition.measures)
    QC_METRIC_DEFINITIONS.update(definition.qc_metrics)
    if definition.motion:
        STAGE_BY_COVARIATE[definition.motion_variable] = definition.motion.stage


register_definition(T1W_DEFINITION)
register_definition(DIFFUSION_DEFINITION)


def get_method_versions(modality: str) -> dict[str, int]:
    """Return this release's version of each stage of `modality`."""
    return {name: stage.version for name, stage in PROCESSING_STAGES.items() if stage.modality == modality}


def get_covariate_stages(variables: Iterable[str]) -> set[str]:
    """Return the stages that measure any of the covariates `variables`."""
    return {STAGE_BY_COVARIATE[name] for name in variables if name in STAGE_BY_COVARIATE}


def get_qc_metric_stage(metric: str) -> str | None:
    """Return the stage that measures the QC metric `metric`, or None if this release has no such metric."""
    return QC_METRIC_DEFINITIONS[metric].stage if metric in QC_METRIC_DEFINITIONS else None


def qualify_borrowed_stages(modality: str, versions: Mapping[str, int]) -> dict[str, int]:
    """Return the `versions` of a scan of `modality`, with each stage of another modality as `<modality>.<stage>`.

    A study's T1w scans can be measured again without its diffusion series, so their versions of a stage can differ.

    Examples
    --------
    >>> qualify_borrowed_stages("dwi", {"diffusion": 2, "tissues": 3})
    {'diffusion': 2, 'dwi.tissues': 3}
    """
    borrowed_stages = PROCESSING_STAGES.keys() - MODALITY_DEFINITIONS[modality].stages.keys()
    return {f"{modality}.{name}" if name in borrowed_stages else name: version for name, version in versions.items()}


def find_outdated_stages(versions: Mapping[str, int]) -> set[str]:
    """Return the stages whose method version in `versions` differs from this release's, as `find_changed_stages`."""
    stage_versions = {name: stage.version for name, stage in PROCESSING_STAGES.items()}
    current_versions: dict[str, int] = {}
    for modality in MODALITY_DEFINITIONS:
        current_versions |= qualify_borrowed_stages(modality, stage_versions)
    return find_changed_stages(versions, current_versions)


def find_changed_stages(versions: Mapping[str, int], other_versions: Mapping[str, int]) -> set[str]:
    """Return the stages that are in both `versions` and `other_versions`, with different method versions.

    A difference in a key from `qualify_borrowed_stages` changes every stage of the modality that borrows it.
    """
    changed_stages: set[str] = set()
    for name in versions.keys() & other_versions.keys():
        if versions[name] != other_versions[name]:
            modality, _, stage = name.rpartition(".")
            changed_stages.update(MODALITY_DEFINITIONS[modality].stages if modality else [stage])
    return changed_stages


# `roi` uses a measure's default atlas, `bundled` a named atlas of the regional tables, and `atlas` a user's atlas.
type BlockKind = Literal[
    "table",
    "volumes",
    "staging-volumes",
    "planimetry",
    "mrpi",
    "roi",
    "bundled",
    "atlas",
    "pca",
    "skeleton",
    "smoothed",
]


@dataclass(frozen=True)
class BlockSpec:
    """The definition of a block of features: a user's table, or `measures` by region or by voxel."""

    name: str
    kind: BlockKind
    measures: tuple[str, ...] = ()
    atlas: str | None = None
    region_names: tuple[str, ...] = field(default=(), repr=False)  # of a user's atlas, if it has been read

    @property
    def modality(self) -> str | None:
        """The modality of the measures, or None for a user's table."""
        return MEASURE_DEFINITIONS[self.measures[0]].modality if self.measures else None

    @property
    def modalities(self) -> tuple[str, ...]:
        return (self.modality,) if self.modality else ()

    @property
    def is_voxelwise(self) -> bool:
        return self.kind in ("pca", "skeleton", "smoothed")

    @property
    def is_template_dependent(self) -> bool:
        return any(MEASURE_DEFINITIONS[measure].uses_study_template for measure in self.measures)

    @property
    def processing_stages(self) -> set[str]:
        return {MEASURE_DEFINITIONS[measure].stage for measure in self.measures}
