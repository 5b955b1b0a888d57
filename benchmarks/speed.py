"""CPU seconds on one core for each step and for its peer in the same run, followed by the `commands` checks."""

import io
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import commands
from benchmarks.common import (
    measure_cpu_time,
    print_speedup,
    remove_directory,
    run_checks,
    run_mrtrix,
    run_peer,
    time_interleaved,
)
from benchmarks.datasets import FORREST_T1W, read_scanner_series
from benchmarks.diffusion import apply_poses, draw_poses
from benchmarks.libsvm_reference import compute_incremental_decisions
from benchmarks.skeleton import PAPER_GROUP_SIZES, PAPER_PARTICIPANT_COUNT, PAPER_VOXEL_COUNT
from benchmarks.staging import compute_order_tau
from bids_app.core.atlases import pack
from bids_app.core.imaging.sampling import resample_volume, sample_volume
from bids_app.core.imaging.volume import Volume, make_translation
from bids_app.dataset.images import read_volume, write_image
from bids_app.group.analyses.voxelwise.bootstrap import resample_within_sites
from bids_app.group.analyses.voxelwise.inference import run_tfce_test
from bids_app.learn.ranking import iter_relieff_weights
from bids_app.learn.search import HyperparameterGrid
from bids_app.learn.svm_learner import SvmLearner
from bids_app.participant.anat import registration
from bids_app.participant.anat.head import downsample_to_2mm
from bids_app.participant.anat.pipeline import process_t1w
from bids_app.participant.anat.tissues import fit_tissue_model
from bids_app.participant.anat.ventricles import fit_ventricle_enlargement
from bids_app.participant.dwi.align import align_series
from bids_app.participant.dwi.mask import compute_brain_mask
from bids_app.participant.dwi.pipeline import process_dwi
from bids_app.participant.dwi.series import DwiSeries
from bids_app.participant.dwi.tensor import build_tensor_model
from bids_app.participant.dwi.timeseries import compute_rms_displacement
from bids_app.simulate.tables import EventProgressionSimulator
from bids_app.staging import uncertainty
from bids_app.staging.model import EventSequenceModel
from bids_app.stats import folds
from bids_app.stats.adjustment import DesignMatrix
from simulators.reference_svm import compute_reference_decisions
from simulators.skeleton import crop_template_skeleton, draw_smooth_noise


def _run_greedy(arguments: str) -> float:
    """Run greedy on one thread, and return its CPU seconds."""
    from picsl_greedy import Greedy3D

    return measure_cpu_time(lambda: Greedy3D().execute(f"-threads 1 -V 0 {arguments}", out=io.StringIO()))[0]


def _run_greedy_affine(fixed_path: Path, moving_path: Path, matrix_path: Path) -> float:
    """Register one diffusion volume to another with greedy, and return the CPU seconds."""
    return _run_greedy(f"-a -dof 12 -m NMI -n 100x50x10 -ia-identity -i {fixed_path} {moving_path} -o {matrix_path}")


def _run_greedy_deformable(fixed_path: Path, moving_path: Path, output_path: Path) -> float:
    """Run greedy's affine and deformable registration, resample to `output_path`, and return the CPU seconds."""
    options = f"-m NCC 2x2x2 -n 100x50x10 -i {fixed_path} {moving_path}"
    matrix_path = output_path.with_name("affine.mat")
    warp_path = output_path.with_name("warp.nii")
    seconds = _run_greedy(f"-a -dof 12 -ia-image-centers {options} -o {matrix_path}")
    seconds += _run_greedy(f"{options} -it {matrix_path} -o {warp_path}")
    return seconds + _run_greedy(f"-rf {fixed_path} -rm {moving_path} {output_path} -r {warp_path} {matrix_path}")


def _load_stripped_template() -> Volume:
    template = pack.load_t1w_template()
    return template.with_data(template.data * pack.load_intracranial_mask().data)


def _write_mrtrix_series(series: DwiSeries, directory: Path) -> None:
    """Write `series.nii` and its gradient table `series.b` to `directory`."""
    write_image(directory / "series.nii", series.image)
    np.savetxt(directory / "series.b", np.column_stack([series.gradients.vectors, series.gradients.bvals]))


