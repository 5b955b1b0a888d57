"""Resolution of settings from flags, a configuration file and a protocol."""

import pytest

from bids_app.cli.configure import resolve_settings
from bids_app.core.errors import UsageError
from bids_app.group.outputs import open_analysis_workspace


def test_flags_override_config_and_config_overrides_protocol(tmp_path):
    config_path = tmp_path / "config.toml"
    config_path.write_text('protocol = "matched-svm"\nmatch-tolerance = 0.1\npermutations = 5\ncovariates = "Age"\n')
    settings = resolve_settings({"bids_dir": "a", "output_dir": "b", "config": config_path, "permutations": 7})
    expected = {"exclusion": "paper", "match_tolerance": 0.1, "permutations": 7, "covariates": ("age",)}
    assert expected.items() <= settings.values.items()


def test_unknown_config_key_is_rejected(tmp_path):
    config_path = tmp_path / "config.toml"
    config_path.write_text("permutation = 5")
    with pytest.raises(UsageError, match="permutation is not a setting"):
        resolve_settings({"bids_dir": "a", "output_dir": "b", "config": config_path})


def resolve_flags(**flags):
    return resolve_settings({"bids_dir": "/a", "output_dir": "/b"} | flags).values


def save_settings(directory, **flags):
    with open_analysis_workspace(directory / "main", resolve_flags(**flags), None):
        pass
    return directory / "main/settings.toml"


@pytest.mark.parametrize(
    ("saved_flags", "flags"),
    [
        ({}, {"matching": "all"}),
        ({}, {"match_tolerance": 0.1}),
        ({}, {"matched_per_group": 20}),
        ({}, {"protocol": "matched-svm"}),
        ({"analyses": ["compare"]}, {"protocol": "skeleton-svm", "permutations": 9}),
        ({"protocol": "matched-svm"}, {"protocol": "event-staging"}),
        (
            {"protocol": "matched-svm", "features_table": "/old.tsv"},
            {"protocol": "matched-svm", "features_table": "/new.tsv"},
        ),
        ({"biomarkers": ["pons"]}, {"biomarker_rule": "bonferroni"}),
        ({"exclusion": "paper"}, {"qc_robust_sds": 4}),
    ],
)
def test_flags_have_same_effect_with_saved_settings(tmp_path, saved_flags, flags):
    actual = resolve_flags(config=save_settings(tmp_path, random_seed=3, **saved_flags), **flags)
    assert actual == resolve_flags(random_seed=3, **flags)


@pytest.mark.parametrize("flags", [{}, {"protocol": "matched-svm"}])
def test_saved_settings_keep_departures_from_their_protocol(tmp_path, flags):
    saved_flags = {"protocol": "matched-svm", "balance": "weights", "biomarkers": ["pons"], "analyses": ["stage"]}
    assert resolve_flags(config=save_settings(tmp_path, **saved_flags), **flags) == resolve_flags(**saved_flags)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, "weights"),
        ({"matching": "all"}, "matching"),
        ({"protocol": "matched-svm", "balance": "weights"}, "weights"),
    ],
)
def test_option_of_matching_implies_balance_unless_that_is_given(flags, expected):
    assert resolve_flags(**flags)["balance"] == expected


def test_written_config_overrides_protocol_flag(tmp_path):
    (tmp_path / "config.toml").write_text("match-tolerance = 0.1")
    assert resolve_flags(config=tmp_path / "config.toml", protocol="matched-svm")["match_tolerance"] == 0.1
