"""pybids can query the participant level's outputs."""

from bids import BIDSLayout

from bids_app.dataset.derivatives import PYBIDS_CONFIG


def test_pybids_finds_maps_by_entities(participant_run):
    _, output_directory = participant_run
    config = ["bids", "derivatives", str(PYBIDS_CONFIG)]
    layout = BIDSLayout(output_directory, validate=False, is_derivative=True, config=config)
    query = {"subject": "001", "space": "MNI152NLin2009cAsym", "extension": ".nii.gz"}
    assert len(layout.get(**query, param="fa", suffix="dwimap")) == 1
    assert len(layout.get(**query, label="GM", desc="modulated")) == 1
