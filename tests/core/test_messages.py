import ast
import pickle
from collections import Counter
from pathlib import Path

import bids_app
from bids_app.core.messages import Message


def list_message_codes(path):
    """Return the literal code of each `Message` that the source file at `path` creates."""
    calls = (node for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(node, ast.Call))
    first_arguments = (call.args[0] for call in calls if getattr(call.func, "id", None) == "Message")
    return [argument.value for argument in first_arguments if isinstance(argument, ast.Constant)]


def test_message_codes_are_unique():
    counts = Counter(code for path in Path(bids_app.__file__).parent.rglob("*.py") for code in list_message_codes(path))
    assert len(counts) > 100
    assert [code for code, count in counts.items() if count > 1] == []


def test_braces_in_parameter_stay_text():
    column_name = "{0} {column_name}"
    assert str(Message("example", t"Column {column_name} is empty.")) == "Column {0} {column_name} is empty."


def test_list_spec_truncates_collection():
    participant_ids = ["sub-1", "sub-2", "sub-3"]
    assert str(Message("example", t"{participant_ids:list2}")) == "sub-1, sub-2 and 1 more"


def test_formatters_reach_nested_message():
    name = "tiv"
    reason = Message("inner", t"{name:variable} is unknown")
    assert Message("outer", t"Skipped: {reason}.").to_text({"variable": str.upper}) == "Skipped: TIV is unknown."


def test_message_survives_transfer_between_processes():
    fraction = 0.25
    message = Message("example", t"{fraction:.0%} is missing")
    assert pickle.loads(pickle.dumps(message)) == message
