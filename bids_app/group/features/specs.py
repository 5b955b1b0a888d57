"""Parsing of the names in --features into the definitions of feature sets."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bids_app.core.errors import UsageError
from bids_app.core.measures import BlockSpec
from bids_app.participant.registry import MODALITIES

if TYPE_CHECKING:
    from bids_app.core.atlases.pack import Atlas

# The user's atlases by name. Names alone suffice to parse feature sets, but not to look up their columns.
type UserAtlases = Mapping[str, Atlas] | Collection[str]

_CATALOGS = [modality.feature_sets for modality in MODALITIES.values()]
ALL_SKELETON_SETS = "skeleton"  # expands to one set for each of SKELETON_SPECS


@dataclass(frozen=True)
class FeatureSetSpec:
    """The definition of a feature set: one block, or several that are joined by column."""

    name: str
    blocks: tuple[BlockSpec, ...]

    @classmethod
    def from_blocks(cls, *blocks: BlockSpec) -> FeatureSetSpec:
        return cls("+".join(block.name for block in blocks), blocks)

    @property
    def modalities(self) -> tuple[str, ...]:
        return tuple(sorted({block.modality for block in self.blocks if block.modality}))


_SPECIAL_SPECS = [spec for catalog in _CATALOGS for spec in catalog.special_blocks]
_NAMED_SPECS = [spec for spec in _SPECIAL_SPECS if spec.kind != "bundled"]
_BUNDLED_SPECS = [
    *(spec for spec in _SPECIAL_SPECS if spec.kind == "bundled"),
    *(
        BlockSpec(f"{prefix}-{atlas}", "bundled", measures, atlas)
        for catalog in _CATALOGS
        for prefix, measures in catalog.measures_by_prefix.items()
        for atlas in catalog.atlases
    ),
]
_BUNDLED_NAMES_BY_CASEFOLD = {spec.name.casefold(): spec.name for spec in _BUNDLED_SPECS}
SKELETON_SPECS = tuple(spec for spec in _SPECIAL_SPECS if spec.kind == "skeleton")
DEFAULT_FEATURE_SETS = tuple(name for catalog in _CATALOGS for name in catalog.default_sets)
# Together with the default sets, these contain every regional measure.
ADDITIONAL_FEATURE_SETS = tuple(name for catalog in _CATALOGS for name in catalog.additional_sets)
USER_ATLAS_PREFIXES = tuple(prefix for catalog in _CATALOGS for prefix in catalog.user_atlas_prefixes)


def _list_region_names(atlases: UserAtlases, name: str) -> tuple[str, ...]:
    return tuple(atlases[name].region_names.values()) if isinstance(atlases, Mapping) else ()


def build_imaging_block_specs(atlases: UserAtlases) -> dict[str, BlockSpec]:
    """Return every block that can be measured from scans, by name.

    Any of the user's `atlases` replaces a bundled atlas of the same name.
    """
    specs = [*_NAMED_SPECS, *_BUNDLED_SPECS]
    for catalog in _CATALOGS:
        for prefix, measures in catalog.measures_by_prefix.items():
            specs += [
                BlockSpec(f"{prefix}-{name}", "atlas", measures, name, _list_region_names(atlases, name))
                for name in atlases
            ]
            specs.append(BlockSpec(f"{prefix}-roi", "roi", measures, catalog.atlases[0]))
            specs.append(BlockSpec(f"{prefix}-pca", "pca", measures))
    return {spec.name: spec for spec in specs}


class FeatureSetParser:
    """Parses the names of feature sets, for a study with the features tables `table_names` and the user's `atlases`."""

    def __init__(self, table_names: Collection[str], atlases: UserAtlases) -> None:
        self.table_names = list(table_names)
        self.atlas_names = list(atlases)
        table_specs = {name: BlockSpec(name, "table") for name in table_names}
        self.block_specs = build_imaging_block_specs(atlases) | table_specs

    def check_name_conflicts(self, modalities: Collection[str]) -> None:
        """Raise `UsageError` if an atlas or a table makes a name ambiguous in a study with scans of `modalities`."""
        for name in self.atlas_names:
            if name in ("roi", "pca") or "+" in name or self.atlas_names.count(name) > 1:
                raise UsageError(f"an atlas takes its file's name, and gm-{name} would be ambiguous; rename the file")
        imaging_specs = build_imaging_block_specs(self.atlas_names) | {ALL_SKELETON_SETS: SKELETON_SPECS[0]}
        for name in self.table_names:
            is_joined_set = "+" in name and all(block_name in self.block_specs for block_name in name.split("+"))
            if is_joined_set or (name in imaging_specs and imaging_specs[name].modality in modalities):
                raise UsageError(
                    f"a features table takes its file's name, and {name} is also the name of one of this study's "
                    "feature sets; rename the file"
                )

    def _parse_block_name(self, name: str) -> BlockSpec:
        name = name if name in self.block_specs else _BUNDLED_NAMES_BY_CASEFOLD.get(name.casefold(), name)
        if name not in self.block_specs:
            fixed_names = [*(spec.name for spec in _NAMED_SPECS), ALL_SKELETON_SETS, *self.table_names]
            prefixes = [prefix for catalog in _CATALOGS for prefix in catalog.measures_by_prefix]
            raise UsageError(
                f"there is no feature set {name!r}. Expected {', '.join(fixed_names)}; "
                f"one of {', '.join(prefixes)} followed by -{' or -'.join(['roi', 'pca', *self.atlas_names])}; or a "
                "measure and a bundled atlas that has it, such as volumes-Neuromorphometrics or dti-JHU"
            )
        return self.block_specs[name]

    def parse_feature_sets(self, *names: str) -> list[FeatureSetSpec]:
        """Return the distinct sets that `names` denote, in order. Raises `UsageError` for an unknown name."""
        specs = []
        for name in names:
            if name in self.table_names:
                specs.append(FeatureSetSpec.from_blocks(self.block_specs[name]))
            elif name == ALL_SKELETON_SETS:
                specs += map(FeatureSetSpec.from_blocks, SKELETON_SPECS)
            else:
                specs.append(FeatureSetSpec.from_blocks(*map(self._parse_block_name, name.split("+"))))
        return list(dict.fromkeys(specs))
