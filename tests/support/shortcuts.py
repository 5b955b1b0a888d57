"""Patches and caches that skip costly work which other tests cover."""

import hashlib
import pickle
from functools import partial

from filelock import FileLock

from bids_app.group import publishing
from bids_app.group.analyses.subtype import fitting
from bids_app.participant.anat.pipeline import process_t1w
from bids_app.staging import evidence, uncertainty


def patch_figure_rendering(monkeypatch):
    """Make the group level build its figures but save empty files, because rendering takes half of a small run.

    Every kind of figure is still rendered by a test that does not apply this patch.
    """
    monkeypatch.setattr(
        publishing, "render_figure", lambda build_figure: {"png": b"", "svg": b""} if build_figure() else {}
    )


def reduce_resampling(monkeypatch):
    """Reduce the resampling that dominates the time of staging and subtyping. Their own tests check its intervals."""
    monkeypatch.setattr(uncertainty, "STAGING_REPEAT_COUNT", 1)
    monkeypatch.setattr(
        uncertainty, "bootstrap_event_model", partial(uncertainty.bootstrap_event_model, bootstrap_count=5)
    )
    monkeypatch.setattr(evidence, "MAX_NULL_SIMULATIONS", 19)
    monkeypatch.setattr(fitting, "infer_subtypes", partial(fitting.infer_subtypes, bootstrap_count=3))


def process_t1w_cached(cache_directory, scan, is_contrast_enhanced=False):
    """Return the result of `process_t1w`, which is computed once for each input and pickled in `cache_directory`."""
    description = repr((scan.data.shape, scan.data.dtype, is_contrast_enhanced)).encode()
    digest = hashlib.sha256(description + scan.affine.tobytes() + scan.data.tobytes()).hexdigest()
    cache_path = cache_directory / f"{digest}.pickle"
    with FileLock(cache_path.with_suffix(".lock")):
        if cache_path.exists():
            return pickle.loads(cache_path.read_bytes())
        anatomy = process_t1w(scan, is_contrast_enhanced)
        cache_path.write_bytes(pickle.dumps(anatomy))
        return anatomy
