"""Selection between the two learners, which have the same interface."""

from bids_app.learn.ridge_learner import RidgeLearner
from bids_app.learn.search import HyperparameterGrid
from bids_app.learn.svm_learner import SvmLearner

type Learner = RidgeLearner | SvmLearner


def select_learner(
    ranking: str | None, kernel: str | None, inner_folds: int = 5, is_high_dimensional: bool = False
) -> Learner:
    """Return the papers' SVM if `ranking`, `kernel` or `is_high_dimensional` is set, and else the ridge learner."""
    if ranking or kernel or is_high_dimensional:
        return SvmLearner(HyperparameterGrid.from_names(ranking or "fisher", kernel or "linear", inner_folds))
    return RidgeLearner(inner_folds)
