"""Rendering of self-contained HTML pages from Jinja templates, with autoescaping and number formatting."""

import base64
import re
from collections.abc import Mapping
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup, escape

from bids_app import __version__
from bids_app.core.atlases import pack
from bids_app.core.formatting import format_p_value, join_with_and
from bids_app.report import display_names, glossary


def format_number(value: Any, spec: str = ".3g") -> str:
    """Format `value`, or return "n/a" if it is missing. `spec` is a Python format spec, or "p" for a p-value."""
    if pd.isna(value):
        return "n/a"
    return format_p_value(value) if spec == "p" else format(value, spec)


def format_probability(probability: float) -> str:
    """Format a predicted `probability` as a percentage, which is never displayed as 0% or 100%."""
    if probability < 0.005:
        return "<1%"
    if probability >= 0.995:
        return ">99%"
    return f"{probability:.0%}"


def format_integer_range(low: int, high: int) -> str:
    """Format an inclusive range as `2 to 4`, as `2` if `low` equals `high`, or as "n/a" if `low` is missing."""
    if pd.isna(low):
        return "n/a"
    return f"{low:d}" if low == high else f"{low:d} to {high:d}"


def _format_cell(row: Mapping[str, Any], column: str, spec: str) -> str:
    """Format the table cell for `row[column]`.

    `spec` is a spec of `format_number`; a pattern over several columns, such as `{d:.2f} ({ci_low:.2f} to
    {ci_high:.2f})`; or "span", for the range from a `column` named `NAME_low` to `NAME_high`. A p-value is displayed as
    a bound if `row` has a true `{column}_is_bound`.
    """
    if spec == "p" and pd.notna(row[column]):
        return format_p_value(row[column], is_bound=bool(row.get(f"{column}_is_bound")))
    if spec == "span":
        return format_integer_range(row[column], row[column.removesuffix("low") + "high"])
    if "{" not in spec or pd.isna(row[column]):
        return format_number(row[column], spec)
    return re.sub(r"\{(\w+):(.*?)\}", lambda field: format_number(row[field[1]], field[2]), spec)


def _to_data_uri(image: bytes) -> str:
    """Encode an SVG, PNG or WebP `image` as a data URI."""
    if image.startswith(b"<"):
        return "data:image/svg+xml," + quote(image, safe=" =:/;,.()-")
    media_subtype = "png" if image.startswith(b"\x89PNG") else "webp"
    return f"data:image/{media_subtype};base64,{base64.b64encode(image).decode()}"


def _mark_nowrap_suffix(text: str) -> Markup:
    """Keep a parenthesised suffix of `text` on one line, so that a narrow column wraps before an interval."""
    return Markup(re.sub(r"\([^()]*\)$", r'<span class="nowrap">\g<0></span>', str(escape(text))))


def _merge_mappings(*mappings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for mapping in mappings for key, value in mapping.items()}


def _define_statistics(*names: str) -> str:
    """Join the glossary's definitions of the statistics `names`, for a table's note."""
    return " ".join(glossary.STATISTIC_DEFINITIONS[name] for name in names)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("bids_app.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = (
        format_number,
        format_probability,
        format_integer_range,
        join_with_and,
        _format_cell,
        _to_data_uri,
        _mark_nowrap_suffix,
        _merge_mappings,
        *display_names.JINJA_FILTERS,
    )
    environment.filters |= {function.__name__.removeprefix("_"): function for function in filters}
    environment.globals["define_statistics"] = _define_statistics
    return environment


def _insert_caption_numbers(page: str, prefix: str = "") -> str:
    """Replace the placeholders `Figure #` and `Table #` in the captions and cross-references of `page`.

    Each number follows `prefix`. The patterns include HTML tags, so escaped user text cannot match them.
    """
    counters = {"Figure": count(1), "Table": count(1)}
    page = re.sub(r"<b>(Figure|Table) #", lambda match: f"<b>{match[1]} {prefix}{next(counters[match[1]])}", page)
    labels_by_anchor = dict(re.findall(r'id="([\w-]+)"><figcaption><b>(Table \d+)', page))
    return re.sub(r'(<a href="#([\w-]+)">)Table #', lambda match: match[1] + labels_by_anchor[match[2]], page)


@cache
def _load_template(template: str | Path) -> Template:
    """Return the shared template that is named `template`, or compile the file at that path."""
    if isinstance(template, Path):
        return _get_environment().from_string(template.read_text(encoding="utf-8"))
    return _get_environment().get_template(template)


def render_template(template: str | Path, **context: Any) -> str:
    """Render a page, and number its figures and tables.

    Parameters
    ----------
    template : str or Path
        The name of a file in `report/templates`, or the path of any other template.
    **context
        The template's variables. `version` and `sources` (the atlas credits) have defaults.
    """
    default_context = {"version": __version__, "sources": pack.load_atlas_sources()}
    return _insert_caption_numbers(_load_template(template).render(default_context | context))


def render_template_file(template: Path, **context: Any) -> Markup:
    """Render a fragment, whose captions the enclosing page numbers. `template` may import the shared macros."""
    return Markup(_load_template(template).render(context))


def render_numbered_fragment(template: str, prefix: str, **context: Any) -> Markup:
    """Render a fragment whose caption numbers start with `prefix`, so that replacing it does not renumber its page."""
    return Markup(_insert_caption_numbers(_load_template(template).render(context), prefix))
