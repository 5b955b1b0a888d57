"""The SVG geometry of a centile chart with one participant's value.

A scored visit has up to sixteen charts, and plotting them with matplotlib would take far longer than the scoring.
"""

from dataclasses import dataclass
from textwrap import wrap

import numpy as np
from matplotlib.ticker import MaxNLocator

from bids_app.group.norms.centiles import CentileChartPoint
from bids_app.group.norms.reference_ranges import build_feature_labels
from bids_app.report import display_names
from bids_app.stats.norms.distribution import ABNORMAL_Z_THRESHOLD

# The edges of the plot area, within the 270 by 234 viewBox of centile_chart.html.
_LEFT = 56
_RIGHT = 258
_TOP = 66
_BOTTOM = 200
_TITLE_LINE_CHARS = 34
_MARGIN_FRACTION = 0.08  # of the range of values, added above and below it

type AxisTick = tuple[str, float]  # label and SVG coordinate


def _to_svg_coordinate(value: float, data_range: tuple[float, float], svg_range: tuple[float, float]) -> float:
    return round(float(np.interp(value, data_range, svg_range)), 1)


def _compute_ticks(data_range: tuple[float, float], svg_range: tuple[float, float]) -> list[AxisTick]:
    low, high = data_range
    values = [value for value in MaxNLocator(6, steps=[1, 2, 5]).tick_values(low, high) if low <= value <= high]
    return [(f"{value:z,.7g}", _to_svg_coordinate(value, data_range, svg_range)) for value in values]


def _format_centile(centile: float) -> str:
    if 0.1 <= centile <= 99.9:
        return f"centile {centile:.0f}" if 1 <= centile <= 99 else f"centile {centile:.1f}"
    return "under centile 0.1" if centile < 50 else "over centile 99.9"


@dataclass(frozen=True)
class CentileChartGeometry:
    """The text and shapes that centile_chart.html draws. `bands`, `median` and `frame` are SVG `points` attributes."""

    label: str
    title_lines: list[str]  # `label`, wrapped
    score_text: str
    is_abnormal: bool
    bands: list[str]  # polygons of the central 95% and 50%
    median: str
    marker_position: tuple[float, float]
    x_ticks: list[AxisTick]
    y_ticks: list[AxisTick]
    frame: str = f"{_LEFT},{_TOP} {_LEFT},{_BOTTOM} {_RIGHT},{_BOTTOM}"

    @classmethod
    def from_point(cls, point: CentileChartPoint) -> CentileChartGeometry:
        """Lay out the chart of `point`, with a y axis that covers both the curves and the value."""
        ages = point.chart.ages
        curves = point.chart.curves
        low = min(curves.min(), point.value)
        high = max(curves.max(), point.value)
        margin = _MARGIN_FRACTION * (high - low)
        value_range = (low - margin, high + margin)
        curve_x = np.linspace(_LEFT, _RIGHT, curves.shape[1])
        lowest, lower, median, upper, highest = (
            [f"{x:.1f},{y:.1f}" for x, y in zip(curve_x, curve_y, strict=True)]
            for curve_y in np.interp(curves, value_range, (_BOTTOM, _TOP))
        )
        marker_x = curve_x.mean() if ages is None else np.interp(point.age, ages, curve_x)
        label, _, _ = build_feature_labels(point.spec, point.chart.label)
        title = display_names.to_upper_first(label) if point.spec.modality else label  # a user's column keeps its case
        return cls(
            label=label,
            title_lines=wrap(title, _TITLE_LINE_CHARS, max_lines=3, placeholder="…"),
            score_text=f"z = {point.z_score:+z.1f}, {_format_centile(point.centile)}",
            is_abnormal=abs(point.z_score) > ABNORMAL_Z_THRESHOLD,
            bands=[" ".join(lowest + highest[::-1]), " ".join(lower + upper[::-1])],
            median=" ".join(median),
            marker_position=(round(float(marker_x), 1), _to_svg_coordinate(point.value, value_range, (_BOTTOM, _TOP))),
            x_ticks=[] if ages is None else _compute_ticks((ages[0], ages[-1]), (_LEFT, _RIGHT)),
            y_ticks=_compute_ticks(value_range, (_BOTTOM, _TOP)),
        )
