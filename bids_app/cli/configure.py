"""Merging flags, a configuration file and a protocol into validated settings."""

import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any, get_origin

from pydantic import TypeAdapter, ValidationError

from bids_app.cli.parser import OPTION_CLASSES, iter_option_fields
from bids_app.core.errors import UsageError
from bids_app.core.options import Settings
from bids_app.dataset.files import read_text
from bids_app.dataset.migrations.settings import is_saved_settings, migrate_settings

_LABEL_PREFIXES = {"participant_label": "sub-", "session_label": "ses-"}
_PROTOCOL_PATHS = {path.stem: path for path in Path(__file__).with_name("protocols").glob("*.toml")}
_get_type_adapter = cache(TypeAdapter)


def _read_toml(path: Path) -> dict[str, Any]:
    """Read the settings in `path`, by the names of their fields."""
    try:
        values = {key.replace("-", "_"): value for key, value in tomllib.loads(read_text(path)).items()}
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
    return migrate_settings(values)


def _format_validation_error(details: Mapping[str, Any]) -> str:
    """Format one item of `ValidationError.errors()`, with the option's name spelt as in its flag."""
    name = str(details["loc"][0]).replace("_", "-")
    return f"{name}: {details['msg'].removeprefix('Value error, ')}, but got {details['input']!r}"


def expand_home(value: Any) -> Any:
    """Expand a leading `~` in `value`, if it is a path or a tuple of paths. No shell does so for Python or TOML."""
    if isinstance(value, tuple):
        return tuple(map(expand_home, value))
    with suppress(RuntimeError):  # as in a shell, ~name is an ordinary path if there is no such user
        return value.expanduser() if isinstance(value, Path) else value
    return value


def validate_settings(option_classes: Iterable[type], user_values: Mapping[str, Any]) -> Settings:
    """Validate `user_values` against the fields of `option_classes`, and fill in the defaults.

    Raises
    ------
    UsageError
        Lists every invalid value and every unknown name.
    """
    values: dict[str, Any] = {}
    valid_names: set[str] = set()
    errors: list[str] = []
    for options_class in option_classes:
        names = {field.name for field in fields(options_class)}
        valid_names |= names
        class_values = {name: user_values[name] for name in names & user_values.keys()}
        try:
            values |= vars(_get_type_adapter(options_class).validate_python(class_values))
        except ValidationError as error:
            errors += map(_format_validation_error, error.errors())
    errors += [f"{name.replace('_', '-')} is not a setting" for name in user_values if name not in valid_names]
    if errors:
        # Classes that inherit a field each report its error.
        raise UsageError("; ".join(dict.fromkeys(errors)))
    return Settings({name: expand_home(value) for name, value in values.items()}, frozenset(user_values))


def _as_list(value: Any) -> list:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _normalise_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with a list for each option that takes several, and with the values that they imply."""
    normalised_values = dict(values)
    for _, field in iter_option_fields():
        if field.name in values:
            normalised_values = field.metadata["implies"] | normalised_values
            if get_origin(field.type) is tuple:
                normalised_values[field.name] = _as_list(values[field.name])
    return normalised_values


def _read_protocol(values: Mapping[str, Any]) -> dict[str, Any]:
    """Read the settings of the protocol that `values` name, if any. Its feature sets include their features tables."""
    path = _PROTOCOL_PATHS.get(str(values.get("protocol")))
    protocol = _normalise_values(_read_toml(path)) if path else {}
    if "features" in protocol:
        protocol["features"] += [Path(str(table)).stem for table in values.get("features_table", [])]
    return protocol


def _remove_protocol_values(saved_values: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return `saved_values` without those that their protocol gave, or that another protocol in `flags` sets.

    A saved file lists every setting, and would otherwise leave nothing for a protocol to set.
    """
    saved_protocol = _read_protocol(saved_values)
    new_protocol = _read_protocol(flags) if flags.get("protocol") != saved_values.get("protocol") else {}
    return {
        name: value
        for name, value in saved_values.items()
        if value != saved_protocol.get(name) and name not in new_protocol
    }


def resolve_settings(flags: Mapping[str, Any]) -> Settings:
    """Merge `flags` with the configuration file and the protocol that they name, and validate the result.

    Flags take precedence over the configuration file, and that over the protocol. A protocol in `flags` takes
    precedence over the settings that a run with another protocol, or none, saved.

    Parameters
    ----------
    flags : mapping
        The values that the user set, by field name. An option with several values may be given a single one.

    Raises
    ------
    UsageError
        If the configuration file is not valid TOML, or a name or a value is invalid.
    """
    flag_values = _normalise_values(flags)
    config_values = {}
    if "config" in flags:
        config_values = _normalise_values(_read_toml(expand_home(Path(flag_values.pop("config")))))
    if is_saved_settings(config_values):
        config_values = _remove_protocol_values(config_values, flag_values)
    values = config_values | flag_values
    values = _read_protocol(values) | values
    for name, prefix in _LABEL_PREFIXES.items():
        values[name] = [str(label).removeprefix(prefix).rstrip("/") for label in values.get(name, [])]
    return validate_settings(OPTION_CLASSES, values)
