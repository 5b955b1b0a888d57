"""Reasons, notes and warnings as records, which become text only where they are displayed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from string.templatelib import Interpolation, Template, convert
from typing import Any

from bids_app.core.formatting import format_truncated_list, join_with_and

type ValueFormatters = Mapping[str, Callable[[Any], str]]

# Format specs that mark the kind of a parameter. A page passes formatters that give these their display names.
_NAME_SPECS = frozenset({"feature", "feature_set", "modality", "region", "variable"})


def _format_parameter(parameter: Interpolation, formatters: ValueFormatters) -> str:
    value = convert(parameter.value, parameter.conversion)
    spec = parameter.format_spec
    if isinstance(value, Message):
        return value.to_text(formatters)
    if spec in formatters:
        return formatters[spec](value)
    if spec == "and":
        return join_with_and(value)
    if spec.startswith("list"):
        max_count = spec.removeprefix("list")
        return format_truncated_list(value, int(max_count)) if max_count else format_truncated_list(value)
    return str(value) if spec in _NAME_SPECS else format(value, spec)


@dataclass(frozen=True, eq=False)
class Message:
    """A reason, note or warning. Code and tests read `code` and `parameters`, and never the text.

    Parameters
    ----------
    code : str
        Identifier of the kind of message, in snake case. It is unique in the project, and outputs may store it.
    template : Template
        A t-string, whose interpolations are the parameters. Beyond Python's format specs, `and` joins a collection
        as in a sentence, `list` truncates it (`list20` at 20 items), and `feature`, `feature_set`, `modality`,
        `region` and `variable` mark a name. A parameter may be another message, but not an iterator.

    Examples
    --------
    >>> session_ids = ["ses-1", "ses-2"]
    >>> message = Message("sessions_without_age", t"No age is given for {session_ids:and}.")
    >>> message.parameters
    {'session_ids': ['ses-1', 'ses-2']}
    >>> str(message)
    'No age is given for ses-1 and ses-2.'
    """

    code: str
    template: Template

    @property
    def parameters(self) -> dict[str, Any]:
        """The interpolated values, by their expressions in `template`."""
        return {parameter.expression: parameter.value for parameter in self.template.interpolations}

    def to_text(self, formatters: ValueFormatters | None = None) -> str:
        """Format the message. `formatters` maps a format spec to the function that formats such a parameter."""
        return "".join(
            part if isinstance(part, str) else _format_parameter(part, formatters or {}) for part in self.template
        )

    def __str__(self) -> str:
        return self.to_text()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Message) and (self.code, str(self)) == (other.code, str(other))

    def __hash__(self) -> int:
        return hash((self.code, str(self)))
