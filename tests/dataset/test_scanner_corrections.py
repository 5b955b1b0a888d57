import pytest

from bids_app.dataset.scanner_corrections import list_correction_differences, read_scanner_corrections

GRADIENT = "NonlinearGradientCorrection"
NORMALISATION = "intensity_normalisation"
ENHANCED_IMAGE_TYPE = {"ImageType": ["ORIGINAL", "PRIMARY", "M", "NONE"]}


def build_sidecar(*flags, key="ImageType"):
    return {key: ["ORIGINAL", "PRIMARY", "M", *flags]}


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({GRADIENT: True}, {GRADIENT: False}, [GRADIENT]),
        (build_sidecar("NORM", "DIS3D"), build_sidecar("NORM", "ND"), [GRADIENT]),
        (build_sidecar("DIS2D") | {GRADIENT: True}, build_sidecar("DIS3D", "DIS2D") | {GRADIENT: True}, [GRADIENT]),
        ({GRADIENT: True}, build_sidecar("ND"), [GRADIENT]),
        (build_sidecar("ND"), build_sidecar("ND") | {GRADIENT: True}, [GRADIENT]),
        (build_sidecar("ND", "NORM"), build_sidecar("ND"), [NORMALISATION]),
        ({"ImageType": "ORIGINAL\\PRIMARY\\M\\ND\\NORM"}, build_sidecar("DIS2D"), [GRADIENT, NORMALISATION]),
        (
            ENHANCED_IMAGE_TYPE | build_sidecar("NORM", "DIS2D", key="ImageTypeText"),
            ENHANCED_IMAGE_TYPE | build_sidecar("DIS2D", key="ImageTypeText"),
            [NORMALISATION],
        ),
        (build_sidecar("PURE"), build_sidecar("SCIC"), [NORMALISATION]),
        (build_sidecar("FFE", "CLEAR"), build_sidecar("FFE"), [NORMALISATION]),
        ({"ScanOptions": "FAST_GEMS\\FILTERED_GEMS"}, {"ScanOptions": "FAST_GEMS"}, ["intensity_filter"]),
    ],
)
def test_changed_correction_is_named_in_either_order(first, second, expected):
    corrections = [read_scanner_corrections(sidecar) for sidecar in (first, second)]
    assert list_correction_differences(*corrections) == list_correction_differences(*corrections[::-1]) == expected


@pytest.mark.parametrize(
    "other",
    [
        {},
        {GRADIENT: True},
        {GRADIENT: None, "ImageType": None, "ScanOptions": 3},
        ENHANCED_IMAGE_TYPE,
        ENHANCED_IMAGE_TYPE | build_sidecar("NORM", "DIS3D", "DIS2D", key="ImageTypeText"),
        {"ImageType": ["DERIVED", "SECONDARY"]},
        {"ImageType": ["ORIGINAL", "PRIMARY"]},
        build_sidecar("NORM", "DIS3D", "MAGNITUDE"),
    ],
)
def test_missing_or_equivalent_field_is_no_difference(other):
    corrections = read_scanner_corrections(build_sidecar("NORM", "DIS3D") | {"ScanOptions": "FILTERED_GEMS"})
    assert list_correction_differences(corrections, read_scanner_corrections(other)) == []
