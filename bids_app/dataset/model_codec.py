"""Conversion between a tree of dataclasses and a JSON document with named arrays.

Types come from the dataclasses' annotations and keys from a table, so a document names neither a class nor a field.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, TypeAliasType, TypedDict, get_args, get_origin, get_type_hints

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    PlainSerializer,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    WrapSerializer,
)

type KeyTable = Mapping[type, Mapping[str, str]]


def _store_array(array: np.ndarray, info: SerializationInfo[dict[str, np.ndarray]]) -> str:
    """Add `array` to the arrays in `info.context`, and return its name there."""
    array_name = f"a{len(info.context)}"
    info.context[array_name] = array
    return array_name


def _load_array(array_name: str, info: ValidationInfo[Mapping[str, np.ndarray]]) -> np.ndarray:
    """Return the array that `info.context` holds under `array_name`."""
    if array_name not in info.context:
        raise ValueError(f"there is no array named {array_name!r}")
    return info.context[array_name]


def _serialise_scalar(value: Any, serialise: SerializerFunctionWrapHandler) -> Any:
    """Serialise `value`, after converting a NumPy scalar to the equivalent Python type."""
    return serialise(value.item() if isinstance(value, np.generic) else value)


_StoredArray = Annotated[str, AfterValidator(_load_array), PlainSerializer(_store_array)]
# JSON has no non-finite numbers. They are written as null, which a `float` field reads as NaN.
_StoredFloat = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]


class ModelCodec[Root]:
    """Serialise and validate a tree of dataclasses under keys that are independent of its field names.

    Parameters
    ----------
    root_type : type
        The dataclass at the root. A field may hold a dataclass, a `numpy.ndarray`, a type that pydantic supports, or
        a container or union of these. No dataclass may contain its own type.
    stored_keys : mapping
        `{dataclass: {field_name: stored_key}}`, with every field of every dataclass in the tree. A subclass inherits
        the keys of its base classes.
    subclasses : mapping, optional
        `{base_class: {key: dataclass}}`. In a field of the type `dict[str, base_class]`, each key is optional and
        determines the class of its value.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> @dataclass
    ... class Line:
    ...     slopes: np.ndarray
    ...     intercept: float
    >>> codec = ModelCodec(Line, {Line: {"slopes": "w", "intercept": "b"}})
    >>> arrays = {}
    >>> document = codec.encode(Line(np.ones(2), 0.5), arrays)
    >>> document
    {'w': 'a0', 'b': 0.5}
    >>> codec.decode(document, arrays)
    Line(slopes=array([1., 1.]), intercept=0.5)
    """

    def __init__(
        self, root_type: type[Root], stored_keys: KeyTable, subclasses: Mapping[type, Mapping[str, type]] | None = None
    ) -> None:
        self._root_type = root_type
        self._stored_keys = stored_keys
        self._subclasses = subclasses or {}

    def encode(self, value: Root, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        """Convert `value` to a document of JSON types.

        Parameters
        ----------
        value : Root
            The tree to serialise.
        arrays : dict of str to numpy.ndarray
            Receives the arrays of `value`, under the names that the document has in their positions. Several codecs
            can share one dictionary.

        Raises
        ------
        TypeError
            If `stored_keys` does not give each field exactly one key of its own.
        """
        return json.loads(self._adapter.dump_json(value, context=arrays))

    def decode(self, document: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Root:
        """Validate `document` and build the tree that it describes.

        Parameters
        ----------
        document : mapping
            The result of `encode`. Every key is required, even if its field has a default. Other keys are ignored.
        arrays : mapping of str to numpy.ndarray
            The arrays that `document` names.

        Raises
        ------
        ValueError
            If a key is missing or a value is invalid. The message gives the path of the first such key.
        TypeError
            If `stored_keys` does not give each field exactly one key of its own.
        """
        try:
            return self._adapter.validate_python(document, context=arrays)
        except ValidationError as error:
            first_error = error.errors()[0]
            key_path = ".".join(map(str, first_error["loc"]))
            raise ValueError(f"{key_path}: {first_error['msg']}") from error

    @cached_property
    def _adapter(self) -> TypeAdapter[Root]:
        return TypeAdapter(self._convert_annotation(self._root_type))

    def _convert_annotation(self, annotation: Any) -> Any:
        """Return `annotation` with every dataclass, array and scalar in it replaced by its stored type."""
        if isinstance(annotation, TypeAliasType):
            return self._convert_annotation(annotation.__value__)
        origin = get_origin(annotation)
        if annotation is np.ndarray or origin is np.ndarray:
            return _StoredArray
        if annotation in (bool, int, float, str, Any):
            return Annotated[_StoredFloat if annotation is float else annotation, WrapSerializer(_serialise_scalar)]
        if isinstance(annotation, type) and is_dataclass(annotation):
            return self._convert_dataclass(annotation)
        if origin is dict and (classes := self._subclasses.get(get_args(annotation)[1])) is not None:
            stored_types = {key: self._convert_dataclass(subclass) for key, subclass in classes.items()}
            return TypedDict("Subclasses", stored_types, total=False)  # type: ignore[operator]
        if origin is None or origin is Literal:
            return annotation
        return origin[tuple(self._convert_annotation(argument) for argument in get_args(annotation))]

    def _convert_dataclass(self, dataclass_type: type) -> Any:
        """Return a `TypedDict` of the stored keys, annotated with the conversions to and from `dataclass_type`."""
        keys = self._get_stored_keys(dataclass_type)
        annotations = get_type_hints(dataclass_type)
        stored_types = {key: self._convert_annotation(annotations[name]) for name, key in keys.items()}
        stored_type = TypedDict(dataclass_type.__name__, stored_types)  # type: ignore[misc]

        def build_instance(values: dict[str, Any]) -> Any:
            return dataclass_type(**{name: values[key] for name, key in keys.items()})

        def serialise_instance(instance: Any, serialise: SerializerFunctionWrapHandler) -> Any:
            if not isinstance(instance, dataclass_type):  # In a union, pydantic then tries the next type.
                raise TypeError(f"expected {dataclass_type.__name__}, got {type(instance).__name__}")
            return serialise({key: getattr(instance, name) for name, key in keys.items()})

        return Annotated[stored_type, AfterValidator(build_instance), WrapSerializer(serialise_instance)]

    def _get_stored_keys(self, dataclass_type: type) -> dict[str, str]:
        """Return `{field_name: stored_key}` for the fields of `dataclass_type`, including inherited ones."""
        keys: dict[str, str] = {}
        for base in reversed(dataclass_type.__mro__):
            keys |= self._stored_keys.get(base, {})
        field_names = [field.name for field in fields(dataclass_type) if field.init]
        if keys.keys() != set(field_names) or len(set(keys.values())) < len(keys):
            raise TypeError(
                f"stored_keys must map each field of {dataclass_type.__name__}, {field_names}, to a distinct key; "
                f"got {keys}"
            )
        return keys
