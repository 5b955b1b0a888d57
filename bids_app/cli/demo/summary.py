"""A demo's printed summary, which compares the simulated effects with their estimates."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import pandas as pd

from bids_app.group.run import GroupRunResult

log = logging.getLogger(__name__)

type GroundTruthEffects = Mapping[tuple[str, str], float]  # fractions, by group and measure


def log_demo_summary(lines: Iterable[str], group_result: GroupRunResult, predictions_directory: Path) -> None:
    """Log `lines`, and then the paths of the demo's two reports."""
    log.info("\n%s\n", "\n".join(lines))
    log.info("The study's report is %s", group_result.output_directory / "report.html")
    log.info("The new people's report is %s", predictions_directory / "predictions.html")


def _format_recovery_table(
    title: str, ground_truth: GroundTruthEffects, estimates: pd.DataFrame, decimals: int
) -> Iterator[str]:
    """Yield the lines of a table of percentages.

    `estimates` is indexed by group and measure. Its columns are the estimate and its two confidence limits.
    """
    labels = {(group, measure): f"{measure} in {group}" for group, measure in ground_truth}
    label_width = max(len(title) - 2, *map(len, labels.values()))
    percent_format = f"+.{decimals}%"
    yield f"{title:{label_width + 2}}  planted  recovered  95% interval"
    for key, true_value in ground_truth.items():
        prefix = f"  {labels[key]:{label_width}}  {format(true_value, percent_format):>7}"
        if key not in estimates.index:
            yield f"{prefix}  was not measured"
            continue
        estimate, low, high = estimates.loc[key]
        interval = f"{low:{percent_format}} to {high:{percent_format}}"
        remark = "" if low <= true_value <= high else "  (misses what was planted)"
        remark += "  (includes zero)" if low <= 0 <= high else ""
        yield f"{prefix}  {format(estimate, percent_format):>9}  {interval}{remark}"


def format_difference_recovery(ground_truth: GroundTruthEffects, tables: Mapping[str, pd.DataFrame]) -> Iterator[str]:
    """Tabulate the simulated differences from the controls with their estimates in the group level's `tables`."""
    effects = tables["comparison/effects"].query("group_a == 'control'").set_index(["group_b", "feature"])
    estimates = effects[["percent", "percent_ci_low", "percent_ci_high"]] / 100
    return _format_recovery_table("Difference from the controls", ground_truth, estimates, decimals=1)


def format_rate_recovery(ground_truth: GroundTruthEffects, tables: Mapping[str, pd.DataFrame]) -> Iterator[str]:
    """Tabulate the simulated annual rates with their mixed-model estimates in the group level's `tables`."""
    if "change/rates" not in tables:
        return iter(["Too few people were followed for a yearly rate."])
    rates = tables["change/rates"].drop_duplicates(["group", "feature"]).set_index(["group", "feature"])
    return _format_recovery_table("Change in a year", ground_truth, rates[["rate", "ci_low", "ci_high"]], decimals=2)
