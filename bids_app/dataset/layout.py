"""The visits and scans of a BIDS dataset, indexed with pybids."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from bids_app.core.errors import EmptySelectionError, MissingInputError, NotBidsError, ParkscanError, UsageError
from bids_app.core.formatting import join_with_and
from bids_app.core.measures import MODALITY_DEFINITIONS
from bids_app.dataset.files import read_json
from bids_app.dataset.options import SelectionOptions
from bids_app.dataset.query import ScanQuery

if TYPE_CHECKING:
    from bids import BIDSLayout

log = logging.getLogger(__name__)

SIMULATED_DATASET_NAME = "Simulated parkscan cohort"  # the demos of every release have written this name
_NIFTI_EXTENSIONS = [".nii", ".nii.gz"]
_COMPANION_EXTENSIONS = [".json", ".bval", ".bvec"]
# The values of a `ce` entity, or of a sidecar's contrast fields, that mean that no contrast agent was given.
_NO_CONTRAST_VALUES = frozenset(
    {"", "none", "no", "n/a", "na", "false", "0", "pre", "precontrast", "plain", "native", "unenhanced"}
)


def parse_entities(path: Path) -> dict[str, str]:
    """Return the BIDS entities in the file name of `path`, in their order and with their short keys.

    Examples
    --------
    >>> parse_entities(Path("sub-01_acq-fast_T1w.nii.gz"))
    {'sub': '01', 'acq': 'fast'}
    """
    return dict(re.findall(r"(?:^|_)([a-zA-Z]+)-([^_.]+)", path.name))


def join_entities(entities: dict[str, str]) -> str:
    """Format `entities` as in a BIDS file name, such as `sub-01_acq-fast`."""
    return "_".join(f"{key}-{value}" for key, value in entities.items())


def _parse_suffix(path: Path) -> str:
    return path.name.split(".")[0].rsplit("_")[-1]


@dataclass(frozen=True)
class BidsScan:
    """A NIfTI image, and the files that apply to it by the BIDS inheritance principle."""

    path: Path
    companion_paths: tuple[Path, ...] = ()  # sidecars and gradient files, with the most specific last

    @property
    def suffix(self) -> str:
        return _parse_suffix(self.path)

    @property
    def file_paths(self) -> tuple[Path, ...]:
        return (self.path, *self.companion_paths)

    def find_companion(self, extension: str) -> Path | None:
        """Return the most specific companion file with `extension`, such as `.bval`, if there is any."""
        return next((path for path in reversed(self.companion_paths) if path.suffix == extension), None)

    def read_metadata(self) -> dict[str, Any]:
        """Read and merge the JSON sidecars. A more specific one takes precedence."""
        sidecars = (read_json(path) for path in self.companion_paths if path.suffix == ".json")
        return {key: value for sidecar in sidecars for key, value in sidecar.items()}


class VisitId(NamedTuple):
    """The id of a visit. It equals, and hashes as, the plain tuple that an index of visits holds.

    Its `repr` differs from that tuple's, so convert it with `tuple` before deriving a seed or a digest from it.
    """

    participant: str  # with sub-
    session: str = ""  # with ses-, or empty

    @classmethod
    def from_entities(cls, entities: Mapping[str, str]) -> VisitId:
        """Return the visit of a file with `entities`, which must include `sub`."""
        return cls(f"sub-{entities['sub']}", f"ses-{entities['ses']}" if "ses" in entities else "")

    def __str__(self) -> str:
        return "_".join(filter(None, (self.participant, self.session)))

    @property
    def relative_directory(self) -> Path:
        return Path(self.participant, self.session)


@dataclass(frozen=True)
class BidsVisit:
    """The scans of one participant in one session."""

    id: VisitId
    scans_by_query: Mapping[ScanQuery, tuple[BidsScan, ...]]

    def get_scans(self, query: ScanQuery) -> tuple[BidsScan, ...]:
        """Return the visit's scans that match `query`; none if that query was not run."""
        return self.scans_by_query.get(query, ())


