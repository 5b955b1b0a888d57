"""The effect of each simulated disorder on regional volume and FA.

Brainstem losses are those of Bocchetta et al. (2020): 26% of the midbrain and 33% of the superior cerebellar
peduncle in PSP, and 14% of midbrain and pons in CBS. The midbrain's further 2.2% a year in PSP is that of Paviour et
al. (2006). The other effect sizes follow each disorder's known pattern, but are not published estimates.
"""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class DisorderProfile:
    """Mean fractional losses, by the region names that `make_template_region_mask` accepts."""

    volume_loss: dict[str, float] = field(default_factory=dict)
    fa_loss: dict[str, float] = field(default_factory=dict)
    yearly_loss: dict[str, float] = field(default_factory=dict)  # of volume after baseline, including ageing
    is_asymmetric: bool = False  # whether one cerebral hemisphere, drawn at random, is affected more
    is_sequential: bool = False  # whether regions atrophy one after another, in the order of `volume_loss`
    motion_scale: float = 1.0  # head motion relative to the controls


DISORDERS = {
    "control": DisorderProfile(),
    "PD": DisorderProfile({"putamen": 0.04, "frontal": 0.015}, {"substantia_nigra": 0.08}, motion_scale=1.1),
    "PSP": DisorderProfile(
        {"midbrain": 0.26, "scp": 0.33, "pons": 0.14, "thalamus": 0.12, "medulla": 0.10, "pallidum": 0.12}
        | {"putamen": 0.08, "frontal": 0.05},
        {"superior_cerebellar_peduncle": 0.22, "body_of_corpus_callosum": 0.10, "superior_corona_radiata": 0.06},
        {"midbrain": 0.022, "scp": 0.03, "pons": 0.015, "thalamus": 0.015, "medulla": 0.01, "frontal": 0.015},
        is_sequential=True,
        motion_scale=1.15,
    ),
    "CBS": DisorderProfile(
        {"midbrain": 0.14, "pons": 0.14, "frontal": 0.10, "parietal": 0.12, "putamen": 0.10, "thalamus": 0.07},
        {"body_of_corpus_callosum": 0.16, "superior_corona_radiata": 0.10, "superior_longitudinal": 0.10},
        is_asymmetric=True,
        motion_scale=1.15,
    ),
}
REFERENCE_AGE = 67  # years; the age at which ageing has no effect on a simulated measure
_LOG_VOLUME_SD = 0.05  # between healthy participants of the same age and head size
_LOG_FA_SD = 0.04
_AGEING_LOSS_PER_YEAR = 0.002
_PROGRESSION_RATE_SD = 0.25  # between participants, as a fraction of the disorder's `yearly_loss`
_MIN_STAGE = 1.0
_MIDLINE_REGIONS = ("midbrain", "scp", "pons", "medulla", "body_of_corpus_callosum")


@dataclass(frozen=True)
class VisitGroundTruth:
    """One participant at one visit. Ratios are (left, right), relative to the template."""

    group: str
    age: float
    severity: float  # multiplies the disorder's mean losses
    stage: float | None  # number of regions affected at baseline; None unless the disorder is sequential
    rating: float | None  # a clinical score that increases with `stage`
    volume_ratios: dict[str, tuple[float, float]]
    fa_ratios: dict[str, tuple[float, float]]


@dataclass(frozen=True)
class SimulatedParticipant:
    """The ground truth of one participant. The field names are keys of the ground-truth JSON files."""

    sex: str
    head_scale: float  # linear size relative to the template
    motion_mm: float  # typical head displacement between diffusion volumes
    visits: tuple[VisitGroundTruth, ...]
    yearly_change: dict[str, float]  # requested change in each region's volume after baseline; -0.02 is a loss of 2%