def check_motion(data_directory: Path, scratch_directory: Path) -> None:
    """Compare motion correction with greedy, on motion that is added to a real series.

    parkscan's time includes the brain mask and the detection of stripes and dropouts.
    """
    series = read_scanner_series(data_directory, "philips")
    baseline_transforms = align_series(series).transforms
    volume_count = len(baseline_transforms)
    centre = series.image.get_channel(0).compute_centroid()
    poses = draw_poses(5, volume_count, np.random.default_rng(0), centre)
    moved_image = apply_poses(series.image, poses)
    seconds, transforms = measure_cpu_time(lambda: align_series(replace(series, image=moved_image)).transforms)

    fixed_path = scratch_directory / "b0.nii"
    moving_path = scratch_directory / "volume.nii"
    matrix_path = scratch_directory / "volume.mat"
    write_image(fixed_path, series.image.get_channel(0))
    peer_times = []
    peer_errors = []
    for index in range(1, volume_count, 4):
        matrices = []
        for image in (series.image, moved_image):
            write_image(moving_path, image.get_channel(index))
            peer_times.append(_run_greedy_affine(fixed_path, moving_path, matrix_path))
            matrices.append(np.loadtxt(matrix_path))
        peer_errors.append(compute_rms_displacement(matrices[1], poses[index] @ matrices[0], centre))
    print_speedup("motion, per volume", seconds / (volume_count - 1), "greedy", float(np.mean(peer_times)))
    mean_error = compute_rms_displacement(transforms, poses @ baseline_transforms, centre)[1:].mean()
    print(f"error {mean_error:.2f} mm against {np.mean(peer_errors):.2f} mm")


def check_registration(data_directory: Path, scratch_directory: Path) -> None:
    """Compare registration to MNI with greedy, on the same bias-corrected brain at 1 mm."""
    anatomy = process_t1w(read_volume(data_directory / FORREST_T1W))
    brain = resample_volume(anatomy.brain, anatomy.brain.grid.with_spacing(1))
    template = _load_stripped_template()
    tissue_model = fit_tissue_model(brain, anatomy.warp.map_backward(brain.grid.compute_points()))

    def register_brain() -> np.ndarray:
        affine, _ = registration.fit_head_affine(downsample_to_2mm(brain), is_skull_stripped=True)
        standardised = brain.with_data(tissue_model.standardise_intensity(brain.data))
        brain_2mm = downsample_to_2mm(brain)
        empty_mask = brain_2mm.with_data(np.zeros(brain_2mm.grid.shape, bool))
        coarse_warp = registration.fit_lesion_robust_warp(downsample_to_2mm(standardised), affine, empty_mask)
        template_points = coarse_warp.map_backward(brain_2mm.grid.compute_points())
        enlargement = fit_ventricle_enlargement(brain_2mm, tissue_model, template_points, affine)
        warp = registration.fit_brain_warp(standardised, affine, enlargement, 1.0, empty_mask, empty_mask)
        return sample_volume(brain, warp.map_forward(template.grid.compute_points()))

    warped_data = register_brain()
    fixed_path = scratch_directory / "template.nii"
    moving_path = scratch_directory / "brain.nii"
    output_path = scratch_directory / "warped.nii"
    write_image(fixed_path, template)
    write_image(moving_path, brain)
    time_peer = partial(_run_greedy_deformable, fixed_path, moving_path, output_path)
    seconds, peer_seconds = time_interleaved(register_brain, time_peer, round_count=1)
    print_speedup("T1w to MNI", seconds, "greedy", peer_seconds)
    mask = pack.load_intracranial_mask().data
    correlation, peer_correlation = (
        np.corrcoef(data[mask], template.data[mask])[0, 1] for data in (warped_data, read_volume(output_path).data)
    )
    print(f"correlation with the template {correlation:.3f} against {peer_correlation:.3f}")


def check_tensor(data_directory: Path, scratch_directory: Path) -> None:
    """Compare the tensor fit with DIPY's nonlinear fit and MRtrix's weighted linear fit."""
    series = read_scanner_series(data_directory, "philips")
    mask = compute_brain_mask(series)
    signal = series.image.data[:, mask.data]

    def fit_fa(**options: str) -> np.ndarray:
        return build_tensor_model(series.gradients, **options).fit(signal.T).fa

    def time_mrtrix() -> float:
        seconds = run_mrtrix("dwi2tensor series.nii -grad series.b -mask mask.nii tensor.nii", scratch_directory)
        return seconds + run_mrtrix("tensor2metric tensor.nii -fa fa.nii", scratch_directory)

    actual = fit_fa()
    seconds, _ = measure_cpu_time(fit_fa)
    peer_seconds, expected = measure_cpu_time(lambda: fit_fa(fit_method="NLLS"))
    label = f"tensor fit, {signal.shape[1]} voxels"
    print_speedup(label, seconds, "DIPY's NLLS", peer_seconds)
    print(f"median difference in FA {np.median(np.abs(actual - expected)):.1g}")
    _write_mrtrix_series(series, scratch_directory)
    write_image(scratch_directory / "mask.nii", mask)
    seconds, peer_seconds = time_interleaved(fit_fa, time_mrtrix, round_count=3)
    print_speedup(label, seconds, "MRtrix's weighted linear fit", peer_seconds)


