"""The job of measuring one visit's scans of one modality: its status, the reuse of its outputs, and their commit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bids_app.core.errors import ParkscanError
from bids_app.core.measures import (
    PROCESSING_STAGES,
    find_changed_stages,
    find_outdated_stages,
    get_method_versions,
    qualify_borrowed_stages,
)
from bids_app.core.messages import Message
from bids_app.dataset import files
from bids_app.dataset.layout import BidsScan, BidsVisit, join_entities, parse_entities
from bids_app.dataset.manifest import OutputManifest
from bids_app.dataset.orphaned_scans import find_orphaned_scans
from bids_app.dataset.participant_files import get_page_path, invalidate_page, register_legacy_outputs, remove_outputs
from bids_app.dataset.scanner_corrections import read_scanner_corrections
from bids_app.dataset.session_order import read_session_orders
from bids_app.dataset.status import (
    SCANNER_KEYS,
    ProcessingStatus,
    get_status_path,
    read_orphan_record,
    read_status,
    write_status,
)
from bids_app.participant.longitudinal.jobs import is_change_complete
from bids_app.participant.modality import Modality, StatusFields
from bids_app.participant.options import ScanOptions
from bids_app.participant.registry import MODALITIES

if TYPE_CHECKING:
    from bids_app.core.imaging.volume import Grid

_MAX_REHASHED_BYTES = 500_000  # a larger input is hashed again only if its size or times have changed
_PROTOCOL_KEYS = ("RepetitionTime", "EchoTime", "InversionTime", "FlipAngle")


@dataclass(frozen=True)
class ScanJob:
    """The measurement of one visit's scans of one modality.

    Attributes
    ----------
    reusable_method_versions : mapping or None
        Earlier method versions, by stage, whose outputs count as up to date. A saved model supplies its own.
    session_order : sequence of str
        The participant's session ids in chronological order. If it is empty, their labels give the order.
    """

    visit: BidsVisit
    modality: Modality
    options: ScanOptions
    reusable_method_versions: Mapping[str, int] | None = None
    session_order: Sequence[str] = ()

    def __str__(self) -> str:
        return f"{self.visit.id} {self.modality.name}"

    @property
    def status_path(self) -> Path:
        return get_status_path(self.options.output_dir, self.visit.id, self.modality.name)

    @property
    def relative_directory(self) -> Path:
        """The directory of the job's outputs, relative to the output directory."""
        return self.visit.id.relative_directory / self.modality.definition.datatype

    @property
    def report_path(self) -> Path:
        return get_page_path(self.options.output_dir, self.visit.id.participant)

    @property
    def scans(self) -> tuple[BidsScan, ...]:
        """The visit's scans of this modality."""
        return self.visit.get_scans(self.modality.query)

    def require_inputs(self) -> None:
        """Raise `MissingInputError` if an input file does not exist."""
        for path in self.modality.list_input_files(self):
            files.require_file(path)

    def read_previous_status(self) -> ProcessingStatus | None:
        """Return the stored status, or None if its file is missing or damaged."""
        try:
            return read_status(self.status_path)
        except ParkscanError:
            return None

    def read_last_successful_status(self) -> ProcessingStatus | None:
        """Return the status that describes the stored outputs, even if a later run failed."""
        previous_status = self.read_previous_status()
        if previous_status is None or previous_status.status == "ok":
            return previous_status
        return previous_status.last_good

    def _get_method_versions(self, protocol: Mapping[str, Any]) -> dict[str, int]:
        """Return the current version of each stage that a scan with `protocol` depends on."""
        borrowed_stages = self.modality.list_borrowed_stages(protocol)
        borrowed_versions = {name: PROCESSING_STAGES[name].version for name in borrowed_stages}
        return get_method_versions(self.modality.name) | borrowed_versions

    def _can_reuse_outputs(self, stored_status: ProcessingStatus, expected_status: ProcessingStatus) -> bool:
        if any(role not in stored_status.outputs for role in self.modality.list_required_outputs(self.options)):
            return False
        stored_versions = qualify_borrowed_stages(self.modality.name, stored_status.methods)
        if (
            self.reusable_method_versions
            and self.reusable_method_versions.keys() & stored_versions
            and not find_changed_stages(self.reusable_method_versions, stored_versions)
        ):
            settings = expected_status.settings
            if find_outdated_stages(stored_status.methods):  # an earlier method lacks the later one's options
                settings = {name: value for name, value in settings.items() if name in stored_status.settings}
            expected_status = expected_status.model_copy(
                update={"methods": stored_status.methods, "settings": settings}
            )
        return stored_status.is_up_to_date(expected_status, self.options.output_dir)

    def build_expected_status(self) -> ProcessingStatus:
        """Return a status with the current input checksums, settings and method versions, and no outputs."""
        stored_status = self.read_last_successful_status() or ProcessingStatus()
        status = ProcessingStatus(
            methods=self._get_method_versions(stored_status.protocol), settings=self.modality.get_settings(self.options)
        )
        for path in self.modality.list_input_files(self):
            file_stats = files.require_file(path).stat()
            if file_stats.st_size > _MAX_REHASHED_BYTES:
                status.input_file_stats[path.name] = (
                    f"{file_stats.st_size} {file_stats.st_mtime_ns} {file_stats.st_ctime_ns}"
                )
            is_unchanged = status.input_file_stats.get(path.name, "") == stored_status.input_file_stats.get(path.name)
            status.inputs[path.name] = stored_status.inputs[path.name] if is_unchanged else files.hash_file(path)
        return status

    def read_up_to_date_status(self) -> ProcessingStatus | None:
        """Return the stored status if its outputs can be reused, and None if the job must run."""
        previous_status = self.read_previous_status()
        if previous_status is None or previous_status.status != "ok":
            return None
        try:
            return previous_status if self._can_reuse_outputs(previous_status, self.build_expected_status()) else None
        except ParkscanError:
            return None

    def _register_legacy_outputs(self) -> None:
        if status := self.read_last_successful_status():
            register_legacy_outputs(
                self.options.output_dir, self.visit.id.participant, status.outputs.values(), self.status_path
            )

    def record_failure(self, reason: Message) -> ProcessingStatus:
        """Write and return a failed status with `reason`.

        The last successful outputs stay on disk but are not used, because they come from other inputs or settings.
        """
        status = ProcessingStatus(status="failed", reason=str(reason), last_good=self.read_last_successful_status())
        self._register_legacy_outputs()
        write_status(self.status_path, status)
        invalidate_page(self.options.output_dir, self.visit.id.participant)
        return status

    def run_and_commit(
        self, write_outputs: Callable[[Path], StatusFields], temporary_directory: Path
    ) -> ProcessingStatus:
        """Call `write_outputs(temporary_directory)`, move its files into the output directory, and return the status.

        The old outputs are removed only after every new file is written, so a full disk leaves them intact.
        If they match the current inputs, as after a failure whose cause is undone, `write_outputs` is not called.
        """
        output_directory = self.options.output_dir
        participant_id = self.visit.id.participant
        stored_status = self.read_last_successful_status()
        expected_status = self.build_expected_status()
        if stored_status and self._can_reuse_outputs(stored_status, expected_status):
            status = stored_status
            new_paths = []
        else:
            fields = write_outputs(temporary_directory)
            status = ProcessingStatus(**expected_status.model_dump() | fields)
            status.methods = self._get_method_versions(status.protocol) | fields.get("methods", {})
            new_paths = list(status.outputs.values())
        temporary_status_path = temporary_directory / self.status_path.name
        write_status(temporary_status_path, status)

        self._register_legacy_outputs()
        invalidate_page(output_directory, participant_id)
        # No status file may exist while the directory holds a mixture of old and new outputs.
        self.status_path.unlink(missing_ok=True)
        stale_paths = set(stored_status.outputs.values() if stored_status else ()) - set(status.outputs.values())
        remove_outputs(output_directory, participant_id, stale_paths)
        OutputManifest(output_directory, participant_id).move_files(temporary_directory, new_paths)
        temporary_status_path.replace(self.status_path)
        return status


