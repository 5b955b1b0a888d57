"""Reading, validation and writing of NIfTI images and displacement fields."""

import io
import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from bids_app.core.errors import DataError
from bids_app.core.imaging.volume import Grid, Volume
from bids_app.core.messages import Message
from bids_app.dataset.files import require_file, write_bytes

MAX_VOXELS = 1_500_000_000  # over all volumes; a whole Human Connectome Project series has 1.05 billion
MAX_VOLUME_VOXELS = 400_000_000  # a head at 0.35 mm
MAX_VOLUMES = 2000
MAX_EXTENT_MM = 700
_MIN_PLAUSIBLE_EXTENT_MM = 10
_MIN_AXIS_LENGTH = 4  # in voxels
_MIN_VOXEL_VOLUME_MM3 = 1e-3
_QFORM_SFORM_TOLERANCE = 0.05  # for each element of the two affines
_MM_PER_UNIT = {1: 1e3, 3: 1e-3}  # by NIfTI's codes for metres and micrometres
_DISPLACEMENT_STEPS_PER_MM = 32  # stored displacements are rounded to this resolution, so that they compress
_READ_ERRORS: tuple = (OSError, EOFError, ValueError, zlib.error, isal_zlib.error, ImageFileError, HeaderDataError)


@dataclass(frozen=True, eq=False)
class ImageHeader:
    """The validated geometry of a NIfTI image, in millimetres."""

    grid: Grid
    volume_count: int
    warning: Message | None

    @property
    def voxel_count(self) -> int:
        """The number of voxels in all volumes."""
        return self.volume_count * math.prod(self.grid.shape)


def _compute_affine_mm(image: nib.Nifti1Image) -> np.ndarray:
    """Return the affine of `image` in millimetres.

    Some programs write millimetres but declare another unit. The declared unit therefore applies only if the field of
    view would be implausible in millimetres.
    """
    affine = np.asarray(image.affine)
    unit_code = int(image.header["xyzt_units"]) % 8  # the three low bits are the spatial unit
    extent = (np.linalg.norm(affine[:3, :3], axis=0) * image.shape[:3]).max()
    scale = 1 if _MIN_PLAUSIBLE_EXTENT_MM < extent <= MAX_EXTENT_MM else _MM_PER_UNIT.get(unit_code, 1)
    return np.diag([scale, scale, scale, 1]) @ affine


def validate_image(image_name: str, image: nib.Nifti1Image) -> ImageHeader:
    """Validate the header of `image` without reading its voxels. Messages refer to the image as `image_name`.

    Raises
    ------
    DataError
        If the image is not a real-valued volume or series of volumes, exceeds a size limit, or has no valid affine.
    """
    shape = tuple(map(int, image.shape))
    header = image.header
    if len(shape) < 3 or min(shape[:3]) < _MIN_AXIS_LENGTH or min(shape) < 1 or math.prod(shape[4:]) > 1:
        raise DataError(f"{image_name} has shape {shape}; expected a volume, or a series of volumes")
    volume_count = math.prod(shape[3:])
    for count, unit, max_count in (
        (math.prod(shape), "voxels", MAX_VOXELS),
        (math.prod(shape[:3]), "voxels in a volume", MAX_VOLUME_VOXELS),
        (volume_count, "volumes", MAX_VOLUMES),
    ):
        if count > max_count:
            raise DataError(f"{image_name} claims {count:,} {unit}; the limit is {max_count:,}")
    if image.get_data_dtype().kind not in "iuf":
        raise DataError(f"{image_name} holds {image.get_data_dtype()} values; expected real magnitudes")
    if not (header["sform_code"] or header["qform_code"]):
        raise DataError(f"{image_name} has neither qform nor sform, so left cannot be told from right")
    affine = _compute_affine_mm(image)
    if not np.isfinite(affine).all() or abs(np.linalg.det(affine)) < _MIN_VOXEL_VOLUME_MM3:
        raise DataError(f"{image_name} has no usable voxel size; expected millimetres in its qform or sform")
    grid = Grid(shape[:3], affine)
    if (extent := (grid.zooms * grid.shape).max()) > MAX_EXTENT_MM:
        raise DataError(f"{image_name} spans {extent:,.0f} mm; the limit is {MAX_EXTENT_MM}. Check its voxel size")

    warning = None
    has_both_affines = header["sform_code"] and header["qform_code"]
    if has_both_affines and not np.allclose(header.get_qform(), header.get_sform(), atol=_QFORM_SFORM_TOLERANCE):
        warning = Message("qform_sform_mismatch", t"The qform and sform of {image_name} disagree; the sform is used.")
    return ImageHeader(grid, volume_count, warning)