def check_sweep(_data_directory: Path, _scratch_directory: Path) -> None:
    """Compare the leave-two-out sweep over feature counts with LIBSVM and with scikit-learn."""
    rng = np.random.default_rng(0)
    is_positive = np.repeat([False, True], 19)
    values = rng.standard_normal((38, 200)) + np.outer(is_positive, rng.normal(0, 0.4, 200))
    design = DesignMatrix(values, values[:, :0])
    all_folds = folds.make_leave_two_out_folds(is_positive, rng)
    learner = SvmLearner(HyperparameterGrid())
    feature_counts = np.arange(1, values.shape[1] + 1)

    def run_libsvm() -> None:
        for fold in all_folds:
            compute_incremental_decisions(values, is_positive, fold)

    def run_scikit_learn() -> None:
        for fold in all_folds[::19]:
            compute_reference_decisions(design, is_positive, fold, feature_counts, 1)

    learner.predict_by_feature_count(design, is_positive, all_folds[:1], feature_counts)
    seconds, peer_seconds = time_interleaved(
        lambda: learner.predict_by_feature_count(design, is_positive, all_folds, feature_counts),
        lambda: measure_cpu_time(run_libsvm)[0],
        round_count=3,
    )
    print_speedup("leave-two-out sweep", seconds, "LIBSVM on an incremental Gram matrix", peer_seconds)
    peer_seconds, _ = measure_cpu_time(run_scikit_learn)
    print_speedup("leave-two-out sweep", seconds, "scikit-learn (scaled from 19 of 361 folds)", 19 * peer_seconds)


def check_t1w_stage(data_directory: Path, scratch_directory: Path) -> None:
    """Compare the T1w stage with N4, greedy and Atropos, which are given a brain mask and measure no thickness."""
    scan = read_volume(data_directory / FORREST_T1W)
    anatomy = process_t1w(scan)
    grid = anatomy.brain.grid.with_spacing(1)
    mask = resample_volume(anatomy.intracranial_mask, grid).data > 0.5
    # N4 rounds oblique axes, after which Atropos rejects the mask as lying on another grid.
    aligned_affine = make_translation(grid.affine[:3, 3])
    template_path = scratch_directory / "template.nii"
    write_image(scratch_directory / "raw.nii", Volume(resample_volume(scan, grid).data * mask, aligned_affine))
    write_image(scratch_directory / "mask.nii", Volume(mask, aligned_affine))
    write_image(template_path, _load_stripped_template())

    def time_peers() -> float:
        seconds = run_peer("N4BiasFieldCorrection -d 3 -i raw.nii -x mask.nii -o brain.nii", scratch_directory)
        seconds += _run_greedy_deformable(
            template_path, scratch_directory / "brain.nii", scratch_directory / "warped.nii"
        )
        command_line = "Atropos -d 3 -a brain.nii -x mask.nii -i KMeans[3] -m [0.2,1x1x1] -c [5,0] -o seg.nii"
        return seconds + run_peer(command_line, scratch_directory)

    seconds, peer_seconds = time_interleaved(lambda: process_t1w(scan), time_peers, round_count=1)
    print_speedup("T1w stage", seconds, "N4, greedy and Atropos", peer_seconds)


def check_dwi_stage(data_directory: Path, scratch_directory: Path) -> None:
    """Compare the diffusion stage with a pipeline of MRtrix and greedy."""
    series = read_scanner_series(data_directory, "philips")
    process_dwi([series], [])
    seconds, result = measure_cpu_time(lambda: process_dwi([series], []))
    fixed_path = scratch_directory / "fixed.nii"
    moving_path = scratch_directory / "moving.nii"
    write_image(fixed_path, series.image.get_channel(0))
    peer_seconds = 0.0
    for index in np.flatnonzero(series.gradients.bvals):
        write_image(moving_path, series.image.get_channel(index))
        peer_seconds += _run_greedy_affine(fixed_path, moving_path, scratch_directory / "volume.mat")
    write_image(fixed_path, pack.load_fa_template())
    write_image(moving_path, result.maps.native_maps["fa"])
    peer_seconds += _run_greedy_deformable(fixed_path, moving_path, scratch_directory / "warped.nii")
    _write_mrtrix_series(series, scratch_directory)
    peer_seconds += run_mrtrix("dwidenoise series.nii denoised.nii", scratch_directory)
    peer_seconds += run_mrtrix("dwi2tensor denoised.nii -grad series.b tensor.nii", scratch_directory)
    peer_name = "dwidenoise, greedy for each volume and to the template, dwi2tensor"
    print_speedup("DWI stage", seconds, peer_name, peer_seconds)


