"""The group report, assembled from the sections, findings and figures of the analyses."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from bids_app.core.formatting import format_p_expression
from bids_app.report.display_names import format_comparison
from bids_app.report.rendering import render_template, render_template_file

if TYPE_CHECKING:  # the predict level imports this module, and draws no figure
    from matplotlib.figure import Figure

# A picklable job that plots a figure in a worker. It returns None if there is nothing to plot.
type FigureFactory = Callable[[], Figure | None]
type FindingStyle = Literal["good", "warn", "neutral"]  # a positive result, a caveat, a null result
type GroupPair = tuple[str, str]

_MAX_EMBEDDED_BYTES = 3_000_000  # per page; base64 adds a third, and email attachments are often limited to 5 MB


@dataclass(frozen=True)
class Finding:
    """One result of an analysis. Every number in its text appears in one row of the table that it cites."""

    summary: str  # a short, self-contained sentence
    detail: str = ""
    style: FindingStyle = "neutral"
    table_anchor: str | None = None  # the HTML id of the cited table
    is_featured: bool = False  # whether `summary` is repeated at the top of the report

    @property
    def text(self) -> str:
        return f"{self.summary} {self.detail}".strip()


@dataclass(frozen=True)
class PairSummary:
    """One analysis's contribution to the row of a group pair in the report's summary table."""

    conclusion: str
    style: FindingStyle
    column_values: Mapping[str, str]  # by column heading
    statistics: Sequence[str] = ()  # glossary keys of the statistics in `column_values`
    is_decisive: bool = False  # whether `conclusion` takes precedence over those of other analyses
    caveat: str = ""  # qualifies `conclusion`


@dataclass(frozen=True, eq=False)
class ReportSection:
    """A section of the group report.

    `template` is rendered with `context`, `figures`, and the `shared_context` of `render_group_report`.
    """

    anchor: str
    title: str
    template: Path
    context: Mapping[str, Any]
    description: str = ""  # what the analysis does; displayed before its findings


@dataclass(frozen=True, eq=False)
class _PairTable:
    headings: list[str]
    rows: list[tuple[str, PairSummary, dict[str, str]]]  # pair label, deciding summary, cells by heading
    statistics: list[str]


def build_difference_summary(
    is_significant: bool, column_values: Mapping[str, str], statistics: Sequence[str] = ()
) -> PairSummary:
    """Return the `PairSummary` of an analysis that tests for differences between two groups."""
    if is_significant:
        return PairSummary("Differ", "good", column_values, statistics)
    return PairSummary("No difference shown", "neutral", column_values, statistics)


def build_count_finding(
    subject: str, top_row: pd.Series, verb: str, effect_size: str, detail: str, table_anchor: str, is_featured: bool
) -> Finding:
    """Report how many measures in a family of tests are significant.

    Parameters
    ----------
    subject : str
        The start of the sentence, such as the name of a group pair.
    top_row : Series
        The most significant measure's `phrase` and `q_value`, with the family's counts `found` and `tested`.
    verb : str
        In the plural, such as "differ".
    effect_size, detail : str
        Clauses about the measure of `top_row`.
    table_anchor, is_featured
        As in `Finding`. A null result is never featured.
    """
    significant_count = top_row["found"]
    test_count = top_row["tested"]
    if not significant_count:
        min_q_text = format_p_expression(top_row["q_value"], "q")
        summary = f"{subject}: no measure of {test_count:,} {verb}s after correction ({min_q_text} at best)."
        return Finding(summary, table_anchor=table_anchor)
    conjugated_verb = f"{verb}s" if significant_count == 1 else verb
    summary = (
        f"{subject}: {significant_count:,} of {test_count:,} measures {conjugated_verb}, "
        f"most clearly {top_row['phrase']}, {effect_size}."
    )
    return Finding(summary, f"For that measure, {detail}.", "good", table_anchor, is_featured)


def _select_figure_sources(images: Mapping[str, bytes], paths: Mapping[str, str]) -> dict[str, bytes | str]:
    """Return the smallest `images` that together fit in `_MAX_EMBEDDED_BYTES`, and the `paths` of the others."""
    sources = dict[str, bytes | str](paths)
    total_bytes = 0
    for name, image in sorted(images.items(), key=lambda item: len(item[1])):
        total_bytes += len(image)
        if total_bytes <= _MAX_EMBEDDED_BYTES:
            sources[name] = image
    return sources


def _build_pair_table(analyses: Iterable[Mapping[GroupPair, PairSummary]]) -> _PairTable:
    """Merge the summaries of `analyses` into one row per pair.

    A row's conclusion comes from a decisive summary if there is one, and otherwise from any that shows a difference.
    """
    summaries_by_pair: dict[GroupPair, list[PairSummary]] = {}
    for analysis in analyses:
        for pair, summary in analysis.items():
            summaries_by_pair.setdefault(pair, []).append(summary)
    rows = [
        (
            format_comparison(*pair),
            max(summaries, key=lambda summary: (summary.is_decisive, summary.style == "good")),
            {heading: cell for summary in summaries for heading, cell in summary.column_values.items()},
        )
        for pair, summaries in summaries_by_pair.items()
    ]
    all_summaries = [summary for summaries in summaries_by_pair.values() for summary in summaries]
    all_summaries.sort(key=lambda summary: not summary.is_decisive)
    headings = dict.fromkeys(heading for summary in all_summaries for heading in summary.column_values)
    statistics = dict.fromkeys(name for summary in all_summaries for name in summary.statistics)
    return _PairTable(list(headings), rows, list(statistics))


def render_group_report(
    sections: Sequence[tuple[ReportSection, Sequence[Finding]]],
    pairs: Iterable[Mapping[GroupPair, PairSummary]],
    images: Mapping[str, bytes],
    paths: Mapping[str, str],
    shared_context: Mapping[str, Any],
    **page_context: Any,
) -> str:
    """Return the HTML of `report.html`.

    Parameters
    ----------
    sections : sequence of (ReportSection, sequence of Finding)
        In display order.
    pairs : iterable of mappings
        Each analysis's contributions to the summary table.
    images, paths : mapping
        By figure name, the encoded image and the relative URL of its file.
    shared_context : mapping
        Variables for `group.html` and for every section's template.
    **page_context
        Variables for `group.html` alone.
    """
    figures = _select_figure_sources(images, paths)
    rendered_sections = []
    for section, findings in sections:
        body = render_template_file(section.template, figures=figures, **shared_context, **section.context)
        rendered_sections.append((section, findings, body))
    return render_template(
        "group.html", sections=rendered_sections, pairs=_build_pair_table(pairs), **shared_context, **page_context
    )
