from types import SimpleNamespace

import numpy as np
import pytest

from bids_app.core.atlases import pack
from bids_app.core.imaging.deformable import RegistrationLevel
from bids_app.core.imaging.sampling import resample_volume, sample_volume
from bids_app.core.imaging.template import StudyTemplate, TemplateSubject, find_medoid_index
from bids_app.core.imaging.warp import Warp
from bids_app.simulate.deform import compute_source_points, draw_random_deformation
from simulators.tensor_registration import measure_direction_errors

LEVELS = [RegistrationLevel(4, 20)]


@pytest.fixture(scope="module")
def cohort():
    """Four subjects who share one deformation from standard space, and each have another with a mean of zero."""
    rng = np.random.default_rng(0)
    standard = resample_volume(pack.load_tissue_priors(), pack.load_tissue_priors().grid.with_spacing(4))
    grid = standard.grid
    points = grid.compute_points()
    common_deformation = draw_random_deformation(grid, rng, 3, 25)
    fields = [draw_random_deformation(grid, rng, 2, 15) for _ in range(2)]
    fields += [field.with_data(-field.data) for field in fields]
    source_points = compute_source_points(common_deformation, points)
    mean_shape = standard.with_data(sample_volume(standard, source_points))
    images = [standard.with_data(sample_volume(mean_shape, compute_source_points(field, points))) for field in fields]
    # The subjects' warps from standard space include the common deformation, but not the individual ones.
    mapped_points = Warp.from_mapped_points(grid, source_points, np.eye(4)).map_backward(points)
    warp = Warp.from_mapped_points(grid, mapped_points, np.eye(4))
    subjects = [TemplateSubject(image, np.ones(2, np.float32), warp) for image in images]
    return SimpleNamespace(
        standard=standard, mean_shape=mean_shape, common_deformation=common_deformation, subjects=subjects
    )


@pytest.fixture(scope="module")
def initial_template(cohort):
    empty = StudyTemplate.create_empty(cohort.standard.grid)
    return empty.average_subjects(empty.resample_subject(subject, []) for subject in cohort.subjects)


@pytest.fixture(scope="module")
def template(cohort, initial_template):
    result = initial_template
    for _ in range(2):
        result = result.average_subjects([result.resample_subject(subject, LEVELS) for subject in cohort.subjects])
    return result


def test_iterations_bring_template_closer_to_true_mean_image(cohort, initial_template, template):
    final_error, initial_error, standard_error = (
        np.abs(image.data - cohort.mean_shape.data).mean()
        for image in (template.image, initial_template.image, cohort.standard)
    )
    assert final_error < initial_error < 0.6 * standard_error


def test_mean_displacement_from_template_to_subjects_is_small(cohort, template):
    points = pack.load_intracranial_points()
    displacements = [
        template.register_subject(subject, LEVELS).compute_displacement(points) for subject in cohort.subjects
    ]
    distance_from_standard = np.linalg.norm(cohort.subjects[0].warp.compute_displacement(points), axis=0).mean()
    assert np.linalg.norm(np.mean(displacements, 0), axis=0).mean() < 0.15 * distance_from_standard


def test_standard_to_template_warp_recovers_common_deformation(cohort, template):
    points = pack.load_intracranial_points()
    actual = compute_source_points(cohort.common_deformation, template.standard_to_template.map_forward(points))
    assert np.linalg.norm(actual - points, axis=0).mean() < 1.2


def test_full_tensor_aligns_fibre_directions_better_than_fa():
    errors = measure_direction_errors(0)
    assert errors["tensor"] < 0.9 * errors["FA"]


def test_find_medoid_index_selects_central_subject(rng):
    displacements = rng.standard_normal((3, 50)) * np.array([-3, 9, 0.5, 2, -1])[:, None, None]
    assert find_medoid_index(displacements) == 2
