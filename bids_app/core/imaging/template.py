"""Study templates: the mean image of a cohort at its mean shape (Guimond 2000), or its most representative subject.

Every registration starts from the subject's own warp from standard space, so iterations share only the template.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from bids_app.core.imaging.deformable import RegistrationLevel, fit_warp
from bids_app.core.imaging.sampling import sample_volume
from bids_app.core.imaging.volume import Grid, Volume, apply_affine
from bids_app.core.imaging.warp import Warp, compute_local_rotations, reorient_tensors

TENSOR_CHANNELS = slice(2, 8)  # the channels that hold a tensor, in an image that has more than two


@dataclass(frozen=True, eq=False)
class TemplateSubject:
    """One subject's multi-channel image, as an input to a template."""

    image: Volume
    channel_weights: np.ndarray  # 0 for a channel that this subject lacks
    warp: Warp  # from standard space to the subject's

    def reorient_image(self, warp: Warp) -> Volume:
        """Return the image on its own grid, with any tensors rotated into the fixed space of `warp`."""
        if not self.channel_weights[TENSOR_CHANNELS].any():
            return self.image
        data = self.image.data.copy()
        brain_mask = self.image.data[0] > 0
        rotations = compute_local_rotations(
            warp, warp.map_backward(self.image.with_data(brain_mask).find_nonzero_points())
        )
        data[TENSOR_CHANNELS, brain_mask] = reorient_tensors(data[TENSOR_CHANNELS, brain_mask], rotations)
        return self.image.with_data(data)


@dataclass(frozen=True, eq=False)
class StudyTemplate:
    """A template image, and its relation to standard space."""

    image: Volume
    standard_to_template: Warp  # maps atlases onto the template

    @classmethod
    def create_empty(cls, grid: Grid) -> StudyTemplate:
        """Create a blank template that coincides with standard space, in which to compute the first mean."""
        return cls(Volume(np.zeros(grid.shape, np.float32), grid.affine), Warp.from_affine(np.eye(4)))

    @classmethod
    def from_subject(cls, subject: TemplateSubject, grid: Grid) -> StudyTemplate:
        """Create a template from one `subject`, resampled to `grid` by the affine part of its warp only."""
        affine_warp = Warp.from_affine(subject.warp.affine)
        points = grid.compute_points()
        image = Volume(
            sample_volume(subject.reorient_image(affine_warp), affine_warp.map_forward(points), "cubic"), grid.affine
        )
        return cls(image, Warp.from_mapped_points(grid, points + subject.warp.compute_displacement(points), np.eye(4)))

    def register_subject(self, subject: TemplateSubject, levels: Sequence[RegistrationLevel]) -> Warp:
        """Fit the warp from this template's points to those of `subject`. Tensors are reoriented before each level."""
        grid = self.image.grid.with_spacing(2)
        initial_points = subject.warp.map_forward(self.standard_to_template.map_backward(grid.compute_points()))
        warp = Warp.from_mapped_points(grid, initial_points, subject.warp.affine)
        weight = Volume(subject.channel_weights[:, None, None, None] * np.ones((2, 2, 2), np.float32), np.eye(4))
        for level in levels:
            warp = fit_warp(self.image, subject.reorient_image(warp), warp, [level], weight)
        return warp

    def compose_subject_warp(self, warp: Warp) -> Warp:
        """Compose `warp`, from `register_subject`, into a warp from standard space to the subject."""
        grid = self.image.grid
        template_points = self.standard_to_template.map_forward(grid.compute_points())
        return Warp.from_mapped_points(grid, warp.map_forward(template_points), warp.affine)

    def resample_subject(self, subject: TemplateSubject, levels: Sequence[RegistrationLevel]) -> np.ndarray:
        """Register `subject`, and resample it to this template's grid.

        Returns
        -------
        ndarray of float16, of shape (channel + 6, i, j, k)
            The subject's channels, with NaN where it has no data; the displacement from the template to the subject;
            and the displacement from standard space through the subject to the template.
        """
        warp = self.register_subject(subject, levels)
        points = self.image.grid.compute_points()
        subject_points = warp.map_forward(points)
        image = sample_volume(subject.reorient_image(warp), subject_points, "cubic")
        image[:, ~subject.image.grid.contains(subject_points)] = np.nan
        image[subject.channel_weights == 0] = np.nan
        endpoints = (
            apply_affine(np.linalg.inv(warp.affine), subject_points),
            warp.map_backward(subject.warp.map_forward(points)),
        )
        return np.concatenate([image, *(endpoint - points for endpoint in endpoints)]).astype(np.float16)

    def average_subjects(self, resampled_subjects: Iterable[np.ndarray]) -> StudyTemplate:
        """Average the results of `resample_subject`, and warp the mean image to the subjects' mean shape.

        The warp from standard space is recomputed from the subjects' own, so errors do not accumulate over iterations.
        """
        total = np.zeros((), np.float32)
        count = np.zeros((), np.int16)
        for resampled in resampled_subjects:
            is_observed = ~np.isnan(resampled)
            total = total + np.where(is_observed, resampled, 0)
            count = count + is_observed
        image, to_subjects, from_standard = np.split(total / np.maximum(count, 1), [-6, -3])
        grid = self.image.grid
        points = grid.compute_points()
        to_mean_shape = Warp.from_mapped_points(grid, points + to_subjects, np.eye(4))
        mean_subject = TemplateSubject(Volume(image, grid.affine), np.ones(len(image)), to_mean_shape)
        inverse_warp = Warp.from_mapped_points(grid, to_mean_shape.map_backward(points), np.eye(4))
        return StudyTemplate(
            Volume(
                sample_volume(mean_subject.reorient_image(inverse_warp), inverse_warp.map_forward(points), "cubic"),
                grid.affine,
            ),
            Warp.from_mapped_points(grid, to_mean_shape.map_forward(points + from_standard), np.eye(4)),
        )


def find_medoid_index(displacements: np.ndarray) -> int:
    """Find the subject with the smallest mean displacement to all the others.

    `displacements` has shape (subject, 3, point). They start from a common space, so the difference of two
    approximates a registration of that pair.
    """
    return int(
        np.argmin([np.linalg.norm(displacements - displacement, axis=1).mean() for displacement in displacements])
    )
