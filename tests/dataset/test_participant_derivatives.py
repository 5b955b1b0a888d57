"""Tables of the participant level's outputs."""

import pandas as pd

from bids_app.dataset import files
from bids_app.dataset.participant_derivatives import ParticipantDerivatives, describe_measure
from bids_app.dataset.status import ProcessingStatus


def test_scan_table_identifies_scanner_and_protocol_despite_spelling_and_rounding(tmp_path):
    metadata = [("SIEMENS", 3, 0.00298), ("Siemens ", "3", 0.002984), ("Siemens", 3.0, 0.003), ("Siemens", 1.5, 0.003)]
    statuses = {
        (f"sub-{index}", "", "anat"): ProcessingStatus(
            scanner={"Manufacturer": manufacturer, "MagneticFieldStrength": field_strength},
            protocol={"EchoTime": echo_time},
        )
        for index, (manufacturer, field_strength, echo_time) in enumerate(metadata)
    }
    scans = ParticipantDerivatives(tmp_path, statuses).build_scan_table()
    assert scans["scanner"].factorize()[0].tolist() == [0, 0, 0, 1]
    assert scans["protocol"].factorize()[0].tolist() == [0, 0, 0, 1]


def test_wide_table_describes_every_column_except_ids(tmp_path):
    measures = pd.DataFrame([{"atlas": "my_atlas", "region": "pons_left", "measure": "fa_t", "value": 0.5}])
    files.write_table(tmp_path / "stats.tsv", measures)
    statuses = {
        (participant_id, "", "dwi"): ProcessingStatus(
            protocol={"free_water": fit}, outputs={"desc-diffusion_stats.tsv": "stats.tsv"}
        )
        for participant_id, fit in (("sub-1", "one-shell"), ("sub-2", "two-shell"))
    }

    table, descriptions = ParticipantDerivatives(tmp_path, statuses).build_wide_table()

    assert list(table) == ["participant_id", "session_id", *descriptions]
    assert list(descriptions) == ["free_water_fit", "my_atlas_pons_left_fa_t"]
    assert descriptions["my_atlas_pons_left_fa_t"] == describe_measure("fa_t", "pons left (my_atlas)")
