"""The checks of a visit's T1w scans that need only their headers and sidecars."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from bids_app.core.errors import ParkscanError
from bids_app.dataset.images import read_image_header, require_single_volume
from bids_app.dataset.layout import BidsScan, is_contrast_enhanced, parse_entities
from bids_app.dataset.status import ProcessingStatus
from bids_app.participant.jobs import describe_acquisition
from bids_app.participant.modality import InputCheck

# Peak memory beyond a worker's baseline, as measured in docs/performance.md.
_FIXED_BYTES = 700e6
_BYTES_PER_VOXEL = 24
_BYTES_PER_RUN_VOXEL = 8  # the runs of an average are in memory together

# Sidecar keys that must agree between runs, beyond those of `describe_acquisition`.
_SEQUENCE_KEYS = (
    "ImageType",
    "MRAcquisitionType",
    "MTState",
    "NonlinearGradientCorrection",
    "ParallelReductionFactorInPlane",
    "PixelBandwidth",
    "ReceiveCoilName",
    "RepetitionTimeExcitation",
    "RepetitionTimePreparation",
    "ScanningSequence",
    "SequenceName",
    "SliceThickness",
)


def _describe_protocol(scan: BidsScan) -> ProcessingStatus:
    """Return a status whose `scanner` and `protocol` hold everything in which two runs of one protocol must agree."""
    sidecar = scan.read_metadata()
    return ProcessingStatus(
        **describe_acquisition(
            scan,
            read_image_header(scan.path).grid,
            entities={key: value for key, value in parse_entities(scan.path).items() if key != "run"},
            suffix=scan.suffix,
            contrast_agent=is_contrast_enhanced(scan.path.name, sidecar),
            **{key: sidecar[key] for key in _SEQUENCE_KEYS if sidecar.get(key) is not None},
        )
    )


def group_by_protocol(scans: Iterable[BidsScan]) -> list[list[BidsScan]]:
    """Partition `scans` into the runs of each protocol, in the order of their names. An unreadable scan is alone."""
    protocols: dict[BidsScan, ProcessingStatus] = {}
    groups: list[list[BidsScan]] = []

    def is_same_protocol(first: BidsScan, second: BidsScan) -> bool:
        return {first, second} <= protocols.keys() and not protocols[first].list_acquisition_differences(
            protocols[second]
        )

    for scan in sorted(scans, key=lambda scan: scan.path.name):
        with suppress(ParkscanError):  # reported when the scan is checked or processed
            protocols[scan] = _describe_protocol(scan)
        for group in groups:
            if all(is_same_protocol(scan, other) for other in group):
                group.append(scan)
                break
        else:
            groups.append([scan])
    return groups


def _estimate_image_bytes(voxel_counts: Sequence[int]) -> int:
    """Return the memory that depends on the size of the runs of one protocol, which have `voxel_counts`."""
    run_bytes = _BYTES_PER_RUN_VOXEL * sum(voxel_counts) if len(voxel_counts) > 1 else 0
    return _BYTES_PER_VOXEL * max(voxel_counts) + run_bytes


def check_t1w_inputs(scans: Iterable[BidsScan]) -> InputCheck:
    """Check each of `scans`. One valid scan suffices. Protocols run in sequence, so the largest sets the memory."""
    headers = {}
    errors = []
    for scan in scans:
        try:
            header = read_image_header(scan.path)
            scan.read_metadata()
            require_single_volume(scan.path.name, header.volume_count)
        except ParkscanError as error:
            errors.append(str(error))
        else:
            headers[scan] = header
    voxel_counts = ([headers[scan].voxel_count for scan in group] for group in group_by_protocol(headers))
    peak_bytes = _FIXED_BYTES + max(map(_estimate_image_bytes, voxel_counts), default=0)
    return InputCheck(list(headers.values()), errors, peak_bytes=peak_bytes)
