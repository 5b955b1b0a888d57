"""The options that locate the dataset and select its participants, sessions and scans."""

from dataclasses import dataclass
from pathlib import Path

from bids_app.core.options import BidsLabel, Options, declare_argument, declare_option


@dataclass(frozen=True, kw_only=True)
class SelectionOptions(Options):
    """The arguments and options that every level shares."""

    bids_dir: Path = declare_argument("the dataset; it is never written to")
    output_dir: Path = declare_argument("where results go, for every level")
    participant_label: tuple[BidsLabel, ...] = declare_option(
        (), "only these, with or without sub-", "L", ("--participant_label",)
    )
    session_label: tuple[BidsLabel, ...] = declare_option(
        (), "only these, with or without ses-", "S", ("--session-id",)
    )
    bids_filter_file: Path | None = declare_option(None, "JSON that narrows the scans, under the keys t1w and dwi", "F")
    skip_bids_validation: bool = declare_option(
        False,
        "accept file names that are not valid BIDS",
        aliases=("--skip_bids_validator", "--skip_bids_validation"),
    )
