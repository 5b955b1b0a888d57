"""Assembly of the group report."""

from bids_app.report import group_page


def test_select_figure_sources_links_to_images_over_size_limit():
    images = {"large": bytes(2_900_000), "small": bytes(200_000), "medium": bytes(900_000)}
    actual = group_page._select_figure_sources(images, {name: f"figures/{name}.svg" for name in images})
    assert actual == images | {"large": "figures/large.svg"}
