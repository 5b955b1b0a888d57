"""Parsing of participant and session ids as other programs write them, and their matching across tables."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from bids_app.core.formatting import format_index_label
from bids_app.core.messages import Message
from bids_app.dataset.layout import VisitId
from bids_app.dataset.tables.issues import ValidationIssue

FREESURFER_LONGITUDINAL_MARKER = ".long."  # FreeSurfer names a visit VISIT.long.TEMPLATE
_PARENT_DIRECTORIES = re.compile(r"^.*[/\\](?=sub-)", re.IGNORECASE)
# What can follow the participant label in a path that another program wrote as the id.
_PATH_SUFFIX = re.compile(
    r"([_/\\](ses|acq|ce|rec|run|dir|part|space|desc)-.*|[_/\\](T1w?|T2w|FLAIR|dwi|anat|synthseg)([_./\\].*)?"
    r"|\.nii(\.gz)?|\.mgz|[/\\]+)$",
    re.IGNORECASE,
)
_SESSION_ENTITY = re.compile(r"[_/\\]ses-([^_./\\]+)", re.IGNORECASE)
_UNPADDED_INTEGER = re.compile(r"0|[1-9][0-9]*")
_MIN_ROW_NUMBER_COUNT = 3  # fewer consecutive ids are no evidence of row numbers

# Indices in a `VisitId`.
_PARTICIPANT_LEVEL = 0
_SESSION_LEVEL = 1


def _extract_label(text: str, entity: str) -> str:
    """Remove from `text` the prefix of `entity`, and the zero decimals that a spreadsheet appends to an integer."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", re.sub(f"(?i)^{entity}[-_]", "", text))


def normalise_session_id(cell: str | None) -> str:
    """Return `cell` as a BIDS session id, or "" if it is empty. REDCap's ``month_12_arm_1`` is ``ses-month_12``."""
    return "ses-" + re.sub(r"_arm_\d+$", "", _extract_label(cell, "ses")) if cell else ""


def parse_visit_key(cell: str) -> VisitId:
    """Extract the participant and any session from `cell`: an id, a scan's path, or a FreeSurfer directory.

    >>> tuple(parse_visit_key("SUB-01_ses-2_T1w.nii.gz")), tuple(parse_visit_key("01_tp2.long.01/"))
    (('sub-01', 'ses-2'), ('sub-01', 'ses-tp2'))
    """
    name, _, template_name = _PARENT_DIRECTORIES.sub("", cell).rstrip("/").partition(FREESURFER_LONGITUDINAL_MARKER)
    session_label = match[1] if (match := _SESSION_ENTITY.search(name)) else None
    if template_name and not session_label:
        template_name = re.sub(r"[_.-]?(base|template)$", "", template_name)
        session_label = name.removeprefix(template_name).lstrip("_.-")
        name = template_name
    return VisitId("sub-" + _extract_label(_PATH_SUFFIX.sub("", name), "sub"), normalise_session_id(session_label))


def parse_row_numbers(labels: Collection[str]) -> set[int]:
    """Return `labels` as integers if all could be row numbers, which have no leading zeros; otherwise an empty set.

    >>> parse_row_numbers(["0", "1", "2"]), parse_row_numbers(["00", "01", "02"])
    ({0, 1, 2}, set())
    """
    return set(map(int, labels)) if all(map(_UNPADDED_INTEGER.fullmatch, labels)) else set()


def _has_row_number_ids(labels: set[str], reference_labels: set[str]) -> bool:
    """Return whether a table's participant `labels` count its rows, judged by the `reference_labels` of other sources.

    Both are without ``sub-``. Row numbers would be paired with the wrong participants' numeric labels.
    """
    numbers = parse_row_numbers(labels)
    numeric_labels = set(filter(str.isdecimal, reference_labels))
    reference_numbers = set(map(int, numeric_labels))
    if len(numbers) < _MIN_ROW_NUMBER_COUNT or numbers.isdisjoint(reference_numbers):
        return False
    if 0 in numbers - reference_numbers:
        # Real ids may include a participant 0 whom the other sources omit, but are then spelled as in those.
        return max(numbers) + 1 in reference_numbers or not parse_row_numbers(numeric_labels)
    is_row_count = numbers == set(range(1, len(reference_numbers) + 1))
    return is_row_count and numbers != reference_numbers


