"""Atlas labels: the Neuromorphometrics ids that the methods use, and the display colours of label images.

Pairs of ids are (right, left), as in that atlas.
"""

import colorsys
from collections.abc import Iterable

CSF = 46
THIRD_VENTRICLE = 4
FOURTH_VENTRICLE = 11
LATERAL_VENTRICLES = (51, 52)
VENTRICLES = (THIRD_VENTRICLE, FOURTH_VENTRICLE, 49, 50, *LATERAL_VENTRICLES)
BRAINSTEM = 35
CEREBRAL_WHITE = (44, 45)
VENTRAL_DC = (61, 62)
FIRST_CORTICAL_LABEL = 100
CEREBELLAR_CORTEX = (38, 39)
CEREBELLAR_WHITE = (40, 41)
ACCUMBENS = (23, 30)
AMYGDALA = (31, 32)
CAUDATE = (36, 37)
HIPPOCAMPUS = (47, 48)
PALLIDUM = (55, 56)
PUTAMEN = (57, 58)
THALAMUS = (59, 60)
BASAL_FOREBRAIN = (76, 75)
CENTRAL_GREY = (*ACCUMBENS, *CAUDATE, *PALLIDUM, *PUTAMEN, *THALAMUS, *VENTRAL_DC)
DEEP_GREY = (*CENTRAL_GREY, *AMYGDALA, *HIPPOCAMPUS, *BASAL_FOREBRAIN)
VERMIS = (71, 72, 73)

_HUE_STEP = 0.618034  # the golden ratio less 1, which keeps consecutive hues far apart


def assign_label_colours(names: Iterable[str]) -> list[str]:
    """Return a colour for each of `names`, as #rrggbb. A region's two sides share a hue, and the right is darker."""
    hue_indices: dict[str, int] = {}
    colours = []
    for name in names:
        hue_index = hue_indices.setdefault(name.removesuffix("_left").removesuffix("_right"), len(hue_indices))
        saturation = (0.9, 0.5, 0.7)[hue_index % 3]
        value = 0.75 if name.endswith("_right") else 1
        channels = colorsys.hsv_to_rgb(hue_index * _HUE_STEP % 1, saturation, value)
        colours.append("#" + bytes(round(255 * channel) for channel in channels).hex())
    return colours
