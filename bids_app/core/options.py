"""Declaration of options, and the settings that hold their values.

An option is declared once, as a field of a frozen dataclass. Its flag, TOML key, Python keyword, help text and
constraints all derive from that field. Modules of options import no large library, so that --help is fast.
"""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar


class FieldConstraints:
    """Constraints on a string or number, which pydantic reads from `Annotated` without being imported here."""

    def __init__(self, **constraints: Any) -> None:
        self.constraints = constraints

    def __get_pydantic_core_schema__(self, source: type, handler: Callable[[type], dict]) -> dict:
        return handler(source) | self.constraints


BidsLabel = Annotated[str, FieldConstraints(pattern=r"^[A-Za-z0-9+]+$")]
ColumnName = Annotated[str, FieldConstraints(strip_whitespace=True, to_lower=True, min_length=1)]


def declare_option(
    default: Any,
    help_text: str,
    metavar: str | None = None,
    aliases: tuple[str, ...] = (),
    implies: Mapping[str, Any] | None = None,
    **constraints: Any,
) -> Any:
    """Declare an option, as a dataclass field.

    Parameters
    ----------
    default : Any
        The default value, or a callable that computes it for each run.
    help_text : str
        The description in --help.
    metavar : str, optional
        The placeholder for the value in --help.
    aliases : tuple of str
        Flags other than the one derived from the field's name.
    implies : mapping, optional
        The values of other options, by field name, without which this one has no effect. Giving this option sets them
        with the same precedence.
    **constraints
        Keyword arguments of `pydantic.Field`, such as `ge`.
    """
    metadata = {"meaning": help_text, "metavar": metavar, "aliases": aliases, "implies": implies or {}, **constraints}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


def declare_argument(help_text: str) -> Any:
    """Declare a positional argument, which has no default."""
    return declare_option(MISSING, help_text)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base class of each component's options. Components share options by inheritance."""

    title: ClassVar[str] = "every level"  # the heading of its flags in --help
    __pydantic_config__: ClassVar[dict[str, bool]] = {"coerce_numbers_to_str": True, "allow_inf_nan": False}


def _get_default_nprocs() -> int:
    from bids_app.core.runtime.resources import count_available_cores  # imported late, since it imports numpy

    return count_available_cores()


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """The options of every analysis level."""

    nprocs: int = declare_option(
        _get_default_nprocs, "cores (default: all allowed)", "N", ("--n_cpus", "--n-cpus", "--nthreads"), ge=1, le=1024
    )
    work_dir: Path | None = declare_option(
        None, "for temporary files (default: a hidden folder in OUTPUT_DIR)", "D", ("-w",)
    )
    random_seed: int = declare_option(0, "for folds and permutations", "N", ge=0, lt=2**31)
    dry_run: bool = declare_option(False, "check the inputs, say what would be done, and write nothing")
    verbose: bool = declare_option(False, "say more, with tracebacks", aliases=("-v",))

    def derive_seed(self, key: object) -> int:
        """Derive a seed from `repr(key)`, so that the results of a pair or group do not depend on the others."""
        return zlib.crc32(repr((self.random_seed, key)).encode())


@dataclass(frozen=True)
class Settings:
    """The validated value of every option. Each component receives only its own, from `get_options`."""

    values: Mapping[str, Any]
    explicit_names: frozenset[str]  # the options whose values are not the declared defaults

    def get_options[OptionsType: Options](self, options_class: type[OptionsType]) -> OptionsType:
        return options_class(**{option.name: self.values[option.name] for option in fields(options_class)})

    def with_defaults(self, defaults: Mapping[str, Any]) -> Settings:
        """Return settings in which `defaults` replace the values of the options that were not given explicitly."""
        overrides = {name: value for name, value in defaults.items() if name not in self.explicit_names}
        return replace(self, values={**self.values, **overrides}, explicit_names=self.explicit_names | overrides.keys())
