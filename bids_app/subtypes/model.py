"""A fitted subtype model: its assignment of visits to subtypes and stages, and summaries of its reliability."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import stats

from bids_app.staging.longitudinal import select_first_and_last_visits
from bids_app.staging.model import BiomarkerSample, BiomarkerScaler
from bids_app.staging.selection import has_enough_biomarkers
from bids_app.staging.uncertainty import compute_percentile_interval
from bids_app.subtypes.events import compute_event_positions
from bids_app.subtypes.likelihood import SubtypeMixture

STABILITY_PERMUTATION_COUNT = 9999
_STANDARDISATION_ALPHA = 0.001  # for the test that the controls have mean 0 and SD 1; raw measures give p = 0


def is_standardised(sample: BiomarkerSample) -> bool:
    """Return whether the controls have mean 0 and SD 1 in every column, within sampling error."""
    control_values = sample.values[~sample.is_patient]
    counts = np.isfinite(control_values).sum(0)
    chi_squared = counts @ (
        np.nanmean(control_values, axis=0) ** 2 + 2 * (np.nanstd(control_values, axis=0, ddof=1) - 1) ** 2
    )
    return bool(stats.chi2.sf(chi_squared, 2 * len(counts)) > _STANDARDISATION_ALPHA)


def fit_biomarker_scaler(sample: BiomarkerSample, keep_scale: bool) -> BiomarkerScaler:
    """Fit a scaler to `sample`. With `keep_scale`, it removes covariates but preserves the values' origin and unit."""
    scaler = BiomarkerScaler.fit(sample)
    if not keep_scale:
        return scaler
    return BiomarkerScaler(replace(scaler.adjustment, feature_means=np.zeros(len(scaler.scale))), np.sign(scaler.scale))


@dataclass(frozen=True, eq=False)
class SubtypeAssignments:
    """The subtype and stage of each visit. All fields are NaN for a visit with fewer than half of the biomarkers."""

    subtype: np.ndarray  # 1-based; NaN at the first and last stage, where the subtypes are indistinguishable
    probability: np.ndarray  # posterior probability of `subtype`
    stage: np.ndarray  # the most probable stage of the most probable subtype
    probabilities: np.ndarray  # (visit, subtype)

    @classmethod
    def from_scores(cls, mixture: SubtypeMixture, scores: np.ndarray) -> SubtypeAssignments:
        """Assign each row of the (visit, biomarker) z-scores by its posterior under `mixture`."""
        posterior = mixture.compute_posterior(scores)
        has_stage = has_enough_biomarkers(scores)
        probabilities = posterior.sum(2)
        subtype_indices = probabilities.argmax(1)
        stages = posterior[np.arange(len(scores)), subtype_indices].argmax(1)
        has_subtype = has_stage & (stages > 0) & (stages < mixture.orders.shape[1])
        return cls(
            np.where(has_subtype, subtype_indices + 1, np.nan),
            np.where(has_subtype, probabilities.max(1), np.nan),
            np.where(has_stage, stages, np.nan),
            np.where(has_stage[:, None], probabilities, np.nan),
        )

    def to_table(self, index: pd.Index) -> pd.DataFrame:
        """Return a table with the columns `subtype`, `probability` and `stage`."""
        columns = {"subtype": self.subtype, "probability": self.probability, "stage": self.stage}
        return pd.DataFrame(columns, index).astype({"subtype": "Int64", "stage": "Int64"})


@dataclass(frozen=True, eq=False)
class SubtypeModel:
    """A mixture of event orders, with the scaler that converts raw values to its z-scores."""

    scaler: BiomarkerScaler
    mixture: SubtypeMixture

    def assign_subtypes(self, sample: BiomarkerSample) -> SubtypeAssignments:
        """Assign a subtype and a stage to each visit of `sample`, which has the fitted biomarkers in raw units."""
        return SubtypeAssignments.from_scores(self.mixture, self.scaler.transform(sample))


def build_subtype_sequence_table(
    mixture: SubtypeMixture, bootstrap_orders: np.ndarray, biomarker_names: pd.Index
) -> pd.DataFrame:
    """Tabulate each subtype's events in order, with the percentile intervals of their positions.

    `bootstrap_orders` is (bootstrap, subtype, position). Subtypes and positions are 1-based in the table.
    """
    events = mixture.events
    low, high = compute_percentile_interval(compute_event_positions(bootstrap_orders) + 1)
    tables = []
    for subtype, positions in enumerate(compute_event_positions(mixture.orders) + 1):
        columns = {
            "subtype": subtype + 1,
            "position": positions,
            "biomarker": biomarker_names[events.biomarker_indices],
            "z": events.z_thresholds,
            "bootstrap_low": low[subtype],
            "bootstrap_high": high[subtype],
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables).sort_values(["subtype", "position"], ignore_index=True)


def compute_subtype_positional_variance(bootstrap_orders: np.ndarray) -> np.ndarray:
    """Return (subtype, event, position): the fraction of `bootstrap_orders` that have the event at that position."""
    positions = compute_event_positions(bootstrap_orders)
    return np.stack([(positions == position).mean(0) for position in range(positions.shape[2])], axis=-1)


@dataclass(frozen=True)
class SubtypeStability:
    """Agreement between each participant's first and last subtype, as the columns of `stability.tsv`."""

    people: int  # number of participants who have a subtype at two or more visits
    kept: int  # number of those whose first and last subtypes agree
    chance: float  # expected fraction that agree if the last visits are permuted; NaN if there are no participants
    p_value: float  # one-sided, from that permutation test


def compute_subtype_stability(visits: pd.DataFrame, rng: np.random.Generator) -> SubtypeStability:
    """Test whether first and last subtypes agree more often than by chance.

    `visits` is indexed by participant and session, and has the columns `subtype` and `order`.
    """
    first_visits, last_visits = select_first_and_last_visits(visits.dropna(subset="subtype"))
    if first_visits.empty:
        return SubtypeStability(0, 0, np.nan, 1.0)
    first_subtypes = first_visits["subtype"].to_numpy(int)
    last_subtypes = last_visits["subtype"].to_numpy(int)
    agreement_count = int((first_subtypes == last_subtypes).sum())
    exceedance_count = sum(
        int((first_subtypes == rng.permutation(last_subtypes)).sum() >= agreement_count)
        for _ in range(STABILITY_PERMUTATION_COUNT)
    )
    chance_agreement = float((first_subtypes[:, None] == last_subtypes).mean())
    p_value = (exceedance_count + 1) / (STABILITY_PERMUTATION_COUNT + 1)
    return SubtypeStability(len(first_subtypes), agreement_count, chance_agreement, p_value)
