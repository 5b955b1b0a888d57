import numpy as np

from bids_app.learn.search import HyperparameterGrid


def test_rbf_grid_has_papers_widths_and_c_values():
    grid = HyperparameterGrid.from_names("fisher", "rbf")
    assert np.log2(grid.kernel_widths).tolist() == list(range(-8, 3))
    assert np.log2(grid.c_values).tolist() == list(range(-4, 5))
