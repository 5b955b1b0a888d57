"""The credits of the atlases that a run used."""

from bids_app.core.measures import BlockSpec
from bids_app.group.publishing import build_atlas_credits, collect_atlas_sources, list_cited_references


def test_any_t1w_measure_credits_suit():
    sources = collect_atlas_sources([BlockSpec("mrpi", "mrpi", ("index",))], ())
    assert "Nuclei" not in sources
    assert "SUIT: CC BY-NC 3.0" in sources["Infratentorial"]["licence"]
    assert "Diedrichsen et al. 2009, NeuroImage 46:39" in list_cited_references([build_atlas_credits(sources)])
