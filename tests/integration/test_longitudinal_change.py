import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from bids_app.core.atlases.regions import MAIN_LABELS
from bids_app.dataset import files
from bids_app.dataset.images import read_volume, write_image
from bids_app.participant.longitudinal.alignment import AlignmentFeatures
from bids_app.participant.longitudinal.inputs import read_visit_anatomy
from bids_app.participant.longitudinal.outputs import find_processed_t1w_sessions
from bids_app.participant.longitudinal.pipeline import measure_change
from bids_app.participant.longitudinal.record import read_change_record
from bids_app.simulate.artefacts import add_rician_noise, draw_random_pose, simulate_bias_field
from simulators.artefacts import apply_head_motion
from simulators.volume_change import simulate_volume_change
from tests.conftest import read_tsv
from tests.support.scans import ANAT_STEM, collect_file_mtimes, run_parkscan

FOLLOW_UP_STEM = ANAT_STEM.replace("ses-1", "ses-2")
SCANNER_SCALE = 1.01


def write_follow_up_scan(bids_directory, output_directory, rng):
    """Write a contrast-enhanced second T1w, moved and rescaled, with a smaller pons. Return the pons's volume ratio."""
    scan = read_volume(bids_directory / f"{ANAT_STEM}_T1w.nii.gz")
    visit = read_visit_anatomy(output_directory, find_processed_t1w_sessions(output_directory, "sub-001")["ses-1"])
    pons_label_ids = [MAIN_LABELS["pons_left"], MAIN_LABELS["pons_right"]]
    pons_mask = visit.main_labels.with_data(np.isin(visit.main_labels.data, pons_label_ids))
    box = pons_mask.grid.compute_bounding_box(pons_mask.find_nonzero_points(), 25)
    region = pons_mask.with_data(pons_mask.data.astype(np.float32)).crop(box)
    csf_fraction = (1 - visit.tissue_fraction.data[box]) * (1 - region.data)
    atrophied, volume_ratio = simulate_volume_change(scan, region, csf_fraction, 0.95)
    moved = apply_head_motion(atrophied, draw_random_pose(rng, 5, 2, np.zeros(3)) @ np.diag([SCANNER_SCALE] * 3 + [1]))
    image = add_rician_noise(moved.data * simulate_bias_field(scan.grid, rng, 0.05), 8, rng)
    write_image(bids_directory / f"{FOLLOW_UP_STEM}_T1w.nii.gz", scan.with_data(image))
    files.write_json(bids_directory / f"{FOLLOW_UP_STEM}_T1w.json", {"ContrastBolusAgent": "gadolinium"})
    return volume_ratio


def run_participant(bids_directory, output_directory, *arguments):
    return run_parkscan(
        bids_directory, output_directory, "participant", "--participant-label", "001", "--nprocs", 1, *arguments
    )


@pytest.fixture(scope="module")
def study(participant_run, tmp_path_factory):
    """A copy of the processed dataset, after a second run that adds only the follow-up session."""
    directory = tmp_path_factory.mktemp("change")
    bids_directory, output_directory = (shutil.copytree(source, directory / source.name) for source in participant_run)
    volume_ratio = write_follow_up_scan(bids_directory, output_directory, np.random.default_rng(0))
    baseline_mtimes = collect_file_mtimes(output_directory / "sub-001/ses-1")
    assert run_participant(bids_directory, output_directory, "--session-label", "2") == 0
    return SimpleNamespace(
        bids_directory=bids_directory,
        output_directory=output_directory,
        volume_ratio=volume_ratio,
        baseline_mtimes=baseline_mtimes,
    )


@pytest.fixture(scope="module")
def change_table(study):
    table = read_tsv(study.output_directory / "sub-001/sub-001_desc-change_stats.tsv")
    return table.query("atlas == 'parkscan'").set_index("region")