def check_relieff(_data_directory: Path, _scratch_directory: Path) -> None:
    """Compare ReliefF with fast-select, on one training fold of the skeleton-svm paper's size."""
    from fast_select import ReliefF

    is_positive = np.repeat([False, True], (43, 40))
    values = np.random.default_rng(0).standard_normal((len(is_positive), PAPER_VOXEL_COUNT), np.float32)
    values[is_positive, :200] += 1

    def compute_weights() -> np.ndarray:
        return next(iter_relieff_weights(values, [is_positive[None]]))[0]

    def compute_peer_weights() -> np.ndarray:
        selector = ReliefF(n_neighbors=10, backend="cpu", n_jobs=1)
        return selector.fit(values, is_positive.astype(int)).feature_importances_

    max_difference = np.abs(compute_weights() - compute_peer_weights()).max()
    seconds, peer_seconds = time_interleaved(
        compute_weights, lambda: measure_cpu_time(compute_peer_weights)[0], round_count=7
    )
    print_speedup("ReliefF", seconds, "fast-select", peer_seconds)
    print(f"largest difference in weight {max_difference:.1g}")


def check_tfce(_data_directory: Path, scratch_directory: Path) -> None:
    """Compare the GLM and enhancement of one permutation with MRtrix's, which is one-sided and not two-sided."""
    rng = np.random.default_rng(0)
    is_positive = np.repeat([False, True], PAPER_GROUP_SIZES)
    permutation_count = 48
    skeleton = crop_template_skeleton((0, -20, 10), 132_562)
    values = draw_smooth_noise(skeleton, PAPER_PARTICIPANT_COUNT, rng)
    design = DesignMatrix(values, np.empty((len(values), 0)))
    resamples = resample_within_sites(np.zeros(len(values)), permutation_count - 1, rng)
    adjacency = skeleton.build_adjacency()
    run_tfce_test(design, is_positive, resamples[:1], adjacency)
    seconds, contrast = measure_cpu_time(lambda: run_tfce_test(design, is_positive, resamples, adjacency))

    peer_directory = remove_directory(scratch_directory / "tfce")
    for index, row in enumerate(design.table):
        write_image(peer_directory / f"{index}.nii.gz", skeleton.to_volume(row))
    write_image(peer_directory / "mask.nii", skeleton.mask)
    (peer_directory / "inputs.txt").write_text("".join(f"{index}.nii.gz\n" for index in range(len(values))))
    np.savetxt(peer_directory / "design.txt", np.column_stack([np.ones(len(values)), is_positive]))
    np.savetxt(peer_directory / "contrast.txt", [[0, 1]])
    command_line = "mrclusterstats inputs.txt design.txt contrast.txt mask.nii out -tfce_e 1 -tfce_h 2 -connectivity"
    # The difference between two runs excludes MRtrix's start-up time.
    short_run_seconds = run_mrtrix(f"{command_line} -nshuffles 4", peer_directory)
    long_run_seconds = run_mrtrix(f"{command_line} -nshuffles {4 + permutation_count}", peer_directory)
    peer_seconds = (long_run_seconds - short_run_seconds) / permutation_count
    print_speedup("TFCE, per permutation", seconds / permutation_count, "mrclusterstats", peer_seconds)
    run_mrtrix("mrconvert outtfce.mif tfce.nii", peer_directory)
    expected = sample_volume(read_volume(peer_directory / "tfce.nii"), skeleton.mask.find_nonzero_points())
    print(f"correlation of the enhanced maps {np.corrcoef(expected, np.maximum(contrast.tfce_scores, 0))[0, 1]:.4f}")


def check_staging(_data_directory: Path, _scratch_directory: Path) -> None:
    """Time the event-based model. kde_ebm, which has no package and is not run, was recorded at 5.6 s for one fit."""
    rng = np.random.default_rng(0)
    sample, true_order, _ = EventProgressionSimulator().draw(rng)
    EventSequenceModel.fit(sample, rng)

    def fit_with_resampling() -> EventSequenceModel:
        uncertainty.bootstrap_orders(sample, rng, use_kde=True)
        uncertainty.cross_validate_event_model(sample, np.arange(19), False, rng, use_kde=True)
        return EventSequenceModel.fit(sample, rng)

    seconds, model = measure_cpu_time(fit_with_resampling)
    print(f"151 event-based fits: {seconds:.1f} s; tau {compute_order_tau(model.order, true_order):.2f}")


CHECKS = {
    "motion": check_motion,
    "tensor": check_tensor,
    "registration": check_registration,
    "t1w_stage": check_t1w_stage,
    "dwi_stage": check_dwi_stage,
    "sweep": check_sweep,
    "relieff": check_relieff,
    "tfce": check_tfce,
    "staging": check_staging,
    **commands.CHECKS,
}

if __name__ == "__main__":
    run_checks(__doc__)
