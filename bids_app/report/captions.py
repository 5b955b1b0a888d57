"""Pairing of a scan's QC images with their captions."""

from collections.abc import Mapping
from dataclasses import dataclass

ORIENTATION_CAPTION = "The person's left is on the left."


@dataclass(frozen=True)
class FigureCaption:
    """The title of a QC image, and the text that says what to check in it."""

    title: str
    text: str
    row_description: str = ""  # precedes `text` for a figure with no base image, which has no row titles either


@dataclass(frozen=True)
class CaptionedImage[Source]:
    """A QC image with its caption. `Source` is `bytes` for an embedded image and `str` for a URL."""

    title: str
    caption: str
    overlay_image: Source
    base_image: Source | None  # the same slices without overlays


def build_captioned_images[Source](
    sources: Mapping[str, Source], captions: Mapping[str, FigureCaption]
) -> list[CaptionedImage[Source]]:
    """Return the figures in `sources` in the order of `captions`, each with its base image if it has one.

    Both mappings are keyed by the end of a figure's file name, such as `overlays_T1w`. The key of its base image is
    `overlaysbare_T1w`.
    """
    images = []
    for name, caption in captions.items():
        if name in sources:
            base_image = sources.get(name.replace("_", "bare_"))
            text = ("" if base_image else caption.row_description) + caption.text
            images.append(CaptionedImage(caption.title, text, sources[name], base_image))
    return images
