"""A fitted classifier for two groups: preprocessing, feature selection and a decision function."""

from dataclasses import dataclass

import numpy as np

from bids_app.learn.preprocessing import FeaturePreprocessor
from bids_app.learn.ranking import rank_features
from bids_app.learn.search import HyperparameterGrid, compute_inner_cv_scores
from bids_app.learn.svm import DecisionFunction
from bids_app.stats import folds
from bids_app.stats.adjustment import DesignMatrix

DEFAULT_SEARCH = HyperparameterGrid()


@dataclass(frozen=True, eq=False)
class BinaryClassifier:
    preprocessor: FeaturePreprocessor
    selected_indices: np.ndarray  # into the preprocessed features, in rank order
    ranked_indices: np.ndarray  # the subset that a ranking selected
    decision_function: DecisionFunction
    c: float
    decision_std: float  # of the held-out decisions in the inner folds
    inner_cv_scores: np.ndarray  # (feature count, width, C)

    @classmethod
    def fit(
        cls,
        design: DesignMatrix,
        is_positive: np.ndarray,
        rng: np.random.Generator,
        grid: HyperparameterGrid = DEFAULT_SEARCH,
    ) -> BinaryClassifier:
        """Fit the papers' SVM, with the feature count, C and kernel width selected from `grid` by inner folds."""
        grid = grid.resolve_for_design(design)
        inner_folds = folds.make_stratified_folds(is_positive, grid.inner_folds, rng)
        (scores,), (decision_stds,) = compute_inner_cv_scores(design, is_positive[None], inner_folds, grid)
        best_index = np.unravel_index(scores.argmax(), scores.shape)
        count_index, width_index, c_index = best_index
        preprocessor = FeaturePreprocessor.fit(design)
        values = preprocessor.transform(design)
        (selected_indices,) = rank_features(values, is_positive[None], grid.ranking, grid.feature_counts[count_index])
        decision_function = DecisionFunction.fit(
            values[:, selected_indices], is_positive, grid.c_values[c_index], grid.kernel_widths[width_index]
        )
        return cls(
            preprocessor,
            selected_indices,
            selected_indices,
            decision_function,
            grid.c_values[c_index],
            float(decision_stds[best_index]),
            scores,
        )

    def compute_decisions(self, design: DesignMatrix) -> np.ndarray:
        """Return decision values in units of `decision_std`, so that those of different models can be pooled."""
        values = self.preprocessor.transform(design)[:, self.selected_indices]
        return self.decision_function.compute_decisions(values) / self.decision_std

    def get_selected_input_columns(self) -> np.ndarray:
        """Return the design's column indices of the ranked features, excluding principal components."""
        non_pca_columns = np.flatnonzero(self.preprocessor.non_pca_mask)
        return non_pca_columns[self.ranked_indices[self.ranked_indices < len(non_pca_columns)]]

    def compute_input_weights(self) -> np.ndarray:
        """Return a weight for each column of the design: per SD, or per unit within a PCA block."""
        weights = np.zeros(len(self.preprocessor.scale))
        weights[self.selected_indices] = self.decision_function.weights
        return self.preprocessor.project_weights_to_inputs(weights)