def _open_decompressed(path: Path) -> io.BufferedIOBase:
    return igzip.open(path) if path.suffix == ".gz" else path.open("rb")


@contextmanager
def _open_image(path: Path, verify_checksum: bool = True) -> Iterator[nib.Nifti1Image]:
    """Yield the image at `path`, whose voxels are read on demand. A read error in the block becomes a `DataError`.

    `verify_checksum` reads on after the block, because gzip verifies its CRC only at the end of the stream.
    """
    try:
        image_class = type(nib.load(require_file(path)))
        if not issubclass(image_class, nib.Nifti1Image):
            raise DataError(f"{path.name} is not a NIfTI image")
        with _open_decompressed(path) as stream:
            yield image_class.from_file_map(image_class.make_file_map({"image": stream}), mmap=False)
            if verify_checksum:
                stream.read(2**20)
    except _READ_ERRORS as error:
        cause = str(error).splitlines()[0]
        raise DataError(f"{path.name} is damaged or cut short ({cause}); copy or convert it again") from error


def _check_decompressed_size(path: Path, expected_size: int) -> None:
    """Raise `EOFError` if the file at `path` has fewer than `expected_size` bytes when decompressed."""
    if path.suffix == ".gz":
        # A gzip member ends with its decompressed size modulo 2**32. If that differs, the file is truncated or has
        # several members, and only decompression shows which.
        with path.open("rb") as file:
            file.seek(-4, io.SEEK_END)
            if int.from_bytes(file.read(), "little") == expected_size % 2**32:
                return
        with _open_decompressed(path) as stream:
            size = stream.seek(expected_size)
    else:
        size = path.stat().st_size
    if size < expected_size:
        raise EOFError(f"it has {size:,} of {expected_size:,} bytes")


def read_image_header(path: Path) -> ImageHeader:
    """Read and validate the header of the image at `path`, usually without decompressing its voxels.

    Raises
    ------
    MissingInputError
        If `path` is not a file.
    DataError
        If the file is truncated or is not NIfTI, or `validate_image` rejects it.
    """
    with _open_image(path, verify_checksum=False) as image:
        header = validate_image(path.name, image)
        data_offset = image.dataobj.offset  # type: ignore[attr-defined]
        _check_decompressed_size(path, data_offset + header.voxel_count * image.get_data_dtype().itemsize)
    return header


def _build_multichannel_volume(data: np.ndarray, affine: np.ndarray) -> Volume:
    """Return `data`, of shape (x, y, z, ...), with its volumes on the first axis. Zero non-finite values in place."""
    data[~np.isfinite(data)] = 0
    return Volume(np.moveaxis(data.reshape(*data.shape[:3], -1, order="F"), 3, 0), affine)


def read_volumes(path: Path, dtype: type = np.float32) -> Volume:
    """Read the image at `path` with shape (volume, x, y, z), even if it is 3-D. NaN and infinity become zero."""
    with _open_image(path) as image:
        header = validate_image(path.name, image)
        data = image.get_fdata(dtype=dtype)
    return _build_multichannel_volume(data, header.grid.affine)


def extract_volumes(image: nib.Nifti1Image) -> Volume:
    """Return a copy of the voxels of `image`, which has passed `validate_image`, as `read_volumes` would."""
    source = getattr(image.dataobj, "file_like", None)
    if isinstance(source, str) and source.endswith((".nii", ".nii.gz")):  # the voxels have not been loaded yet
        with _open_image(Path(source)) as stored_image:
            data = stored_image.get_fdata(dtype=np.float32)
    else:
        data = np.asarray(image.dataobj).astype(np.float32, order="F")
    return _build_multichannel_volume(data, _compute_affine_mm(image))


