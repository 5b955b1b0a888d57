"""Conversion of a saved `settings.toml` from earlier formats."""

from typing import Any

# A group run saves every setting, even at its default, so these keys identify a saved file and its format.
_SETTINGS_IN_EVERY_FORMAT = {"analyses", "biomarkers", "exclusion", "mixture", "template"}
_SETTINGS_SINCE_FORMAT_2 = {"biomarker_rule", "demographic_tests", "max_subtypes"}


def is_saved_settings(values: dict[str, Any]) -> bool:
    """Return whether a group run saved the parsed TOML file `values`, as opposed to a user having written it."""
    return values.keys() >= _SETTINGS_IN_EVERY_FORMAT


def migrate_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Add `biomarker_rule` to settings of format 1, which always used the Bonferroni rule and did not record it.

    Parameters
    ----------
    values : dict
        A parsed `settings.toml`. It is returned unchanged unless a group run of 0.1.0 saved it.
    """
    if is_saved_settings(values) and _SETTINGS_SINCE_FORMAT_2.isdisjoint(values):
        return values | {"biomarker_rule": "bonferroni"}
    return values
