"""The table of the controls' values that the norms omit, and the note that names the extreme ones."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from bids_app.core.measures import BlockSpec
from bids_app.core.messages import Message
from bids_app.group.norms.fitting import FittedNorms, select_failed_values
from bids_app.report import display_names


def build_outlier_table(norms_by_block: Mapping[BlockSpec, FittedNorms]) -> pd.DataFrame:
    """Tabulate the outliers of every block, the most extreme first."""
    tables = []
    for spec, fitted_norms in norms_by_block.items():
        z_scores = fitted_norms.outlier_z_scores
        rows, columns = np.nonzero(z_scores.to_numpy())
        cells = {
            "features": spec.name,
            "feature": z_scores.columns[columns],
            "value": fitted_norms.values.loc[z_scores.index].to_numpy()[rows, columns],
            "z_score": z_scores.to_numpy()[rows, columns],
            "failed": select_failed_values(z_scores).to_numpy(int)[rows, columns],
        }
        tables.append(pd.DataFrame(cells, z_scores.index[rows]))
    return pd.concat(tables).sort_values("z_score", key=np.abs, ascending=False, kind="stable").reset_index()


def describe_failed_values(outliers: pd.DataFrame, blocks: display_names.BlockSpecsByName) -> list[Message]:
    """Return a note that names each participant with a failed value in `outliers`, and their most extreme measure."""
    worst_rows = outliers[outliers["failed"] == 1].drop_duplicates("participant_id")
    if worst_rows.empty:
        return []
    descriptions = [
        f"{row['participant_id']} ({row['phrase']}, z = {row['z_score']:+.1f})"
        for row in display_names.add_feature_labels(worst_rows, blocks).to_dict("records")
    ]
    return [
        Message(
            "norms_failed_control_values",
            t"Check these participants for a failed segmentation: {descriptions:list}. Their extreme values are left "
            t"out of the norms; see norms/outliers.tsv.",
        )
    ]
