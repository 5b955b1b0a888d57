"""A simulated imaging study, written as a BIDS dataset together with its ground truth."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd

from bids_app.dataset import files
from bids_app.dataset.layout import SIMULATED_DATASET_NAME
from bids_app.participant.dwi.timeseries import TRANSFORM_COLUMNS
from bids_app.simulate.anatomy import SimulatedHead
from bids_app.simulate.disease import DISORDERS, SimulatedParticipant, draw_participant
from bids_app.simulate.raw_dataset import write_raw_dataset_description, write_raw_dwi, write_raw_t1w
from bids_app.simulate.scanner import (
    DwiProtocol,
    draw_random_walk_poses,
    simulate_dwi,
    simulate_eddy_currents,
    simulate_t1w,
)

GROUND_TRUTH_DIRECTORY = Path("sourcedata", "truth")  # BIDS Apps ignore sourcedata
_EDDY_STRENGTH = 0.01
_FOLLOW_UP_INDICES = {"PSP": (0, 2, 3, 4, 6), "control": (1, 3, 4)}  # index within the group, modulo 8
_DEFAULT_PROTOCOL = DwiProtocol()


def _draw_participants(
    group_sizes: dict[str, int], seed: int, prefix: str, follow_up: bool
) -> dict[str, SimulatedParticipant]:
    """Draw the participants in sets that have one from each group, matched for age and sex."""
    participants: dict[str, SimulatedParticipant] = {}
    for index in range(max(group_sizes.values())):
        rng = np.random.default_rng([seed, index, *prefix.encode()])
        for group in rng.permutation(list(group_sizes)).tolist():
            if index >= group_sizes[group]:
                continue
            age = 56 + 22 * (index + 0.5) / group_sizes[group] + rng.normal(0, 1)
            sex = "FMMF"[index % 4]
            years = (0, 1) if follow_up and index % 8 in _FOLLOW_UP_INDICES.get(group, ()) else (0,)
            participants[f"sub-{prefix}{len(participants) + 1:03}"] = draw_participant(group, age, sex, rng, years)
    return participants


def create_cohort(
    bids_directory: Path, group_sizes: int | dict[str, int], seed: int, prefix: str = "", follow_up: bool = True
) -> dict[str, SimulatedParticipant]:
    """Draw a cohort, and write its tables and ground truth. `simulate_participant_scans` writes the images.

    Parameters
    ----------
    bids_directory : Path
    group_sizes : int or dict
        Number of participants in every group of `DISORDERS`, or in each named group.
    seed : int
    prefix : str
        Start of every participant's label. It is also part of the seed.
    follow_up : bool
        Whether five in eight participants with PSP, and three in eight controls, have a second T1w after a year.

    Returns
    -------
    dict
        The participants, by participant ID.
    """
    group_sizes = dict.fromkeys(DISORDERS, group_sizes) if isinstance(group_sizes, int) else group_sizes
    participants = _draw_participants(group_sizes, seed, prefix, follow_up)

    write_raw_dataset_description(bids_directory, SIMULATED_DATASET_NAME)
    participant_rows = [
        (participant_id, participant.visits[0].group, participant.visits[0].age, participant.sex)
        for participant_id, participant in participants.items()
    ]
    table = pd.DataFrame(participant_rows, columns=["participant_id", "group", "age", "sex"])
    files.write_table(bids_directory / "participants.tsv", table, {"group": {"Description": "Simulated diagnosis"}})
    for participant_id, participant in participants.items():
        session_rows = [
            (f"ses-{number}", visit.age, visit.rating) for number, visit in enumerate(participant.visits, 1)
        ]
        files.write_table(
            bids_directory / participant_id / f"{participant_id}_sessions.tsv",
            pd.DataFrame(session_rows, columns=["session_id", "age", "rating"]),
        )
        files.write_json(bids_directory / GROUND_TRUTH_DIRECTORY / f"{participant_id}.json", asdict(participant))
    files.write_json(
        bids_directory / "sessions.json",
        {"age": {"Units": "year"}, "rating": {"Description": "Simulated clinical score"}},
    )
    return participants


def simulate_participant_scans(
    cohort_item: tuple[str, SimulatedParticipant],
    bids_directory: Path,
    seed: int,
    protocol: DwiProtocol = _DEFAULT_PROTOCOL,
) -> None:
    """Write a T1w for each visit, a diffusion series for the first, and the true volumes, rates and motion.

    `cohort_item` is an item of the result of `create_cohort`: a participant ID and its participant.
    """
    participant_id, participant = cohort_item
    participant_seed = [seed, *participant_id.encode()]
    rng = np.random.default_rng([*participant_seed, 100])
    heads = [
        SimulatedHead.from_participant(participant, visit_index, participant_seed)
        for visit_index in range(len(participant.visits))
    ]
    for number, head in enumerate(heads, 1):
        write_raw_t1w(
            bids_directory / participant_id / f"ses-{number}/anat/{participant_id}_ses-{number}_T1w.nii.gz",
            simulate_t1w(head, rng, snr=min(1.2 * protocol.snr, 30)),
        )
    truth_directory = bids_directory / GROUND_TRUTH_DIRECTORY
    volumes = [head.compute_region_volumes(participant.yearly_change) for head in heads]
    files.write_json(truth_directory / f"{participant_id}_volumes.json", volumes[0])
    if len(heads) > 1:
        years = participant.visits[-1].age - participant.visits[0].age
        rates = {region: (volumes[-1][region] / baseline) ** (1 / years) - 1 for region, baseline in volumes[0].items()}
        files.write_json(truth_directory / f"{participant_id}_rates.json", rates)

    gradients = protocol.draw_gradients(np.random.default_rng(seed))
    poses = draw_random_walk_poses(rng, len(gradients), participant.motion_mm)
    series = simulate_dwi(heads[0], protocol, gradients, poses, rng, _EDDY_STRENGTH)
    write_raw_dwi(bids_directory / participant_id / f"ses-1/dwi/{participant_id}_ses-1_dwi.nii.gz", series)
    transforms = (simulate_eddy_currents(gradients, _EDDY_STRENGTH) @ poses)[:, :3].reshape(-1, 12)
    files.write_table(
        truth_directory / f"{participant_id}_motion.tsv", pd.DataFrame(transforms, columns=TRANSFORM_COLUMNS)
    )
