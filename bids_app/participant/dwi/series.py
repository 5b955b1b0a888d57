"""One diffusion acquisition, with all directions in world coordinates."""

from dataclasses import dataclass, replace

import numpy as np

from bids_app.core.imaging.volume import Grid, Volume
from bids_app.participant.dwi.gradients import GradientTable

_ECHO_TIME_RELATIVE_TOLERANCE = 0.02
_MIN_SAME_AXIS_COSINE = 0.95


@dataclass(frozen=True, eq=False)
class PhaseEncoding:
    """The direction along which susceptibility and eddy currents displace the signal."""

    direction: np.ndarray  # a unit vector
    is_sign_known: bool  # false if only its axis is known
    readout_time: float | None = None  # s

    @classmethod
    def from_axis(cls, grid: Grid, axis: int, sidecar_encoding: PhaseEncoding | None) -> PhaseEncoding:
        """Return an encoding of unknown sign along voxel `axis`, with the readout time of `sidecar_encoding`."""
        readout_time = sidecar_encoding.readout_time if sidecar_encoding else None
        return cls(grid.affine[:3, axis] / grid.zooms[axis], False, readout_time)

    def has_same_axis(self, other: PhaseEncoding | None) -> bool:
        return self.compare_polarity(other) != 0

    def compute_readout_ratio(self, other: PhaseEncoding | None) -> float:
        """Return the readout time of `other` divided by this one's, or 1 if either is unknown."""
        return other.readout_time / self.readout_time if other and other.readout_time and self.readout_time else 1.0

    def compare_polarity(self, other: PhaseEncoding | None) -> int:
        """Return 0 if `other` is None or on another axis, -1 if it is known to be opposite, and otherwise 1."""
        if other is None or abs(cosine := self.direction @ other.direction) < _MIN_SAME_AXIS_COSINE:
            return 0
        return int(np.sign(cosine)) if self.is_sign_known and other.is_sign_known else 1


@dataclass(frozen=True, eq=False)
class DwiSeries:
    """The volumes of one diffusion file, with their gradients and acquisition parameters."""

    name: str
    image: Volume  # one channel per volume, stored RAS
    gradients: GradientTable
    file_grid: Grid  # in the file's own storage order
    slice_normal: np.ndarray
    phase_encoding: PhaseEncoding | None = None
    echo_time: float | None = None

    @property
    def slice_axis(self) -> int:
        return self.image.grid.find_closest_axis(self.slice_normal)

    @property
    def direction_count(self) -> int:
        """The number of diffusion-weighted volumes, including repeated directions."""
        return int(np.count_nonzero(self.gradients.bvals))

    @property
    def has_b0(self) -> bool:
        return self.direction_count < len(self.gradients)

    def select_volumes(self, selection: np.ndarray) -> DwiSeries:
        """Return a series of the volumes in `selection`, which is a boolean mask or an array of indices."""
        image = self.image.with_data(self.image.data[selection])
        return replace(self, image=image, gradients=self.gradients[selection])

    def get_axis_letter(self, direction: np.ndarray) -> str:
        """Return the sidecar's letter (i, j or k) for the file axis that is closest to the world `direction`."""
        return "ijk"[self.file_grid.find_closest_axis(direction)]

    def has_same_echo_time(self, other: DwiSeries) -> bool:
        """Return whether the echo times match, or either is unknown.

        Tissue and free water differ in T2, so only series with one echo time have proportional b=0 signals.
        """
        if not (self.echo_time and other.echo_time):
            return True
        return abs(self.echo_time / other.echo_time - 1) < _ECHO_TIME_RELATIVE_TOLERANCE
