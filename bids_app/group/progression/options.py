"""The options that select the biomarkers of a progression model."""

from dataclasses import dataclass
from typing import Literal

from bids_app.core.options import RunOptions, declare_option


@dataclass(frozen=True, kw_only=True)
class BiomarkerOptions(RunOptions):
    title = "group level: staging and subtypes"

    staging_features: str | None = declare_option(None, "default: the first set asked for, else the 19 volumes", "SET")
    biomarkers: tuple[str, ...] = declare_option((), "or all (default: those that differ from controls)", "NAME")
    biomarker_rule: Literal["lenient", "bonferroni"] = declare_option(
        "lenient", "how clearly a biomarker must differ from controls, unless it is named", implies={"biomarkers": []}
    )