def require_single_volume(image_name: str, volume_count: int) -> None:
    """Raise `DataError` for the image `image_name` if `volume_count` exceeds 1."""
    if volume_count > 1:
        raise DataError(f"{image_name} holds {volume_count} volumes; expected one")


def read_volume(path: Path, dtype: type = np.float32) -> Volume:
    """Read the image at `path` with shape (x, y, z), or raise `DataError` if it has several volumes."""
    volumes = read_volumes(path, dtype)
    require_single_volume(path.name, len(volumes.data))
    return volumes.get_channel(0)


def read_point_map(path: Path) -> Volume:
    """Read a file from `write_point_map` as the mapped position of each voxel centre: shape (3, x, y, z), RAS mm."""
    with _open_image(path) as image:
        displacement = np.moveaxis(image.get_fdata(dtype=np.float32)[:, :, :, 0], 3, 0)
    displacement[:2] *= -1  # LPS to RAS
    field = Volume(displacement, np.asarray(image.affine))
    return field.with_data(field.grid.compute_points() + displacement)


def _set_coordinate_space(image: nib.Nifti1Image, space_code: str) -> None:
    """Store the affine of `image` as both qform and sform, in millimetres, under nibabel's `space_code`."""
    image.set_qform(image.affine, space_code)
    image.set_sform(image.affine, space_code)
    image.header.set_xyzt_units("mm")


def as_nifti(volume: Volume, is_standard_space: bool = False) -> nib.Nifti1Image:
    """Return `volume` as a NIfTI image in scanner or MNI space, with channels last and booleans as uint8."""
    data = volume.data.view(np.uint8) if volume.data.dtype == bool else volume.data
    image = nib.Nifti1Image(np.moveaxis(data, 0, 3) if data.ndim == 4 else data, volume.affine)
    _set_coordinate_space(image, "mni" if is_standard_space else "scanner")
    return image


def _write_nifti(path: Path, image: nib.Nifti1Image) -> None:
    content = image.to_bytes()
    if path.suffix == ".gz":
        content = igzip.compress(content, compresslevel=1, mtime=0)  # without a timestamp, the bytes are reproducible
    write_bytes(path, content)


def write_image(
    path: Path, volume: Volume, is_standard_space: bool = False, quantisation_levels: int | None = None
) -> None:
    """Write `volume` atomically as a NIfTI image.

    Parameters
    ----------
    path : Path
        The file to write. It is compressed if its name ends in `.gz`.
    volume : Volume
        Shape (x, y, z) or (channel, x, y, z).
    is_standard_space : bool, optional
        Whether the header declares MNI coordinates, instead of the scanner's.
    quantisation_levels : int, optional
        If given, values are stored as scaled integers, with this many steps from 0 to the maximum. Negative values
        become 0.
    """
    slope = 1.0
    if quantisation_levels:
        slope = (float(volume.data.max()) or 1.0) / quantisation_levels
        dtype = np.uint8 if quantisation_levels < 256 else np.int16
        volume = volume.with_data(np.rint(np.maximum(volume.data, 0) / slope).astype(dtype))
    image = as_nifti(volume, is_standard_space)
    image.header.set_slope_inter(slope, 0)
    _write_nifti(path, image)


def write_point_map(path: Path, grid: Grid, mapped_points: np.ndarray) -> None:
    """Write a mapping as an ITK displacement field (LPS mm), which ANTs, ITK and nitransforms can apply.

    `mapped_points`, of shape (3, x, y, z) in RAS mm, is the position that each voxel centre of `grid` maps to.
    """
    displacement = mapped_points - grid.compute_points()
    displacement = np.rint(displacement * _DISPLACEMENT_STEPS_PER_MM) / _DISPLACEMENT_STEPS_PER_MM
    displacement[:2] *= -1  # RAS to LPS
    image = nib.Nifti1Image(np.moveaxis(displacement, 0, 3)[:, :, :, None], grid.affine)
    image.header.set_intent("vector")
    _set_coordinate_space(image, "scanner")
    _write_nifti(path, image)