def _compute_regional_severities(disorder: DisorderProfile, stage: float) -> dict[str, float]:
    """Return each region's loss at `stage` as a multiple of its mean loss, which averages about 1 over the stages."""
    region_count = len(disorder.volume_loss)
    mean_progress = np.minimum((region_count - 0.5 - np.arange(region_count)) / (region_count - _MIN_STAGE), 1)
    severities = np.clip(stage - np.arange(region_count), 0, 1) / np.maximum(mean_progress, 0.4)
    return dict(zip(disorder.volume_loss, severities.tolist(), strict=True))


def _draw_healthy_log_ratios(
    losses: list[dict[str, float]], std: float, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Draw a (left, right) log ratio for each region that occurs in any of `losses`."""
    regions = dict.fromkeys(region for regional_losses in losses for region in regional_losses)
    return {region: rng.normal(0, std) + rng.normal(0, std / 4, 2) for region in regions}


def draw_participant(
    group: str, age: float, sex: str, rng: np.random.Generator, years: tuple[float, ...] = (0,)
) -> SimulatedParticipant:
    """Draw a participant of `group`, a key of `DISORDERS`, with a visit at each of `years` after the baseline `age`."""
    disorder = DISORDERS[group]
    # Some patients are minimally affected, so that the groups overlap.
    severity = 0.0 if group == "control" else float(np.clip(rng.normal(1, 0.35), 0.1, 1.8))
    side_factors = rng.permutation([1.5, 0.5]) if disorder.is_asymmetric else np.ones(2)
    stage = rng.uniform(_MIN_STAGE, max(len(disorder.volume_loss), _MIN_STAGE))
    profiles = DISORDERS.values()
    healthy_log_volumes = _draw_healthy_log_ratios([profile.volume_loss for profile in profiles], _LOG_VOLUME_SD, rng)
    healthy_log_fas = _draw_healthy_log_ratios([profile.fa_loss for profile in profiles], _LOG_FA_SD, rng)

    regional_severities = _compute_regional_severities(disorder, stage) if disorder.is_sequential else {}
    progression_rate = float(rng.spawn(1)[0].normal(1, _PROGRESSION_RATE_SD))
    yearly_volume_change = {
        region: -progression_rate * disorder.yearly_loss.get(region, _AGEING_LOSS_PER_YEAR)
        for region in healthy_log_volumes
    }
    yearly_fa_change = dict.fromkeys(healthy_log_fas, -_AGEING_LOSS_PER_YEAR)

    def compute_ratios(
        healthy_log_ratios: dict[str, np.ndarray],
        mean_losses: dict[str, float],
        yearly_change: dict[str, float],
        year: float,
    ) -> dict[str, tuple[float, float]]:
        ratios = {}
        for region, healthy_log_ratio in healthy_log_ratios.items():
            loss = regional_severities.get(region, severity) * mean_losses.get(region, 0)
            healthy_ratio = np.exp(healthy_log_ratio - _AGEING_LOSS_PER_YEAR * (age - REFERENCE_AGE))
            follow_up_ratio = (1 + yearly_change[region]) ** year
            asymmetry = 1 if region in _MIDLINE_REGIONS else side_factors
            left, right = healthy_ratio * (1 - loss * asymmetry) * follow_up_ratio
            ratios[region] = (round(float(left), 4), round(float(right), 4))
        return ratios

    def draw_visit(year: float) -> VisitGroundTruth:
        return VisitGroundTruth(
            group=group,
            age=round(age + year, 1),
            severity=severity,
            stage=stage if disorder.is_sequential else None,
            rating=round(15 + 5 * stage + rng.normal(0, 4)) if disorder.is_sequential else None,
            volume_ratios=compute_ratios(healthy_log_volumes, disorder.volume_loss, yearly_volume_change, year),
            fa_ratios=compute_ratios(healthy_log_fas, disorder.fa_loss, yearly_fa_change, year),
        )

    head_scale = float(rng.normal(0.915 if sex == "M" else 0.88, 0.02))
    motion_mm = float(disorder.motion_scale * rng.lognormal(np.log(0.25), 0.3))
    return SimulatedParticipant(sex, head_scale, motion_mm, tuple(map(draw_visit, years)), yearly_volume_change)
