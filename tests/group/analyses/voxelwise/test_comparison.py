"""The plan of TBSS and VBM."""

import pytest

from bids_app.cli.configure import resolve_settings
from bids_app.dataset import files
from bids_app.group.analyses.voxelwise.comparison import plan_voxelwise_analysis
from bids_app.group.analyses.voxelwise.tbss import TBSS_METHOD
from bids_app.group.analyses.voxelwise.vbm import VBM_METHOD
from bids_app.group.study.loading import load_study
from bids_app.group.study.options import StudyOptions
from tests.support.table_study import simulate_table_study


@pytest.mark.parametrize(("method", "required_count"), [(TBSS_METHOD, 240), (VBM_METHOD, 120)], ids=["tbss", "vbm"])
def test_plan_names_permutations_needed_for_all_pairs_and_metrics(tmp_path, rng, method, required_count):
    participants, features = simulate_table_study(rng, {"control": 12, "PD": 12, "PSP": 12})
    files.write_table(tmp_path / "bids/participants.tsv", participants)
    files.write_table(tmp_path / "table.tsv", features.reset_index())
    flags = {"bids_dir": tmp_path / "bids", "output_dir": tmp_path / "out", "features_table": [tmp_path / "table.tsv"]}
    study = load_study(resolve_settings(flags).get_options(StudyOptions))
    groups = study.records.get_baseline_groups(study.records.visits.index)

    def list_required_counts(permutation_count):
        notes = plan_voxelwise_analysis(method, study, groups, [], permutation_count, print).notes
        return [note.parameters["required_count"] for note in notes if note.code == "too_few_permutations"]

    assert list_required_counts(required_count - 1) == [required_count]
    assert list_required_counts(required_count) == []