def test_adding_a_session_does_not_rewrite_baseline_outputs(study):
    assert collect_file_mtimes(study.output_directory / "sub-001/ses-1") == study.baseline_mtimes


def test_change_table_recovers_simulated_atrophy(study, change_table):
    assert change_table.loc["pons", ["session_id", "reference_session"]].tolist() == ["ses-2", "ses-1"]
    assert change_table.loc["pons", "value"] == pytest.approx(np.log(study.volume_ratio), rel=0.1)


def test_unchanged_regions_show_no_change_despite_scanner_scale(change_table):
    assert change_table.loc[["thalamus", "putamen", "ventricles"], "value"].abs().max() < 0.01


def test_standard_error_separates_atrophy_from_noise(change_table):
    assert 0 < change_table.loc["pons", "se"] < -change_table.loc["pons", "value"] / 5


def test_swapping_the_visits_changes_only_the_sign(study, change_table):
    statuses = find_processed_t1w_sessions(study.output_directory, "sub-001")
    visits = {name: read_visit_anatomy(study.output_directory, statuses[name]) for name in ("ses-2", "ses-1")}
    change = measure_change({name: AlignmentFeatures(visit) for name, visit in visits.items()}, "ses-2")
    actual = change.session_changes["ses-1"].table.query("atlas == 'parkscan'")[["value", "se"]]
    np.testing.assert_allclose(actual * [-1, 1], change_table[["value", "se"]], rtol=1e-3, atol=1e-6)


def test_scp_change_is_ratio_of_single_scan_volumes_without_scanner_scale(study, change_table):
    statuses = find_processed_t1w_sessions(study.output_directory, "sub-001").values()
    first, second = (
        read_visit_anatomy(study.output_directory, status).volumes["parkscan", "scp"] for status in statuses
    )
    expected = np.log(second / first / SCANNER_SCALE**3)
    assert change_table.loc["scp", "value"] == pytest.approx(expected, abs=0.002)


def test_protocol_change_is_given_as_reason(change_table):
    assert "protocol changed (contrast_agent)" in change_table.loc["pons", "reason"]


def test_region_without_follow_up_volume_has_no_change(change_table):
    assert np.isnan(change_table.loc["frontal", "value"])
    assert "in ses-2, a contrast agent" in change_table.loc["frontal", "reason"]


def test_report_states_scanner_scale(study):
    scale_percent = re.search(r"volume read (\S+)%", (study.output_directory / "sub-001.html").read_text())[1]
    assert float(scale_percent) == pytest.approx(300 * np.log(SCANNER_SCALE), abs=0.1)


def test_longitudinal_volumes_recover_simulated_atrophy(study):
    table = read_tsv(study.output_directory / "sub-001/sub-001_desc-longitudinal_stats.tsv")
    baseline_volume, follow_up_volume = table.query("atlas == 'parkscan' and region == 'pons'")["value"]
    assert follow_up_volume / baseline_volume - 1 == pytest.approx(study.volume_ratio - 1, rel=0.1)


def test_repeated_run_rewrites_nothing(study):
    expected = collect_file_mtimes(study.output_directory / "sub-001")
    assert run_participant(study.bids_directory, study.output_directory) == 0
    assert collect_file_mtimes(study.output_directory / "sub-001") == expected


def test_failed_session_invalidates_and_removes_change_outputs(study, tmp_path):
    output_directory = shutil.copytree(study.output_directory, tmp_path / study.output_directory.name)
    status_path = output_directory / f"{FOLLOW_UP_STEM}_status.json"
    files.write_json(
        status_path, json.loads(status_path.read_text()) | {"status": "failed", "reason": "truncated file"}
    )
    assert read_change_record(output_directory, "sub-001") is None
    assert run_participant(study.bids_directory, output_directory, "--session-label", "1") == 0
    assert not list(output_directory.rglob("*desc-change*"))
    assert not list(output_directory.rglob("*desc-longitudinal*"))
