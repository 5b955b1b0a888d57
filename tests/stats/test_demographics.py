import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.multicomp import pairwise_tukeyhsd
from statsmodels.stats.oneway import anova_oneway

from bids_app.stats.demographics import compare_group_means, summarise_demographics
from tests.support.normal_scores import compute_normal_scores

NORMAL_SAMPLES = {"a": compute_normal_scores(20), "b": compute_normal_scores(25) + 1, "c": compute_normal_scores(22)}


def test_paper_policy_uses_anova_and_tukey_for_equal_variances():
    samples = list(NORMAL_SAMPLES.values())
    test_name, p_value, post_hoc = compare_group_means(NORMAL_SAMPLES, "paper")
    assert test_name == "ANOVA"
    assert p_value == pytest.approx(anova_oneway(samples, use_var="equal").pvalue)
    expected = pairwise_tukeyhsd(np.concatenate(samples), np.repeat(list(NORMAL_SAMPLES), [20, 25, 22]))
    np.testing.assert_allclose(list(post_hoc.values()), expected.pvalues, atol=1e-4)


def test_paper_policy_uses_welch_for_unequal_variances():
    samples = NORMAL_SAMPLES | {"c": 1.9 * compute_normal_scores(22)}
    test_name, p_value, _ = compare_group_means(samples, "paper")
    assert test_name == "Welch's ANOVA"
    assert p_value == pytest.approx(anova_oneway(list(samples.values())).pvalue)


def test_paper_policy_uses_kruskal_wallis_for_skewed_samples():
    samples = {group: np.exp(1.5 * values) for group, values in NORMAL_SAMPLES.items()}
    test_name, p_value, _ = compare_group_means(samples, "paper")
    assert test_name == "Kruskal-Wallis"
    assert p_value == pytest.approx(stats.kruskal(*samples.values()).pvalue)


def test_default_policy_uses_welch():
    samples = {"a": compute_normal_scores(20), "b": np.exp(compute_normal_scores(25))}
    expected = stats.ttest_ind(*samples.values(), equal_var=False).pvalue
    assert compare_group_means(samples) == ("Welch's ANOVA", pytest.approx(expected), {})


def test_post_hoc_direction_of_rank_test_ignores_outlier():
    scores = pd.DataFrame({"score": [*[0.0] * 19, 500, *range(1, 21), *[0] * 20]})
    groups = pd.Series(np.repeat(list("abc"), 20))
    assert summarise_demographics(scores, groups)["post_hoc"].iloc[-1].startswith("a < b")


def test_summarise_demographics_reproduces_published_p_value_for_sex():
    groups = pd.Series(np.repeat(list("abcd"), 19))
    sexes = [sex for female_count in (7, 9, 8, 10) for sex in "F" * female_count + "M" * (19 - female_count)]
    actual = summarise_demographics(pd.DataFrame({"sex": sexes}), groups).query("variable == 'sex'").iloc[0]
    assert actual["p_value"] == pytest.approx(0.786, abs=1e-3)
    assert actual["summary"] == "F 7, M 12"
