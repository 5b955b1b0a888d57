"""The text that describes covariates and skipped comparisons."""

import pandas as pd

from bids_app.core.messages import Message
from bids_app.group.confounds import format_variable_list, merge_skip_notes


def test_format_variable_list_attributes_motion_to_its_modality():
    covariates = pd.DataFrame({"tiv": [1.0, 2.0], "site": "one"})
    covariates_by_modality = [
        ((modality,), covariates.assign(**{f"motion ({modality})": [1.0, 2.0]})) for modality in ("anat", "dwi")
    ]
    assert format_variable_list(covariates_by_modality) == (
        "intracranial volume, as well as T1w blur for the T1w measures and diffusion motion for the diffusion measures"
    )


def test_merge_skip_notes_returns_one_note_per_cause():
    too_few = Message("too_few", t"too few")
    no_overlap = Message("no_overlap", t"no overlap")
    skipped = [(pair, source, too_few) for pair in ("ab", "ac") for source in ("x", "y")]
    actual = merge_skip_notes([*skipped, ("bc", "x", no_overlap)], "compared")
    assert list(map(str, actual)) == [
        "Not compared (x and y): a and b; a and c. Too few.",
        "Not compared (x): b and c. No overlap.",
    ]
