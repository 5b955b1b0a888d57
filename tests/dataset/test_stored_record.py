"""Records with explicit stored keys."""

from typing import Annotated

import pytest
from pydantic import ValidationError

from bids_app.dataset.stored_record import StoredRecord, declare_key


def test_field_without_stored_key_is_rejected():
    with pytest.raises(TypeError, match="participant_count"):

        class RecordWithoutKey(StoredRecord):
            participant_count: int


def test_from_document_does_not_accept_field_name_as_key():
    class RecordWithKey(StoredRecord):
        participant_count: Annotated[int, declare_key("n")]

    with pytest.raises(ValidationError):
        RecordWithKey.from_document({"participant_count": 3})
