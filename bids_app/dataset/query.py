"""Which files of a BIDS dataset a modality reads. `--help` imports this module, so it imports nothing heavy."""

from dataclasses import dataclass

from bids_app.core.measures import ModalityDefinition


@dataclass(frozen=True)
class ScanQuery:
    """The NIfTI images that have one of `suffixes` and lie in one of the directories `datatypes`."""

    label: str  # names these images in messages
    datatypes: tuple[str, ...]
    suffixes: tuple[str, ...]
    filter_key: str | None = None  # the key of --bids-filter-file that narrows the query

    @classmethod
    def from_definition(cls, definition: ModalityDefinition) -> ScanQuery:
        """Return the query for the images that the modality `definition` measures."""
        return cls(definition.abbreviation, (definition.datatype,), (definition.suffix,), definition.suffix.lower())