def describe_acquisition(scan: BidsScan, grid: Grid, **protocol: Any) -> StatusFields:
    """Return the status fields `scanner`, `protocol` and `corrections` of `scan`.

    The protocol holds the sidecar's sequence parameters, the items of `protocol`, and the voxel size of `grid` in mm.
    """
    metadata = scan.read_metadata()
    protocol["voxel_mm"] = sorted(grid.zooms.round(2).tolist())
    return {
        "scanner": {key: metadata[key] for key in SCANNER_KEYS if key in metadata},
        "protocol": {key: metadata[key] for key in _PROTOCOL_KEYS if key in metadata} | protocol,
        "corrections": read_scanner_corrections(metadata),
    }


def build_common_stem(file_names: Sequence[str]) -> str:
    """Return the stem of a job's outputs: the BIDS entities that all of the input `file_names` have in common.

    `desc` is always omitted, and so are `dir` and `run` if there are several files.
    """
    first_entities, *other_entities = (parse_entities(Path(name)) for name in file_names)
    omitted_keys = {"desc", "dir", "run"} if other_entities else {"desc"}
    return join_entities(
        {
            key: value
            for key, value in first_entities.items()
            if key not in omitted_keys and all(entities.get(key) == value for entities in other_entities)
        }
    )


def build_scan_jobs(
    visits: list[BidsVisit], options: ScanOptions, reusable_method_versions: Mapping[str, int] | None
) -> dict[str, list[ScanJob]]:
    """Return the jobs for `visits` by participant id. The jobs of a visit are in the order of `MODALITIES`."""
    jobs_by_participant: dict[str, list[ScanJob]] = {}
    session_orders = read_session_orders(options.bids_dir, options.output_dir, [visit.id for visit in visits])
    for visit in visits:
        session_order = session_orders.get(visit.id.participant, ())
        for modality in MODALITIES.values():
            if modality.name in options.modalities and visit.get_scans(modality.query):
                job = ScanJob(visit, modality, options, reusable_method_versions, session_order)
                jobs_by_participant.setdefault(visit.id.participant, []).append(job)
    return jobs_by_participant


def is_participant_complete(jobs: list[ScanJob]) -> bool:
    """Return whether one participant's `jobs`, change between visits, orphan record and page are all up to date."""
    options = jobs[0].options
    participant_id = jobs[0].visit.id.participant
    if not (jobs[0].report_path.exists() and all(job.read_up_to_date_status() for job in jobs)):
        return False
    orphaned_scans = find_orphaned_scans(options.bids_dir, options.output_dir, [participant_id])
    if orphaned_scans != read_orphan_record(options.output_dir, [participant_id]):
        return False
    return is_change_complete(options.output_dir, participant_id, jobs[0].session_order)