def _find_row_number_ids(sources: Sequence[Collection[VisitId]]) -> Iterator[ValidationIssue]:
    """Yield an issue for each of `sources` whose ids are row numbers, judged by the sources that precede it."""
    reference_labels: set[str] = set()
    for visits in sources:
        labels = {participant_id.removeprefix("sub-") for participant_id, _ in visits}
        if _has_row_number_ids(labels, reference_labels):
            min_id = min(labels, key=int)
            max_id = max(labels, key=int)
            message = Message(
                "row_number_ids",
                t"a table has the ids {min_id} to {max_id}, which look like row numbers: the dataset numbers its "
                t"participants differently, so rows would be assigned to the wrong participants. Give each row its "
                t"participant_id, spelled as in the dataset",
            )
            yield ValidationIssue(message)
        else:
            reference_labels |= labels


def _compute_match_key(identifier: str) -> tuple[str, ...]:
    """Return the words and numbers of `identifier`, without case, punctuation or leading zeros."""
    return tuple(token.lstrip("0") for token in re.findall(r"\d+|[^\W\d_]+", identifier.casefold()))


def _rank_spelling(identifier: str) -> tuple[int, bool]:
    """Rank `identifier` by its digit count, and then by whether the label after its prefix is valid in BIDS."""
    return sum(map(str.isdigit, identifier)), identifier.partition("-")[2].isalnum()


def _match_spellings(
    sources: Sequence[Collection[VisitId]], level: int
) -> tuple[dict[VisitId, VisitId], list[ValidationIssue]]:
    """Map each visit whose id at index `level` is spelled differently in `sources` to the canonical spelling."""
    match_keys = {
        identifier: _compute_match_key(identifier)
        for identifier in {visit[level] for visits in sources for visit in visits}
    }
    matches: dict[tuple, dict[int, set[VisitId]]] = defaultdict(lambda: defaultdict(set))
    for source_index, visits in enumerate(sources):
        for visit in visits:
            matches[visit[:level], match_keys[visit[level]]][source_index].add(visit)

    canonical_visits: dict[VisitId, VisitId] = {}
    issues = []
    for variants_by_source in matches.values():
        variants = list(dict.fromkeys(visit for visits in variants_by_source.values() for visit in sorted(visits)))
        max_variants_per_source = max(map(len, variants_by_source.values()))
        if len(variants) == max_variants_per_source:
            continue
        if max_variants_per_source > 1:  # in a source that has both 1 and 01 they differ, so only exact matches count
            ids = [format_index_label(visit) for visit in variants]
            message = Message(
                "ambiguous_id_match",
                t"{ids:and} could be paired in more than one way; spell each id identically in every table",
            )
            issues += [ValidationIssue(message, visit) for visit in variants]
        elif 0 in variants_by_source:
            canonical_visits |= dict.fromkeys(variants, variants[0])
        else:
            canonical_visits |= dict.fromkeys(variants, max(variants, key=lambda visit: _rank_spelling(visit[level])))
    return canonical_visits, issues


def resolve_canonical_ids(
    sources: Sequence[Collection[VisitId]],
) -> tuple[dict[VisitId, VisitId], list[ValidationIssue]]:
    """Choose one spelling for each visit in `sources`, wherever the match between the sources is unique.

    Parameters
    ----------
    sources : sequence of collections of VisitId
        The visits of each source. The first source is the scan directories, whose names cannot change, so its
        spellings take precedence. Otherwise the spelling with the most leading zeros does.

    Returns
    -------
    canonical_visits : dict
        The canonical key of every visit in `sources`.
    issues : list of ValidationIssue
        Ambiguous matches, and sources whose ids are row numbers.
    """
    participants = [{VisitId(participant_id) for participant_id, _ in visits} for visits in sources]
    canonical_participants, participant_issues = _match_spellings(participants, _PARTICIPANT_LEVEL)
    renamed_visits = {
        visit: VisitId(canonical_participants.get(VisitId(visit[0]), visit)[0], visit[1])
        for visits in sources
        for visit in visits
    }
    sessions = [{renamed_visits[visit] for visit in visits if visit[1]} for visits in sources]
    canonical_sessions, session_issues = _match_spellings(sessions, _SESSION_LEVEL)
    canonical_visits = {visit: canonical_sessions.get(renamed, renamed) for visit, renamed in renamed_visits.items()}
    return canonical_visits, [*_find_row_number_ids(sources), *participant_issues, *session_issues]
