"""The table of stored keys matches the classes of the saved model."""

from dataclasses import fields, is_dataclass
from typing import get_args, get_type_hints

from bids_app.group.prediction.model import SavedModel
from bids_app.group.prediction.schema import STORED_KEYS
from bids_app.group.prediction.storage import load_component_classes


def find_dataclasses(annotation):
    """Yield every dataclass that is reachable from `annotation`, including base classes."""
    if is_dataclass(annotation):
        yield from filter(is_dataclass, annotation.__mro__)
    for child in get_type_hints(annotation).values() if is_dataclass(annotation) else get_args(annotation):
        yield from find_dataclasses(child)


def get_declared_fields(dataclass_type):
    inherited = {field.name for base in dataclass_type.__bases__ if is_dataclass(base) for field in fields(base)}
    return {field.name for field in fields(dataclass_type)} - inherited


def test_stored_keys_cover_every_field_of_saved_model():
    """A field that is added or removed needs a stored key, a new format version and a migration."""
    stored_keys = dict(STORED_KEYS)
    dataclass_types = set(find_dataclasses(SavedModel))
    for component_class in load_component_classes().values():
        stored_keys |= component_class.stored_keys
        dataclass_types.update(find_dataclasses(component_class))
    expected = {dataclass_type: get_declared_fields(dataclass_type) for dataclass_type in dataclass_types}
    assert {dataclass_type: set(keys) for dataclass_type, keys in stored_keys.items()} == expected
