"""The figures of the staging analysis."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
from matplotlib.colors import to_hex

from bids_app.dataset.tables.rows import build_visit_index
from bids_app.group.analyses.stage.figures import plot_biomarker_mixtures
from bids_app.report.canvas import GREEN, assign_group_colours
from bids_app.staging.model import BiomarkerSample, EventSequenceModel


def test_plot_biomarker_mixtures_draws_unstaged_patients_with_their_group(rng):
    values = rng.uniform(-1, 1, (40, 3)) + np.repeat([0, 8], 20)[:, None]
    values[30:, 1:] = np.nan  # the last ten patients have too few biomarkers for a stage
    sample = BiomarkerSample(values, np.empty((40, 0)), np.arange(40) >= 20)
    model = EventSequenceModel.fit(sample, rng)
    visits = build_visit_index([(f"sub-{number}", "") for number in range(40)])
    stages = pd.DataFrame({"group": ["control"] * 20 + ["PSP"] * 20}, visits)
    staging = SimpleNamespace(
        group="PSP",
        control="control",
        model=model,
        adjusted_biomarkers=pd.DataFrame(model.scaler.transform(sample), visits),
        visits=stages[:30],
        tables={"stages": stages.reset_index()},
        events={"label": list("abc")},
    )

    figure = plot_biomarker_mixtures(staging, assign_group_colours(["control", "PD", "PSP"]))

    for panel in figure.axes:
        control_histogram, patient_histogram = panel.patches
        control_densities, bin_edges, _ = control_histogram.get_data()
        assert not control_densities[bin_edges[:-1] > 4].any()
        assert to_hex(patient_histogram.get_facecolor()) == GREEN
