"""The section of a participant's page on the change between visits, which the group level updates."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from markupsafe import Markup

from bids_app.core.atlases.regions import SIDES, split_side
from bids_app.core.measures import MEASURE_DEFINITIONS
from bids_app.report.captions import CaptionedImage
from bids_app.report.participant_page import format_atlas_table_title
from bids_app.report.rendering import render_numbered_fragment

_INTERVAL_HALF_WIDTH_SES = 1.96  # of a 95% interval


@dataclass(frozen=True)
class ChangeEstimate:
    """One region's change as a percentage of the reference volume. The limits are NaN without a standard error."""

    percent: float
    ci_low: float
    ci_high: float

    @classmethod
    def from_log_ratio(cls, log_ratio: float, standard_error: float) -> ChangeEstimate:
        half_width = _INTERVAL_HALF_WIDTH_SES * standard_error
        return cls(*100 * np.expm1([log_ratio, log_ratio - half_width, log_ratio + half_width]))

    @property
    def excludes_zero(self) -> bool:
        return self.ci_low > 0 or self.ci_high < 0

    @property
    def text(self) -> str:
        if np.isnan(self.percent):
            return "n/a"
        interval = "" if np.isnan(self.ci_low) else f" ({self.ci_low:+z.1f} to {self.ci_high:+z.1f})"
        return f"{self.percent:+z.1f}{interval}"


@dataclass(frozen=True, eq=False)
class ChangeSection:
    """The content of the section."""

    notes: list[str]
    images: Mapping[str, list[CaptionedImage[bytes]]]  # by session, for every measured session
    table: pd.DataFrame  # the change table
    volumes: pd.DataFrame  # the table of longitudinal volumes

    @property
    def reference_session(self) -> str:
        return self.table["reference_session"].iloc[0]

    @property
    def has_warning(self) -> bool:
        """Whether any visit has no change, or any value has a reason not to use it."""
        measured_rows = self.table.dropna(subset="value")
        return bool(measured_rows["reason"].notna().any()) or len(self.images) < self.table["session_id"].nunique()

    @property
    def has_standard_errors(self) -> bool:
        return bool(self.table["se"].notna().any())

    def build_rows(self, session_id: str) -> dict[str, list[ChangeEstimate | None]]:
        """Return each main region's change at `session_id`, as [bilateral, left, right]."""
        rows = self.table[(self.table["atlas"] == "parkscan") & (self.table["session_id"] == session_id)]
        estimates = {row.region: ChangeEstimate.from_log_ratio(row.value, row.se) for row in rows.itertuples()}
        return {
            region: [estimate, *(estimates.get(f"{region}_{side}") for side in SIDES)]
            for region, estimate in estimates.items()
            if not split_side(region)[1]
        }

    def build_volume_tables(self) -> dict[str, tuple[pd.DataFrame, dict[str, str]]]:
        """Return, by table title, each atlas's (region, session) volumes and the reasons for missing ones by region.

        A visit that has no volume at all is omitted, since the notes give its reason.
        """
        session_ids = self.volumes.dropna(subset="value")["session_id"].unique()
        tables = {}
        for atlas, rows in self.volumes[self.volumes["session_id"].isin(session_ids)].groupby("atlas", sort=False):
            volumes = rows.pivot(index="region", columns="session_id", values="value")
            reasons = rows[rows["value"].isna()].groupby("region")["reason"].last().dropna().to_dict()
            tables[format_atlas_table_title(str(atlas))] = volumes.loc[rows["region"].unique(), session_ids], reasons
        return tables


def render_change_fragment(change: ChangeSection) -> Markup:
    """Render `change` for a participant's page."""
    volume_format = MEASURE_DEFINITIONS["volume"].format_spec
    return render_numbered_fragment("change.html", "C", change=change, volume_format=volume_format)
