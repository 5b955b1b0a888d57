"""Parsing of a group report and its methods text, and checks of the invariants that every run satisfies."""

import html
import re

import pandas as pd

NUMBER_PATTERN = re.compile(r"(?<![\w.])[-+]?\d+(?:,\d{3})*(?:\.\d+)?%?")
CITATION_PATTERN = re.compile(r"\b([A-Z]\w+) ((?:19|20)\d\d)\b")
# Identifiers that appear in output files, and that a page must replace with display names.
INTERNAL_NAME_PATTERN = re.compile(
    r"\b(tiv|scp|mcp|anat|dwi|\w+_(left|right)|(gm|dti|fw|thickness)-(roi|pca)|staging-volumes)\b"
)


def extract_visible_text(markup):
    """Return the text of the HTML `markup`, without styles or scripts, and with whitespace collapsed."""
    markup = re.sub(r"</?(span|a)\b[^>]*>", "", markup)
    return " ".join(html.unescape(re.sub(r"<(style|script).*?</\1>|<[^>]*>", " ", markup, flags=re.DOTALL)).split())


def parse_report_table(page, anchor):
    """Return the rows of the table `anchor`, headings first, and the text of its caption, headings and note."""
    (figure,) = re.findall(rf'<figure class="table" id="{anchor}">(.*?)</figure>', page, flags=re.DOTALL)
    rows = re.findall(r"<tr>(.*?)</tr>", figure, flags=re.DOTALL)
    cells = [
        [extract_visible_text(cell) for cell in re.findall(r"<t[hd]\b.*?</t[hd]>", row, flags=re.DOTALL)]
        for row in rows
    ]
    return cells, extract_visible_text(re.sub(r"</thead>.*</table>|<b>.*?</b>", " ", figure, flags=re.DOTALL))


def parse_findings(page):
    """Return each finding's text, and the anchor of the table that it cites."""
    findings = re.findall(r'<p class="verdict finding \w+">(.*?) \(<a href="#([\w-]+)">Table \d+</a>\)</p>', page)
    assert len(findings) == page.count('class="verdict finding')
    return [(extract_visible_text(text), anchor) for text, anchor in findings]


def _extract_numbers(text):
    """Return the numbers in `text`, each with and without its sign, which a finding may express in words."""
    numbers = NUMBER_PATTERN.findall(text)
    return {*numbers, *(number.lstrip("+-") for number in numbers)}


def find_unsupported_findings(page):
    """List the findings whose numbers do not all appear in one row, for the same groups, of the cited table."""
    unsupported_clauses = []
    for text, anchor in parse_findings(page):
        (headings, *rows), surrounding_text = parse_report_table(page, anchor)
        group_column_indices = [index for index, heading in enumerate(headings) if heading in ("Pair", "Group")]
        rows = [row for row in rows if all(row[index] in text for index in group_column_indices)]
        for clause in text.split(", then "):  # each event of a sequence has its own row
            required_numbers = set(NUMBER_PATTERN.findall(clause)) - _extract_numbers(surrounding_text)
            if not any(required_numbers <= _extract_numbers(" ".join(row)) for row in rows):
                unsupported_clauses.append(clause)
    return unsupported_clauses


def validate_and_read_methods(analysis_directory):
    """Check the report and references in `analysis_directory`, and return the methods text."""
    page = (analysis_directory / "report.html").read_text()
    methods, _, references = (analysis_directory / "methods.txt").read_text().rpartition("References")
    assert find_unsupported_findings(page) == []
    assert not INTERNAL_NAME_PATTERN.search(extract_visible_text(page))
    listed_citations = [re.match(r"(\w+).*?((?:19|20)\d\d)", line).groups() for line in references.strip().splitlines()]
    assert sorted(listed_citations) == sorted(set(CITATION_PATTERN.findall(methods)))
    assert all(
        extract_visible_text(html.escape(paragraph)) in extract_visible_text(page)
        for paragraph in methods.split("\n\n")
    )
    return methods


def download_override_rows(page, path):
    """Save the decisions of the open review `page` to `path`, and return the file's rows as lists of strings."""
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as(path)
    return pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False).to_numpy().tolist()
