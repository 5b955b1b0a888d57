"""Table 1: a summary of each variable by group, with a test of the group difference."""

from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import stats

from bids_app.stats.variables import is_numeric_column

SIGNIFICANCE_LEVEL = 0.05
_MIN_TESTABLE_SIZE = 3
_MAX_SHAPIRO_SIZE = 5000  # SciPy's p-value is inaccurate for larger samples
_PAIRS_ATTRIBUTE = "significant_pairs"


@dataclass(frozen=True)
class SignificantPair:
    """Two groups that differ in a post hoc test."""

    first_group: str
    second_group: str
    is_first_higher: bool
    p_value: float

    @property
    def inequality(self) -> str:
        """The direction of the difference, such as "PD < PSP"."""
        return f"{self.first_group} {'>' if self.is_first_higher else '<'} {self.second_group}"


@dataclass(frozen=True)
class _VariableSummary:
    text_by_group: dict[str, str]
    test: str | None = None
    p_value: float = np.nan
    significant_pairs: list[SignificantPair] = field(default_factory=list)


def compute_group_residuals(column: pd.Series, groups: pd.Series) -> pd.Series:
    return (column - column.groupby(groups).transform("mean")).dropna()


def _select_paper_test(samples: list[np.ndarray]) -> str:
    """Return the name of the test that the first paper would apply to `samples`.

    Residuals count as normal if skewness and kurtosis lie within ±2 and Shapiro-Wilk does not reject. Variances count
    as equal if the largest is at most 3 times the smallest.
    """
    residuals = np.concatenate([sample - sample.mean() for sample in samples])
    variances = [sample.var(ddof=1) for sample in samples]
    if (
        max(abs(stats.skew(residuals)), abs(stats.kurtosis(residuals))) > 2
        or stats.shapiro(residuals[:_MAX_SHAPIRO_SIZE]).pvalue < SIGNIFICANCE_LEVEL
    ):
        return "Kruskal-Wallis"
    return "ANOVA" if max(variances) <= 3 * min(variances) else "Welch's ANOVA"


def compare_group_means(
    samples: dict[str, np.ndarray], test_policy: str = "welch"
) -> tuple[str, float, dict[tuple[str, str], float]]:
    """Return the omnibus test's name, its p-value, and the post hoc p-value of each pair of `samples`.

    `test_policy` is "welch", or "paper" for the first paper's choice of test. Post hoc tests are run only for more than
    two groups and a significant omnibus test.
    """
    values = list(samples.values())
    names = list(samples)
    pairs = list(combinations(range(len(values)), 2))
    if min(np.ptp(sample) for sample in values) == 0:  # a constant group permits only a rank test
        test = "Kruskal-Wallis"
    else:
        test = _select_paper_test(values) if test_policy == "paper" else "Welch's ANOVA"
    equal_variances = test == "ANOVA"
    p_value = (
        stats.kruskal(*values).pvalue
        if test == "Kruskal-Wallis"
        else stats.f_oneway(*values, equal_var=equal_variances).pvalue
    )
    if p_value >= SIGNIFICANCE_LEVEL or len(values) == 2:
        post_hoc = {}
    elif test == "Kruskal-Wallis":
        post_hoc = {(i, j): stats.mannwhitneyu(values[i], values[j]).pvalue for i, j in pairs}
    else:
        tukey_p_values = stats.tukey_hsd(*values, equal_var=equal_variances).pvalue
        post_hoc = {pair: tukey_p_values[pair] for pair in pairs}
    return (
        test,
        float(p_value),
        {(names[i], names[j]): float(pair_p_value) for (i, j), pair_p_value in post_hoc.items()},
    )


def _is_higher(first: np.ndarray, second: np.ndarray, test: str) -> bool:
    """Return whether `first` is higher by the statistic of `test`. An outlier can reverse means but not ranks."""
    if test == "Kruskal-Wallis":
        return stats.mannwhitneyu(first, second).statistic > len(first) * len(second) / 2
    return first.mean() > second.mean()


def _format_summary_value(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _format_numeric_summary(sample: pd.Series) -> str:
    mean, standard_error, minimum, maximum = map(
        _format_summary_value, (sample.mean(), sample.sem(), sample.min(), sample.max())
    )
    return f"{mean} ± {standard_error} ({minimum} to {maximum})"


def _summarise_variable(column: pd.Series, groups: pd.Series, test_policy: str) -> _VariableSummary:
    samples = {str(group): sample for group, sample in column.dropna().groupby(groups)}
    testable = {group: sample.to_numpy() for group, sample in samples.items() if len(sample) >= _MIN_TESTABLE_SIZE}
    is_testable = len(testable) > 1 and column[groups.isin(testable)].nunique() > 1
    if not is_numeric_column(column):
        counts = pd.crosstab(column, groups)
        text_by_group = {
            str(group): ", ".join(f"{level} {count}" for level, count in level_counts.items() if count)
            for group, level_counts in counts.items()
        }
        if not is_testable:
            return _VariableSummary(text_by_group)
        return _VariableSummary(text_by_group, "chi-squared", stats.chi2_contingency(counts, correction=False).pvalue)
    text_by_group = {group: _format_numeric_summary(sample) for group, sample in samples.items()}
    if not is_testable:
        return _VariableSummary(text_by_group)
    test, p_value, post_hoc = compare_group_means(testable, test_policy)
    significant_pairs = [
        SignificantPair(first, second, bool(_is_higher(testable[first], testable[second], test)), pair_p_value)
        for (first, second), pair_p_value in post_hoc.items()
        if pair_p_value < SIGNIFICANCE_LEVEL
    ]
    return _VariableSummary(text_by_group, test, p_value, significant_pairs)


def _format_pairs(pairs: list[SignificantPair]) -> str | None:
    return "; ".join(f"{pair.inequality} (p = {pair.p_value:.2g})" for pair in pairs) or None


def summarise_demographics(variables: pd.DataFrame, groups: pd.Series, test_policy: str = "welch") -> pd.DataFrame:
    """Summarise and test each of `variables` by `groups`. `test_policy` is as for `compare_group_means`.

    Returns
    -------
    DataFrame
        One row per variable and group. A numeric variable's `summary` is mean ± standard error (range).
        `get_significant_pairs` returns the records behind the `post_hoc` column.
    """
    summaries = {"n": _VariableSummary(groups.value_counts().astype(str).to_dict())}
    summaries |= {str(name): _summarise_variable(column, groups, test_policy) for name, column in variables.items()}
    rows = [
        {
            "variable": name,
            "group": group,
            "summary": summary.text_by_group.get(group),
            "test": summary.test,
            "p_value": summary.p_value,
            "post_hoc": _format_pairs(summary.significant_pairs),
        }
        for name, summary in summaries.items()
        for group in sorted(groups.unique())
    ]
    table = pd.DataFrame(rows, columns=["variable", "group", "summary", "test", "p_value", "post_hoc"])
    table.attrs[_PAIRS_ATTRIBUTE] = {
        name: summary.significant_pairs for name, summary in summaries.items() if summary.significant_pairs
    }
    return table


def get_significant_pairs(demographics: pd.DataFrame) -> dict[str, list[SignificantPair]]:
    """Return the pairs of groups that differ, by variable, for a table returned by `summarise_demographics`."""
    return demographics.attrs[_PAIRS_ATTRIBUTE]
