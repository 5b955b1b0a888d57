"""A saved model's fairness across ages, its detection of an unseen disorder, and its transfer to a new site."""

import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

import parkscan
from benchmarks.cohorts import CohortTables, build_cohort_tables, write_cohort_tables
from benchmarks.common import map_parallel, run_checks
from bids_app.group.analyses.classify.component import NOVELTY_WARNING

_STUDY_COUNT = 12
_FEATURE_COUNT = 30
_TRAINING_GROUP_SIZES = {"control": 50, "PD": 35, "PSP": 30, "CBS": 25}
_EFFECT_SIZES = {"control": 0, "PD": 0.6, "PSP": 1.2, "CBS": 1.2, "MSA": 1.2}  # in SDs, in six features per group
_TEST_AGES = (58.0, 78.0)


@dataclass(frozen=True)
class _SimulatedPopulation:
    """A population in which features decrease with age, and PSP patients are nine years older than the others."""

    age_slopes: np.ndarray
    new_site_offsets: np.ndarray

    @classmethod
    def from_rng(cls, rng: np.random.Generator) -> Self:
        return cls(rng.normal(-0.5, 0.25, _FEATURE_COUNT), rng.normal(0, 1, _FEATURE_COUNT))

    def draw_tables(
        self,
        group_sizes: dict[str, int],
        rng: np.random.Generator,
        label_prefix: str,
        ages: tuple[float, ...] = (),
        is_new_site: bool = False,
        severity: float = 1,
    ) -> CohortTables:
        """Draw a cohort. If `ages` is given, all groups draw their ages from it. `severity` scales the effects."""
        groups = np.repeat(list(group_sizes), list(group_sizes.values()))
        row_count = len(groups)
        age = rng.choice(ages, row_count) if ages else rng.normal(64, 7, row_count) + 9 * (groups == "PSP")
        values = 0.87 * rng.standard_normal((row_count, _FEATURE_COUNT)) + 0.5 * rng.standard_normal((row_count, 1))
        values += np.outer((age - 64) / 7, self.age_slopes) + self.new_site_offsets * is_new_site
        for index, (group, effect_size) in enumerate(_EFFECT_SIZES.items()):
            values[groups == group, 6 * index : 6 * index + 6] -= effect_size * severity
        variables = {
            "group": groups,
            "age": age,
            "sex": rng.choice(["F", "M"], row_count),
            "site": "new" if is_new_site else "old",
        }
        return build_cohort_tables(pd.DataFrame(variables), values, label_prefix)


def _predict_cohort(bids_directory: Path, tables: CohortTables, model_path: Path, **options: object) -> pd.DataFrame:
    paths = write_cohort_tables(bids_directory, tables)
    predictions = parkscan.predict(**paths, model=model_path, nprocs=1, **options).predictions
    return predictions.assign(
        age=tables.participants["age"],
        is_correct=predictions["predicted_group"] == predictions["group"],
        is_novel=predictions["warnings"].fillna("").str.contains(str(NOVELTY_WARNING), regex=False),
    )


def _average_over_groups(predictions: pd.DataFrame, column: str) -> float:
    return predictions.groupby("group")[column].mean().mean()


def _evaluate_model(seed: int) -> dict[str, float]:
    logging.getLogger("bids_app").setLevel(logging.ERROR)
    rng = np.random.default_rng([70_000, seed])
    population = _SimulatedPopulation.from_rng(rng)
    training_tables = population.draw_tables(_TRAINING_GROUP_SIZES, rng, "old")
    test_tables = population.draw_tables(dict.fromkeys(_EFFECT_SIZES, 40) | {"PSP": 160}, rng, "new", _TEST_AGES)
    new_site_sizes = dict.fromkeys(_TRAINING_GROUP_SIZES, 25) | {"control": 10}
    new_site_tables = population.draw_tables(new_site_sizes, rng, "far", is_new_site=True)
    severe_tables = population.draw_tables({"MSA": 40}, rng, "ill", _TEST_AGES, severity=1.25)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        paths = write_cohort_tables(directory / "study", training_tables)
        model_path = parkscan.group(**paths, analyses=["classify"], permutations=0, nprocs=1).model
        same_site = _predict_cohort(directory / "same-site", test_tables, model_path)
        severe_msa = _predict_cohort(directory / "severe", severe_tables, model_path)
        new_site = _predict_cohort(directory / "new-site", new_site_tables, model_path)
        recalibrated = _predict_cohort(directory / "local", new_site_tables, model_path, local_controls="control")
    trained_groups = same_site.query("group != 'MSA'")
    psp_sensitivity = trained_groups.query("group == 'PSP'").groupby("age")["is_correct"].mean()
    young_non_psp = trained_groups.query("group != 'PSP' and age == 58")
    return {
        "PSP sensitivity at 58": psp_sensitivity[58],
        "PSP sensitivity at 78": psp_sensitivity[78],
        "others classified as PSP at 58": (young_non_psp["predicted_group"] == "PSP").mean(),
        "MSA flagged": same_site.query("group == 'MSA'")["is_novel"].mean(),
        "MSA flagged, at 1.5 SDs": severe_msa["is_novel"].mean(),
        "others flagged": _average_over_groups(trained_groups, "is_novel"),
        "accuracy at the study's site": _average_over_groups(trained_groups, "is_correct"),
        "at a new site": _average_over_groups(new_site, "is_correct"),
        "with ten local controls": _average_over_groups(recalibrated, "is_correct"),
    }


def check_fairness(_data_directory: Path, _scratch_directory: Path) -> None:
    """Train models on four groups, and test them at fixed ages, on MSA, which they have not seen, and at a new site."""
    print(pd.DataFrame(map_parallel(_evaluate_model, range(_STUDY_COUNT))).agg(["mean", "sem"]).T.round(3))


CHECKS = {"fairness": check_fairness}

if __name__ == "__main__":
    run_checks(__doc__)
