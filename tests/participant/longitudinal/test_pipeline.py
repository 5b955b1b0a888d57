from dataclasses import replace

from bids_app.core.imaging.sampling import sample_volume
from bids_app.participant.longitudinal.alignment import AlignmentFeatures
from bids_app.participant.longitudinal.inputs import read_visit_anatomy
from bids_app.participant.longitudinal.outputs import find_processed_t1w_sessions
from bids_app.participant.longitudinal.pipeline import group_sessions_by_identity
from bids_app.simulate.deform import compute_source_points, draw_random_deformation


def test_group_sessions_by_identity_rejects_other_head_in_first_session(participant_run, rng):
    _, output_directory = participant_run
    visit = read_visit_anatomy(output_directory, find_processed_t1w_sessions(output_directory, "sub-001")["ses-1"])
    grid = visit.brain.grid
    points = compute_source_points(draw_random_deformation(grid, rng, 5, 8), grid.compute_points())
    same_head = AlignmentFeatures(visit)
    other_head = AlignmentFeatures(replace(visit, brain=visit.brain.with_data(sample_volume(visit.brain, points))))
    matching_sessions, mismatch_correlations = group_sessions_by_identity(
        {"ses-1": other_head, "ses-2": same_head, "ses-3": same_head}
    )
    assert matching_sessions == ["ses-2", "ses-3"]
    assert list(mismatch_correlations) == ["ses-1"]
