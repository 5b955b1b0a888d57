"""The record that describes a modality to the participant, group and predict levels.

A modality is a directory whose `modality.py` builds one `Modality`, and a line in `registry.py`. `--help` imports every
record, so a record's functions import their pipelines only when they are called.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bids_app.core.measures import BlockSpec, ModalityDefinition
from bids_app.core.messages import Message
from bids_app.dataset.query import ScanQuery
from bids_app.report.captions import FigureCaption

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from bids_app.core.atlases.regional import RegionalMeasure
    from bids_app.core.imaging.deformable import RegistrationLevel
    from bids_app.core.imaging.template import TemplateSubject
    from bids_app.core.imaging.volume import Volume
    from bids_app.core.imaging.warp import Warp
    from bids_app.dataset.images import ImageHeader
    from bids_app.dataset.saved_scan import ScanDerivatives
    from bids_app.dataset.status import ProcessingStatus
    from bids_app.participant.jobs import ScanJob
    from bids_app.participant.options import QualityOptions, ScanOptions

type StatusesByModality = Mapping[str, ProcessingStatus]
type StatusFields = dict[str, Any]  # the keys qc, notes, outputs, scanner, protocol and methods of a status file


@dataclass(frozen=True)
class InputCheck:
    """The result of checking the headers, sidecars and gradient files of one job's inputs."""

    headers: Sequence[ImageHeader] = ()  # of the usable images; the job fails if there are errors and no header
    errors: Sequence[str] = ()  # the text of each exception
    skipped_file_notes: Sequence[Message] = ()
    peak_bytes: float = 0  # the memory that the job will need, beyond a worker's baseline


@dataclass(frozen=True, kw_only=True)
class FeatureSetCatalog:
    """The feature sets that the group level offers for one modality.

    Attributes
    ----------
    measures_by_prefix : mapping
        The measures behind each prefix. A prefix gives the sets `<prefix>-roi`, `<prefix>-pca` and `<prefix>-<atlas>`.
    atlases : tuple of str
        The atlases of the regional table that have all those measures. `roi` stands for the first.
    special_blocks : tuple of BlockSpec
        Blocks that do not follow from a prefix.
    default_sets : tuple of str
        The sets that are analysed without `--features`.
    additional_sets : tuple of str
        With `default_sets`, these hold every regional measure. Only the comparison of groups adds them.
    normative_sets : tuple of str
        The sets that get norms whenever any set of the modality is analysed.
    user_atlas_prefixes : tuple of str
        The prefixes whose sets over a user's `--atlas` are analysed without `--features`.
    """

    measures_by_prefix: Mapping[str, tuple[str, ...]]
    atlases: tuple[str, ...]
    special_blocks: tuple[BlockSpec, ...] = ()
    default_sets: tuple[str, ...]
    additional_sets: tuple[str, ...] = ()
    normative_sets: tuple[str, ...] = ()
    user_atlas_prefixes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class TemplateSupport:
    """The registration of a modality's scans to a study-specific template, and their remeasurement through it.

    Attributes
    ----------
    levels : list of RegistrationLevel
        The multi-resolution schedule.
    registration_features : str
        Completes "registered by" in the methods text.
    caption : str
        The caption of the template's figure.
    compute_brightness : callable
        Maps the template's channels, on axis 0, to a display intensity from 0 to 1.
    read_subject : callable
        Reads the images of one scan that drive the registration.
    remeasure : callable
        Given the warp from standard space, returns the standard-space maps by measure, and the rows that they change.
    can_represent_study : callable or None
        Returns whether a scan may contribute to the template. By default, every scan may.
    """

    levels: list[RegistrationLevel]
    registration_features: str
    caption: str
    compute_brightness: Callable[[np.ndarray], np.ndarray]
    read_subject: Callable[[ScanDerivatives], TemplateSubject]
    remeasure: Callable[[ScanDerivatives, TemplateSubject, Warp], tuple[dict[str, Volume], list[RegionalMeasure]]]
    can_represent_study: Callable[[ScanDerivatives], bool] | None = None


def _list_scan_files(job: ScanJob) -> list[Path]:
    return [path for scan in job.scans for path in scan.file_paths]


def _get_empty_settings(options: ScanOptions) -> dict[str, Any]:
    return {}


def _get_empty_tuple(argument: object) -> tuple[()]:
    return ()


@dataclass(frozen=True, kw_only=True, eq=False)
class Modality:
    """One kind of scan: its discovery, validation and measurement, and its description for reports and analyses.

    Attributes
    ----------
    definition : ModalityDefinition
        Its names, stages, measures, QC metrics and motion covariate.
    check_inputs : callable
        The preflight check, which reads no voxels. It may raise `ParkscanError`.
    run : callable
        Given a job, the statuses of the visit's earlier jobs in this run, and a temporary output directory, writes the
        images, regional table and figures there, and returns the fields of the status file.
    auxiliary_queries : tuple of ScanQuery
        Images that `run` may read but does not measure.
    list_input_files : callable
        Returns the files whose checksums decide whether a job's outputs are reused.
    get_settings : callable
        Returns the options that affect its measures. Outputs are reused only under equal settings.
    list_required_outputs : callable
        Returns the optional outputs that the options request, by role.
    list_borrowed_stages : callable
        Returns the stages of other modalities that a scan with the given protocol depends on.
    captions : mapping
        The caption of each figure, by the end of its file name, in display order.
    qc_hint : str
        A sentence on how to read its QC metrics, for the review page.
    feature_sets : FeatureSetCatalog
    load_template_support : callable or None
        Required if any of its measures has `uses_study_template`.
    credited_atlases : tuple of str
        The bundled files that all of its measures depend on, as named in the atlases' table of sources.
    methods_subject : str
        Names its scans at the start of a sentence of the methods text.
    describe_methods : callable
        Yields its sentences of the methods text, given the stages in use and the protocol of each scan in use.
    references : mapping
        The full citation of each work that those sentences cite.
    list_exclusion_criteria : callable
        Yields a clause for each fixed limit that excludes its scans.
    list_study_notes : callable
        Yields notes on a study's usable scans, given their QC metrics in a table that is indexed by visit.
    """

    definition: ModalityDefinition

    check_inputs: Callable[[ScanJob], InputCheck]
    run: Callable[[ScanJob, StatusesByModality, Path], StatusFields]
    auxiliary_queries: tuple[ScanQuery, ...] = ()
    list_input_files: Callable[[ScanJob], list[Path]] = _list_scan_files
    get_settings: Callable[[ScanOptions], dict[str, Any]] = _get_empty_settings
    list_required_outputs: Callable[[ScanOptions], Iterable[str]] = _get_empty_tuple
    list_borrowed_stages: Callable[[Mapping[str, Any]], Iterable[str]] = _get_empty_tuple
    captions: Mapping[str, FigureCaption]
    qc_hint: str = ""

    feature_sets: FeatureSetCatalog
    load_template_support: Callable[[], TemplateSupport] | None = None
    credited_atlases: tuple[str, ...] = ()
    methods_subject: str
    describe_methods: Callable[[set[str], Sequence[Mapping[str, str]]], Iterable[str]]
    references: Mapping[str, str] = field(default_factory=dict)
    list_exclusion_criteria: Callable[[QualityOptions], Iterable[str]] = _get_empty_tuple
    list_study_notes: Callable[[pd.DataFrame], Iterable[Message]] = _get_empty_tuple

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def display_name(self) -> str:
        return self.definition.display_name

    @property
    def query(self) -> ScanQuery:
        """The query for the images that it measures."""
        return ScanQuery.from_definition(self.definition)
