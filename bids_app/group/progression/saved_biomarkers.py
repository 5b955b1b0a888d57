"""The biomarkers of a saved progression model, and how they are read from a new visit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bids_app.core.measures import BlockSpec
from bids_app.core.messages import Message
from bids_app.dataset.model_codec import KeyTable
from bids_app.group.component import ComponentOverview, OverviewColumn, PredictionInput, SheetContext
from bids_app.group.disclosure import ProtectedSample
from bids_app.group.features.sets import FeatureSet
from bids_app.staging.model import BiomarkerSample, BiomarkerScaler
from bids_app.staging.selection import has_enough_biomarkers
from bids_app.stats.disclosure import build_design, is_saturated
from bids_app.stats.terms import AdjustmentTerms
from bids_app.stats.variables import DummyCoding, encode_variables
from bids_app.subtypes.model import fit_biomarker_scaler

STAGE_HEADING = "Stage"  # on the prediction sheet


@dataclass(frozen=True, eq=False)
class SavedBiomarkers:
    """The blocks, columns and covariates that a progression model reads."""

    block_names: list[str]
    modalities: list[str]
    column_indices: np.ndarray  # into the concatenated blocks
    coding: DummyCoding

    @property
    def feature_set_name(self) -> str:
        return "+".join(self.block_names)

    def extract_sample(self, visit: PredictionInput) -> BiomarkerSample | None:
        """Return `visit` as a sample of one row, or None if it lacks a block or over half of the biomarkers."""
        if not visit.values.keys() >= set(self.block_names):
            return None
        features = np.concatenate([visit.values[name] for name in self.block_names])
        values = features[self.column_indices].astype(float)[None]
        if not has_enough_biomarkers(values).item():
            return None
        covariates = self.coding.encode_row(visit.variables[tuple(self.modalities)])[None]
        return BiomarkerSample(values, covariates, np.ones(1, bool))

    def list_covariate_warnings(self, visit: PredictionInput) -> list[Message]:
        """Warn of each covariate of `visit` that is missing, or has a level that the training data lacked."""
        return AdjustmentTerms(self.coding, []).describe_unknown_variables(visit.variables[tuple(self.modalities)])

    def refit_scaler(
        self, scaler: BiomarkerScaler, sample: ProtectedSample, specs: Sequence[BlockSpec]
    ) -> BiomarkerScaler | None:
        """Fit `scaler` again on the controls of `sample`, keeping its signs. Return None if they are too few."""
        specs_by_name = {spec.name: spec for spec in specs}
        table = FeatureSet(tuple(sample.get_block(specs_by_name[name]) for name in self.block_names)).table
        covariates = sample.select_control_covariates(table.index, tuple(self.modalities))
        if is_saturated(build_design(covariates)):
            return None
        controls = BiomarkerSample(
            values=table.loc[covariates.index].to_numpy(float)[:, self.column_indices],
            covariates=encode_variables(covariates, self.coding).to_numpy(),
            is_patient=np.zeros(len(covariates), bool),
        )
        refitted_scaler = fit_biomarker_scaler(controls, keep_scale=not scaler.adjustment.feature_means.any())
        return replace(refitted_scaler, scale=np.abs(refitted_scaler.scale) * np.sign(scaler.scale))


BIOMARKER_STORED_KEYS: KeyTable = {
    SavedBiomarkers: {
        "block_names": "blocks",
        "modalities": "modalities",
        "column_indices": "columns",
        "coding": "coding",
    },
    BiomarkerScaler: {"adjustment": "adjustment", "scale": "scale"},
}


def describe_missing_stage(context: SheetContext) -> str:
    """Return the sheet's sentence for a visit without a stage. It is empty unless a patient group is a candidate."""
    patient_groups = [group for group in context.displayed_groups if group != context.model.control_group]
    if not (context.diagnosis and patient_groups):
        return ""
    return f"The model gives no stage for {' or '.join(patient_groups)} from these data."


def build_stage_overview(columns: Sequence[OverviewColumn]) -> ComponentOverview:
    """Put `columns` in the table of predictions.html that stages and subtypes share."""
    return ComponentOverview(
        table_title="Each visit's stage under each disorder's model.",
        table_note="A stage or subtype applies only if the person has that disorder.",
        columns=columns,
    )
