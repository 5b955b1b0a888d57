"""The methods paragraph on image processing and QC, which describes only the steps that ran."""

import json
from collections.abc import Iterator

import pandas as pd

from bids_app import __version__
from bids_app.core.formatting import join_with_and
from bids_app.core.measures import FREE_WATER_MEASURES
from bids_app.group.features.skeleton import MIN_SKELETON_FA
from bids_app.group.study.measurements import StudyFeatures
from bids_app.group.study.study import Study
from bids_app.group.study.templates import get_template_support
from bids_app.participant.dwi.modality import DIFFUSION
from bids_app.participant.registry import MODALITIES

PROCESSING_REFERENCES = {
    **{key: citation for modality in MODALITIES.values() for key, citation in modality.references.items()},
    "Hoy 2014": "Hoy et al. 2014, NeuroImage 103:323",
    "Smith 2006": "Smith et al. 2006, NeuroImage 31:1487",
}
_FREE_WATER_SENTENCES = {
    "one-shell": "Free water was fitted to one shell, with the tissue's mean diffusivity held constant.",
    "two-shell": "Free water and the tissue's tensor were fitted to two or more shells (Hoy 2014).",
}
_TEMPLATE_DESCRIPTIONS = {"representative": "the most representative subject", "study": "an unbiased study template"}


def _list_protocols(cohort: pd.DataFrame, modality: str) -> list[dict[str, str]]:
    """Return the normalised protocol of each scan of `modality` in `cohort` that is not excluded."""
    protocol_keys = cohort.loc[(cohort["modality"] == modality) & (cohort["qc"] != "excluded"), "protocol"]
    return [protocol for _, _, protocol in map(json.loads, protocol_keys)]


def _list_exclusion_criteria(scans: pd.DataFrame, study: Study) -> Iterator[str]:
    """Yield a clause for each exclusion criterion. A relative rule exists only for a protocol with enough scans."""
    options = study.options
    protocols = set(scans["protocol"])
    yield "its processing failed"
    for name, modality in MODALITIES.items():
        if (scans["modality"] == name).any():
            yield from modality.list_exclusion_criteria(options)
    if any(rule.protocol in protocols and rule.qc_status == "excluded" for rule in study.qc_rules.follow_up):
        threshold_text = f"{options.qc_robust_sds:g} robust SDs above the median"
        if options.exclusion == "paper":
            threshold_text = f"{options.qc_sds:g} SDs above the mean"
        yield f"a measure of its motion lay over {threshold_text} of the scans of its protocol"


def _describe_quality_control(scans: pd.DataFrame, study: Study) -> Iterator[str]:
    criteria = ", or if ".join(_list_exclusion_criteria(scans, study))
    yield f"Quality control, blind to diagnosis, was set to exclude a scan if {criteria}."
    if override_count := scans["is_overridden"].sum():
        yield f"Its verdict was overruled by hand for {override_count} of the scans."
    yield f"In all, {(scans['qc'] == 'excluded').sum() or 'none'} of the {len(scans):,} scans had to be excluded."


def describe_processing_methods(study_features: StudyFeatures) -> Iterator[str]:
    """Yield the paragraph's sentences. Their citations are keys of `PROCESSING_REFERENCES`."""
    study = study_features.study
    references = study_features.references
    modalities = {spec.modality for spec in study_features.block_specs if spec.modality}
    yield f"Data were analysed with parkscan {__version__}."
    outdated_releases = {
        modality: study.records.derivatives.find_outdated_release(modality) for modality in sorted(modalities)
    }
    for name, release in outdated_releases.items():
        if release:
            subject = MODALITIES[name].methods_subject
            yield f"{subject} had been measured with parkscan {release}, by that release's methods."
    stages = {stage for spec in study_features.block_specs for stage in spec.processing_stages}
    for name, modality in MODALITIES.items():
        if name in modalities and not outdated_releases[name]:
            yield from modality.describe_methods(stages, _list_protocols(study.cohort, name))
    uses_free_water = any(spec.measures == FREE_WATER_MEASURES for spec in study_features.block_specs)
    if (
        uses_free_water
        and not outdated_releases[DIFFUSION.name]
        and (fit_method := study.records.resolve_free_water_fit())
    ):
        yield _FREE_WATER_SENTENCES[fit_method]
    if references.templates:
        registration_features = join_with_and(
            get_template_support(modality).registration_features for modality in references.templates
        )
        target = _TEMPLATE_DESCRIPTIONS[study.options.template]
        yield (
            f"Scans were then registered, by {registration_features}, to {target}, "
            "found without diagnoses or validation scans."
        )
    if references.skeleton:
        yield (
            f"The tensor's measures were projected onto the skeleton of the mean FA, at {MIN_SKELETON_FA:g} or more "
            f"(Smith 2006; {len(references.skeleton):,} voxels)."
        )
    if modalities:
        yield from _describe_quality_control(study.cohort[study.cohort["modality"].isin(modalities)], study)
