"""Correction of a new site's features by offsets that are estimated from its own controls (`--local-controls`).

A feature's offset is the mean residual of those controls from the model's norms. Subtracting it maps a visit to the
reference site, which is the training study's largest and is known to every component of the model. The
z-scores take the site's own spread, and allow for the error of its offsets.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bids_app.core.errors import DataError, UsageError
from bids_app.core.formatting import format_truncated_list
from bids_app.core.messages import Message
from bids_app.dataset.layout import VisitId
from bids_app.group.component import PredictionInput
from bids_app.group.prediction.dataset import PredictionDataset
from bids_app.group.prediction.model import SavedModel
from bids_app.stats.norms.local import SiteCalibration, compute_control_residuals

MIN_LOCAL_CONTROLS = 5


def list_blocks_without_norms(model: SavedModel) -> list[str]:
    """Return the names of the blocks that have no norms, for which no offsets can be estimated."""
    return [name for name, block in model.blocks.items() if block.norms is None]


def require_norms(model: SavedModel) -> None:
    """Raise `UsageError` unless every block of `model` has norms."""
    if block_names := list_blocks_without_norms(model):
        raise UsageError(
            "--local-controls cannot be used with this model, which has no norms for "
            f"{format_truncated_list(block_names)}; it needs regional features, from a study with controls"
        )


class SiteOffsetCorrector:
    """Estimates and subtracts site offsets, using the norms of a saved model."""

    def __init__(self, model: SavedModel) -> None:
        self._norms = {name: block.norms for name, block in model.blocks.items() if block.norms}
        self._modalities = {name: model.blocks[name].modality for name in self._norms}
        self._has_site_column = "site" in model.dataset_variables  # otherwise each modality's site is its scanner
        # In reverse, so that the first block of a modality determines its reference site.
        self._reference_sites = {
            self._modalities[name]: norms.largest_site for name, norms in reversed(self._norms.items())
        }

    def _assign_reference_site(self, modalities: tuple[str, ...], variables: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `variables` with the site replaced by the reference site for `modalities`."""
        if self._has_site_column:
            return {**variables, "site": next(iter(self._reference_sites.values()))}
        scanners = dict.fromkeys(filter(None, map(self._reference_sites.get, modalities)))
        return {**variables, "site": " / ".join(scanners) or None}

    def compute_residuals(self, control: PredictionInput) -> dict[str, np.ndarray]:
        """Return the residuals of `control` from the norms, with their SDs, for each block that passed QC."""
        residuals = {}
        for name, norms in self._norms.items():
            modality = self._modalities[name]
            if name in control.values and modality not in control.failed_modalities:
                modalities = (modality,) if modality else ()
                variables = self._assign_reference_site(modalities, control.variables[modalities])
                (residuals[name],) = compute_control_residuals(norms, control.values[name], [variables])
        return residuals

    def subtract_offsets(
        self, visit: PredictionInput, control_residuals: Sequence[Mapping[str, np.ndarray]]
    ) -> PredictionInput:
        """Return `visit` as if it had been acquired at the reference site.

        `control_residuals` holds the result of `compute_residuals` for each of the site's other controls. If a block
        has fewer than `MIN_LOCAL_CONTROLS` of them, `visit` is returned uncorrected and with a warning.
        """
        residuals_by_block = {
            name: [residuals[name] for residuals in control_residuals if name in residuals] for name in visit.values
        }
        control_count = min(map(len, residuals_by_block.values()), default=0)
        if control_count < MIN_LOCAL_CONTROLS:
            warning = Message(
                "too_few_local_controls",
                t"the site's offsets were not set, since it has {control_count} other controls of the "
                t"{MIN_LOCAL_CONTROLS} needed",
            )
            return replace(visit, warnings=[*visit.warnings, warning])

        calibrations = {
            name: SiteCalibration.fit(self._norms[name], np.array(residuals))
            for name, residuals in residuals_by_block.items()
        }
        variables = {
            modalities: self._assign_reference_site(modalities, covariates)
            for modalities, covariates in visit.variables.items()
        }
        return replace(
            visit,
            values={
                name: calibration.subtract_offsets(visit.values[name]) for name, calibration in calibrations.items()
            },
            variables=variables,
            local_control_count=control_count,
            local_norms={name: calibration.norms for name, calibration in calibrations.items()},
        )


def correct_site_offsets(
    model: SavedModel,
    dataset: PredictionDataset,
    inputs: Iterable[tuple[VisitId, PredictionInput]],
    control_label: str,
) -> Iterator[tuple[VisitId, PredictionInput]]:
    """Yield each of `inputs`, corrected by the baseline visits of the controls at its site.

    The controls are the participants whose diagnosis is `control_label`, in any case. A control is left out of the
    estimate of their own offsets.
    """
    inputs_by_visit = dict(inputs)
    is_control = dataset.diagnosis_labels.str.casefold() == control_label.strip().casefold()
    if not is_control.any():
        groups = format_truncated_list(sorted(dataset.diagnosis_labels.dropna().unique())) or "none"
        raise DataError(f"--local-controls names {control_label!r}, but the dataset's groups are: {groups}")

    corrector = SiteOffsetCorrector(model)
    sites = dataset.sites.fillna("")
    residuals_by_site: dict[str, dict] = defaultdict(dict)  # and then by participant
    for site, site_controls in sites[is_control].groupby(sites):
        for visit in dataset.records.get_baseline_groups(site_controls.index).index:
            residuals_by_site[site][visit[0]] = corrector.compute_residuals(inputs_by_visit[visit])

    for visit, visit_input in inputs_by_visit.items():
        control_residuals = [
            residuals
            for control_id, residuals in residuals_by_site[sites[visit]].items()
            if control_id != visit.participant
        ]
        yield visit, corrector.subtract_offsets(visit_input, control_residuals)
