"""The wording that the analyses with permutation tests share."""

from bids_app.core.messages import Message
from bids_app.stats.metrics import ALPHA, compute_required_permutation_count

# The verdict if a p-value is at its floor, and is still not significant.
TOO_FEW_PERMUTATIONS = "Too few permutations"


def describe_bound_column(name: str) -> dict[str, str]:
    """Return the description of the column that flags the bounds in the p-value column `name`."""
    return {f"{name}_is_bound": f"1 if {name} is only an upper bound, set by the number of permutations; else 0"}


def list_permutation_count_notes(analysis_name: str, permutation_count: int, test_count: int) -> list[Message]:
    """Return a note if `permutation_count` is too low for any of `test_count` tests to survive their correction."""
    required_count = compute_required_permutation_count(test_count)
    if not 0 < permutation_count < required_count:
        return []
    correction = f" after correction for {test_count} tests" if test_count > 1 else ""
    return [
        Message(
            "too_few_permutations",
            t"With {permutation_count} permutations, no p-value of {analysis_name} can fall under {ALPHA}{correction}. "
            t"Raise --permutations to at least {required_count}.",
        )
    ]
