"""The command line of `parkscan`, which is built from the option classes that each level reads."""

import argparse
import logging
from collections.abc import Collection, Iterator
from dataclasses import MISSING, Field, fields
from itertools import chain
from types import UnionType
from typing import Annotated, Any, Literal, NoReturn, get_args, get_origin

from bids_app import __version__
from bids_app.core.errors import UnknownLevelError, UsageError
from bids_app.core.options import Options, RunOptions
from bids_app.dataset.options import SelectionOptions
from bids_app.group.registry import ANALYSES, GroupOptions
from bids_app.group.study.options import PredictOptions, StudyOptions
from bids_app.participant.options import ScanOptions

log = logging.getLogger(__name__)

OPTION_CLASSES_BY_LEVEL = {
    "participant": (ScanOptions,),
    "group": (GroupOptions, StudyOptions, *(analysis.options_class for analysis in ANALYSES)),
    "predict": (ScanOptions, PredictOptions),
}
ANALYSIS_LEVELS = tuple(OPTION_CLASSES_BY_LEVEL)
OPTION_CLASSES = tuple(dict.fromkeys(chain([SelectionOptions, RunOptions], *OPTION_CLASSES_BY_LEVEL.values())))


class CommandParser(argparse.ArgumentParser):
    """A parser that raises `UsageError` instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\nSee {self.prog} --help.")


def validate_level(level: str) -> str:
    """Return `level`, or raise `UnknownLevelError`, which has its own exit code."""
    if level not in ANALYSIS_LEVELS:
        raise UnknownLevelError(f"unknown level {level!r}; expected {' or '.join(ANALYSIS_LEVELS)}")
    return level


def iter_option_fields() -> Iterator[tuple[str, Field]]:
    """Yield the field of every option once, with the title of the class that declares it."""
    declaring_classes = dict.fromkeys(
        base
        for options_class in OPTION_CLASSES
        for base in reversed(options_class.__mro__)
        if issubclass(base, Options)
    )
    for options_class in declaring_classes:
        for field in fields(options_class):
            if field.name in options_class.__annotations__:
                yield options_class.title, field


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _infer_argument_keywords(annotation: Any) -> dict[str, Any]:
    """Return the keywords of `add_argument` that parse a field of the type `annotation`."""
    origin = get_origin(annotation)
    type_arguments = get_args(annotation)
    if origin is tuple:
        return {"nargs": "+"} | _infer_argument_keywords(type_arguments[0])
    if origin in (UnionType, Annotated):
        return _infer_argument_keywords(type_arguments[0])
    if origin is Literal:
        return {"choices": type_arguments}
    if annotation is bool:
        return {"action": "store_true"}
    return {"type": annotation} if annotation in (int, float) else {}


def _is_positional(field: Field) -> bool:
    return field.default is MISSING and field.default_factory is MISSING


def _format_help(field: Field) -> str:
    """Return the help text of `field` with its default, escaped for argparse's % formatting."""
    help_text = field.metadata["meaning"].replace("%", "%%")
    default = field.default
    if default in (MISSING, None, ()) or default is False:
        return help_text
    default_text = " ".join(map(str, default)) if isinstance(default, tuple) else default
    return f"{help_text} (default: {default_text})"


def add_option(argument_group: argparse._ArgumentGroup, field: Field, **keywords: Any) -> None:
    """Add the flags of `field`. Any `keywords` of `add_argument` replace those that its type implies."""
    keywords = keywords or _infer_argument_keywords(field.type)
    if metavar := field.metadata["metavar"]:
        keywords["metavar"] = metavar
    flags = (format_flag(field.name), *field.metadata["aliases"])
    argument_group.add_argument(*flags, help=_format_help(field), **keywords)


def build_parser() -> CommandParser:
    """Build the parser of `parkscan`. Its result omits absent flags, so that a TOML file can supply them."""
    parser = CommandParser(
        "parkscan",
        usage="%(prog)s BIDS_DIR OUTPUT_DIR {participant,group,predict} [options]",
        description="From raw T1w and diffusion MRI to a cross-validated diagnosis. For research use only.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for _, field in iter_option_fields():
        if _is_positional(field):
            parser.add_argument(field.name, metavar=field.name.upper(), help=_format_help(field))
    parser.add_argument(
        "analysis_level",
        metavar="LEVEL",
        help="participant measures each scan; group compares people; predict scores new ones",
    )
    parser.add_argument("--version", action="version", version=f"parkscan {__version__}")
    argument_groups = {}
    for title, field in iter_option_fields():
        if _is_positional(field):
            continue
        if title not in argument_groups:
            argument_groups[title] = parser.add_argument_group(title)
        add_option(argument_groups[title], field)
    argument_groups[Options.title].add_argument(
        "--config", metavar="F.toml", help="settings by their flags' names; flags win"
    )
    return parser


def _collect_option_names(*levels: str) -> set[str]:
    return {
        field.name
        for level in levels
        for options_class in OPTION_CLASSES_BY_LEVEL[level]
        for field in fields(options_class)
    }


def find_unused_options(*levels: str) -> set[str]:
    """Return the names of the options that none of `levels` reads."""
    return _collect_option_names(*ANALYSIS_LEVELS) - _collect_option_names(*levels)


def check_level_flags(names: Collection[str], *levels: str) -> None:
    """Warn about each option in `names` that none of `levels` reads.

    That is no error, because launchers pass the same flags to a study's participant and group jobs.

    Raises
    ------
    UsageError
        If such an option belongs to the predict level alone: a user who passes a model expects it to be applied.
    """
    unused_names = find_unused_options(*levels).intersection(names)
    current_levels = " or ".join(levels)
    if predict_only_names := unused_names & find_unused_options("participant", "group"):
        flag = format_flag(min(predict_only_names))
        raise UsageError(f"{flag} belongs to the predict level, and not to {current_levels}; run predict, or omit it")
    for name in sorted(unused_names):
        other_levels = " and ".join(level for level in ANALYSIS_LEVELS if name in _collect_option_names(level))
        log.warning(
            "%s is unused at the %s level; it is an option of %s", format_flag(name), current_levels, other_levels
        )