def _index_dataset(selection: SelectionOptions) -> BIDSLayout:
    """Index the files of the participants in `selection`, without reading any sidecar."""
    from bids import BIDSLayout, BIDSLayoutIndexer
    from bids.exceptions import BIDSValidationError

    bids_dir = selection.bids_dir
    if not bids_dir.is_dir():
        raise MissingInputError(f"the BIDS directory {bids_dir} does not exist")
    ignored_patterns = [re.compile(r"/\."), re.compile(r"^/(code|derivatives|models|sourcedata|stimuli)(/|$)")]
    if selection.participant_label:
        # Skip other participants' directories, so that a job's start-up time is independent of the dataset's size.
        lookaheads = "".join(f"(?!{re.escape(label)}(/|$))" for label in selection.participant_label)
        ignored_patterns.append(re.compile(f"^/sub-{lookaheads}"))
    validate = not selection.skip_bids_validation
    try:
        indexer = BIDSLayoutIndexer(validate=validate, ignore=ignored_patterns, index_metadata=False)
        return BIDSLayout(bids_dir, validate=validate, indexer=indexer)
    except BIDSValidationError as error:
        cause = str(error).split("\n")[0].split(" Every valid")[0]  # pybids appends general advice and an example
        raise NotBidsError(
            f"{bids_dir} is not valid BIDS: {cause} (--skip-bids-validation skips this check)"
        ) from error


def _select_companions(image_path: Path, companions_by_directory: Mapping[Path, list[Path]]) -> tuple[Path, ...]:
    """Return the files in `companions_by_directory` that `image_path` inherits, with the most specific last."""
    entities = parse_entities(image_path).items()
    suffix = _parse_suffix(image_path)
    companion_paths = []
    for directory in reversed(image_path.parents):
        inherited_paths = [
            path
            for path in companions_by_directory.get(directory, [])
            if _parse_suffix(path) == suffix and parse_entities(path).items() <= entities
        ]
        companion_paths += sorted(inherited_paths, key=lambda path: (len(parse_entities(path)), path.name))
    return tuple(companion_paths)


def _convert_filter_value(value: Any) -> Any:
    """Convert `value` from a filter file to pybids' form: null requires an absent entity, and `*` a present one."""
    from bids.layout import Query

    if isinstance(value, list):
        return [_convert_filter_value(item) for item in value]
    if value is None:
        return Query.NONE
    return Query.ANY if value == "*" else value


def _read_filter_file(path: Path, entity_names: set[str]) -> dict[str, dict[str, Any]]:
    """Read the `--bids-filter-file` at `path` as keyword arguments of `BIDSLayout.get`, by `ScanQuery.filter_key`.

    Keys that belong to no modality are ignored. An entity that is not in `entity_names` raises `UsageError`.
    """
    content = {key.lower(): value for key, value in read_json(path).items()}
    keys = (ScanQuery.from_definition(definition).filter_key for definition in MODALITY_DEFINITIONS.values())
    filters = {}
    for key in filter(None, keys):
        criteria = content.get(key) or {}
        if not isinstance(criteria, dict) or criteria.keys() - entity_names:
            raise UsageError(
                f"{path}: under '{key}' expected BIDS entities by their full names, such as session, acquisition, "
                f"direction or run, but found {criteria}"
            )
        filters[key] = {name: _convert_filter_value(value) for name, value in criteria.items() if name != "datatype"}
    return filters


def _run_queries(layout: BIDSLayout, selection: SelectionOptions, queries: Collection[ScanQuery]) -> list[BidsVisit]:
    """Return the sorted visits in `layout` and `selection` that have a scan matching one of the distinct `queries`."""
    companions_by_directory = defaultdict(list)
    for path in map(Path, layout.get(extension=_COMPANION_EXTENSIONS, return_type="filename")):
        companions_by_directory[path.parent].append(path)
    filter_path = selection.bids_filter_file
    filters = _read_filter_file(filter_path, set(layout.config["bids"].entities)) if filter_path else {}

    scans_by_visit: dict[VisitId, dict[ScanQuery, tuple[BidsScan, ...]]] = defaultdict(dict)
    for query in queries:
        criteria = {"extension": _NIFTI_EXTENSIONS, "suffix": list(query.suffixes)}
        criteria |= filters.get(query.filter_key or "", {})
        for path in map(Path, layout.get(**criteria, return_type="filename")):
            entities = parse_entities(path)
            is_selected = not selection.session_label or entities.get("ses") in selection.session_label
            # pybids reads the datatype from the whole path, which is wrong for a dataset under a directory `dwi`.
            is_match = path.parent.name in query.datatypes and entities.get("part", "mag") == "mag"
            if is_selected and is_match and "sub" in entities:
                scans = scans_by_visit[VisitId.from_entities(entities)]
                scan = BidsScan(path, _select_companions(path, companions_by_directory))
                scans[query] = (*scans.get(query, ()), scan)
    return [BidsVisit(visit_id, scans) for visit_id, scans in sorted(scans_by_visit.items())]


