import numpy as np

from bids_app.stats.terms import AdjustmentTerms
from bids_app.stats.variables import DummyCoding


def test_describe_unknown_variables_reports_missing_value_and_unseen_level():
    terms = AdjustmentTerms(DummyCoding({"age": [], "sex": ["F", "M"]}), ["A", "B"])
    messages = terms.describe_unknown_variables({"age": np.nan, "sex": "f", "site": "C"})
    assert [(message.code, message.parameters) for message in messages] == [
        ("variable_imputed_with_mean", {"name": "age"}),
        ("variable_level_not_in_training", {"name": "site", "level": "C"}),
    ]
