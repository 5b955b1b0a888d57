"""The base class of JSON records whose stored keys are independent of their field names."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field


def declare_key(key: str) -> Any:
    """Return the annotation that stores a field of a `StoredRecord` under `key`."""
    return Field(alias=key)


class StoredRecord(BaseModel):
    """A validated record in which every field declares its stored key, so that renaming a field changes no file.

    The constructor, `model_dump` and `model_copy` use the field names. Files are read and written through
    `from_document` and `to_document`, which use the keys.

    Examples
    --------
    >>> from typing import Annotated
    >>> class Sample(StoredRecord):
    ...     participant_count: Annotated[int, declare_key("n")]
    >>> Sample(participant_count=3).to_document()
    {'n': 3}
    >>> Sample.from_document({"n": 3})
    Sample(participant_count=3)
    """

    model_config = ConfigDict(validate_by_name=True, validate_by_alias=False)

    @classmethod
    def __pydantic_on_complete__(cls) -> None:
        """Raise `TypeError` if a field of a subclass has no stored key."""
        if field_names := [name for name, field in cls.model_fields.items() if field.alias is None]:
            raise TypeError(f"the fields {field_names} of {cls.__name__} have no stored key; add declare_key(...)")

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> Self:
        """Build a record from the parsed JSON `document`, or raise `pydantic.ValidationError` if it is invalid."""
        return cls.model_validate(document, by_alias=True, by_name=False)

    def to_document(self) -> dict[str, Any]:
        """Return the values of the fields by their stored keys."""
        return self.model_dump(by_alias=True)