def _log_unindexed_images(layout: BIDSLayout, participant_labels: Collection[str]) -> None:
    """Log a warning for each image of `participant_labels` that has a measured suffix, but that `layout` rejected."""
    measured_suffixes = {definition.suffix.lower() for definition in MODALITY_DEFINITIONS.values()}
    indexed_paths = set(layout.get(return_type="filename"))
    for label in participant_labels or ["*"]:
        for path in sorted(Path(layout.root).glob(f"sub-{label}/**/[!.]*.nii*")):
            if _parse_suffix(path).lower() in measured_suffixes and str(path) not in indexed_paths:
                log.warning("%s is left out: its name or directory is not valid BIDS", path.relative_to(layout.root))


def require_labels(entity: str, labels: tuple[str, ...], available_ids: set[str], directory: Path) -> None:
    """Raise `EmptySelectionError` unless `available_ids`, from `directory`, has `<entity>-<label>` for all `labels`."""
    if missing_ids := [f"{entity}-{label}" for label in labels if f"{entity}-{label}" not in available_ids]:
        raise EmptySelectionError(f"nothing was found for {', '.join(missing_ids)} in {directory}")


def find_visits(
    selection: SelectionOptions, queries: Collection[ScanQuery], auxiliary_queries: Collection[ScanQuery] = ()
) -> list[BidsVisit]:
    """Return the sorted visits in `selection` that have a scan matching one of `queries`.

    Each visit also holds its scans that match `auxiliary_queries`.

    Raises
    ------
    MissingInputError
        If `selection.bids_dir` does not exist.
    NotBidsError
        If pybids rejects the dataset.
    UsageError
        If `selection.bids_filter_file` has an unknown entity.
    EmptySelectionError
        If there is no such visit, or none for one of the selected participant or session labels.
    """
    layout = _index_dataset(selection)
    all_visits = _run_queries(layout, selection, dict.fromkeys([*queries, *auxiliary_queries]))
    _log_unindexed_images(layout, selection.participant_label)

    visits = [visit for visit in all_visits if any(map(visit.get_scans, queries))]
    require_labels("sub", selection.participant_label, {visit.id.participant for visit in visits}, selection.bids_dir)
    require_labels("ses", selection.session_label, {visit.id.session for visit in visits}, selection.bids_dir)
    if not visits:
        query_labels = join_with_and((query.label for query in queries), "or")
        raise EmptySelectionError(f"no {query_labels} scan in {selection.bids_dir} matches the selection")
    return visits


def is_simulated_dataset(bids_dir: Path) -> bool:
    """Return whether the `Name` in the description of `bids_dir` is that of parkscan's own simulations."""
    try:
        return read_json(bids_dir / "dataset_description.json").get("Name") == SIMULATED_DATASET_NAME
    except ParkscanError:
        return False


def has_scans(selection: SelectionOptions) -> bool:
    """Return whether any participant in `selection` has a NIfTI file, without indexing the dataset."""
    labels = selection.participant_label or ["*"]
    return any(any(selection.bids_dir.glob(f"sub-{label}/**/*.nii*")) for label in labels)


def is_contrast_enhanced(file_name: str, sidecar: Mapping[str, Any]) -> bool:
    """Return whether a contrast agent was given, by the `ce` entity of `file_name` or else by `sidecar`.

    A value such as "none" or "pre" means that none was given.
    """
    if (label := parse_entities(Path(file_name)).get("ce")) is not None:
        return label.lower() not in _NO_CONTRAST_VALUES
    agents = (sidecar.get(key) or "" for key in ("ContrastBolusIngredient", "ContrastBolusAgent"))
    return any(str(agent).strip().lower() not in _NO_CONTRAST_VALUES for agent in agents)
