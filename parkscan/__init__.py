"""The Python API of parkscan, which runs the same code and the same validation as the commands.

`measure_t1w` and `measure_dwi` measure images in memory. `participant`, `group` and `predict` run the three analysis
levels, and `read_measures` reads the participant level's results. The four estimators follow scikit-learn's interface.
Invalid input raises `ParkscanError`.

Each name is imported on first use, so `import parkscan` loads no numerical library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bids_app import __version__
from bids_app.core.errors import ParkscanError

if TYPE_CHECKING:
    from bids_app.learn.estimators import FisherRanker, RankedSVM
    from bids_app.staging.estimator import EventBasedModel
    from bids_app.subtypes.estimator import SubtypeStageModel
    from parkscan.dwi import DwiResult, measure_dwi
    from parkscan.levels import GroupResult, ParticipantResult, PredictResult, group, participant, predict
    from parkscan.t1w import T1wResult, measure_t1w
    from parkscan.tables import read_measures

__all__ = [
    "DwiResult",
    "EventBasedModel",
    "FisherRanker",
    "GroupResult",
    "ParkscanError",
    "ParticipantResult",
    "PredictResult",
    "RankedSVM",
    "SubtypeStageModel",
    "T1wResult",
    "__version__",
    "group",
    "measure_dwi",
    "measure_t1w",
    "participant",
    "predict",
    "read_measures",
]
_NAMES_BY_MODULE = {
    "bids_app.learn.estimators": ("FisherRanker", "RankedSVM"),
    "bids_app.staging.estimator": ("EventBasedModel",),
    "bids_app.subtypes.estimator": ("SubtypeStageModel",),
    "parkscan.dwi": ("DwiResult", "measure_dwi"),
    "parkscan.levels": ("GroupResult", "ParticipantResult", "PredictResult", "group", "participant", "predict"),
    "parkscan.t1w": ("T1wResult", "measure_t1w"),
    "parkscan.tables": ("read_measures",),
}


def __getattr__(name: str) -> Any:
    for module_name, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(module_name), name)
    raise AttributeError(f"module 'parkscan' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
