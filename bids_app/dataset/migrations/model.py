"""Conversion and consistency checks of saved models of formats 1 and 2."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from bids_app.core.measures import get_covariate_stages
from bids_app.dataset import files
from bids_app.dataset.migrations.status import FORMAT_1_METHODS

type _Document = dict[str, Any]
type _Arrays = dict[str, np.ndarray]

# Models of these formats have no checksum of `model.json`.
LEGACY_MODEL_FORMATS = (1, 2)
_CLASSIFIER_NAMES = ("all", "anat", "dwi", "tables")
_DERIVED_VARIABLES = ("age squared", "motion (anat)", "motion (dwi)")
_ROUNDING_TOLERANCE = 1e-9
# For each top-level key of format 2 that became a component: the component's name, and the key within it.
_FORMAT_3_COMPONENT_KEYS = {
    "classifiers": ("classify", "classifiers"),
    "stagings": ("stage", "models"),
    "subtypes": ("subtype", "models"),
}


def compute_legacy_model_digest(path: Path) -> str:
    """Return the digest that identifies a model of format 1 or 2 in the predictions that were made with it.

    Parameters
    ----------
    path : Path
        The model's `model.json`, whose bytes are hashed.
    """
    return files.hash_file(path)


def migrate_model(content: _Document, arrays: _Arrays) -> _Document:
    """Check a model of format 1 or 2 for internal consistency, and convert it to the current format.

    Parameters
    ----------
    content : dict
        The parsed `model.json`.
    arrays : dict of str to numpy.ndarray
        The content of `arrays.npz`. Arrays that the model's format lacks are added to it.

    Raises
    ------
    ValueError
        If a key is missing, or a value has the wrong type or contradicts another.
    """
    if unused_names := arrays.keys() - set(_iterate_strings(content)):
        raise ValueError(f"no key refers to the array {min(unused_names)!r}")
    format_version = content["format_version"]
    try:
        if format_version == 1:
            content = _upgrade_format_1_model(content, arrays)
        _check_model(_ModelNode(content, arrays), format_version)
    except KeyError as error:
        raise ValueError(f"{error} is missing") from error
    except (TypeError, AttributeError, IndexError, OverflowError) as error:
        raise ValueError(f"a value has the wrong type or size: {error}") from error
    return _upgrade_format_2_model(content, arrays)


def add_borrowed_versions(model: _Document) -> _Document:
    """Return `model` with `dwi.tissues` in `methods`, if it has no such key but had series corrected against a T1w.

    Until that key was stored, the stages `diffusion` and `tissues` always had the same version.
    """
    methods = model.get("methods", {})
    if "diffusion" not in methods or not any('"distortion": "t1w"' in protocol for protocol in model["protocols"]):
        return model
    return model | {"methods": {"dwi.tissues": methods["diffusion"]} | methods}


def _upgrade_format_2_block(block: _Document, arrays: _Arrays) -> _Document:
    """Add the parameters that keep the norms of `block` continuous and symmetric, with one variance curve for age."""
    if (norms := block["norms"]) is None:
        return block
    feature_count, term_count = arrays[norms["coefficients"]].shape
    added_arrays = {
        "skew": {
            "curvatures": np.zeros(feature_count),
            "centres": np.zeros(feature_count),
            "scales": np.ones(feature_count),
        },
        "support": {
            "bounds": np.outer([-np.inf, np.inf], np.ones(feature_count)),
            "is_count": np.zeros(feature_count, bool),
            "has_point_mass": np.zeros(feature_count, bool),
            "zero_coefficients": np.zeros((feature_count, term_count)),
        },
        "widths": {"by_age": np.outer(arrays[norms["widths"]["by_age"]], np.ones(feature_count))},
    }
    upgraded_parts = {
        part: norms.get(part, {}) | {key: _add_array(arrays, array) for key, array in part_arrays.items()}
        for part, part_arrays in added_arrays.items()
    }
    return block | {"norms": norms | upgraded_parts | {"square_correlation": None}}


def _upgrade_format_2_model(model: _Document, arrays: _Arrays) -> _Document:
    """Return `model` in format 3, which stores each analysis's models under its name in `components`."""
    components = {
        analysis_name: {component_key: model[key]}
        for key, (analysis_name, component_key) in _FORMAT_3_COMPONENT_KEYS.items()
        if model[key]
    }
    blocks = {name: _upgrade_format_2_block(block, arrays) for name, block in model["blocks"].items()}
    return model | {"format_version": 3, "components": components, "blocks": blocks}


# Conversion of a model from format 1 to format 2.


def _add_array(arrays: _Arrays, array: np.ndarray) -> str:
    """Add `array` to `arrays` under a name that no stored array has, and return that name."""
    array_name = f"added {len(arrays)}"
    arrays[array_name] = array
    return array_name


def _upgrade_adjustment(adjustment: _Document, arrays: _Arrays) -> _Document:
    """Add empty site effects to `adjustment`."""
    feature_count = len(arrays[adjustment["feature_means"]])
    array_name = _add_array(arrays, np.zeros((0, feature_count)))
    return adjustment | {"site_shifts": array_name, "site_factors": array_name}


def _upgrade_classifier(classifier: _Document, arrays: _Arrays) -> _Document:
    """Convert `classifier` to an ensemble of one member, which imputes missing values as it did in training."""
    pairs = [
        pair | {"adjustment": _upgrade_adjustment(pair["adjustment"], arrays), "fills_gaps": True}
        for pair in classifier["pairs"]
    ]
    member = classifier | {
        "terms": {"coding": classifier["coding"], "sites": []},
        "pairs": pairs,
        "shares": _add_array(arrays, np.ones(len(pairs))),
    }
    min_group_size = min(classifier["record"]["people"].values())
    record = classifier["record"] | {"least_effective": min_group_size, "pairs": []}
    return classifier | {"members": [member], "record": record, "likeness": None}


def _upgrade_staging(staging: _Document, arrays: _Arrays) -> _Document:
    """Mark the event order of `staging` as untested.

    The `supported` flag of format 1 meant a stable order, which a fixed pattern also has, so it implies no `verdict`.
    """
    norms = staging["model"]["norms"]
    upgraded_norms = norms | {"adjustment": _upgrade_adjustment(norms["adjustment"], arrays)}
    return staging | {"verdict": "untested", "model": staging["model"] | {"norms": upgraded_norms}}


def _upgrade_block(block: _Document, arrays: _Arrays) -> _Document:
    """Add the parameters that keep the norms of `block` linear in age and of constant variance."""
    if (norms := block["norms"]) is None:
        return block
    feature_count = len(arrays[norms["sds"]])
    site_count = len(norms["coding"]["levels"].get("site", []))
    upgraded_norms = norms | {
        "knots": _add_array(arrays, np.empty(0)),
        "log_offsets": _add_array(arrays, np.zeros(feature_count)),
        "between_sites": _add_array(arrays, np.zeros(feature_count)),
        "widths": {
            "by_age": _add_array(arrays, np.zeros(2)),
            "by_site": _add_array(arrays, np.ones((site_count + 1, feature_count))),
        },
    }
    return block | {"norms": upgraded_norms}


def _collect_levels(model: _Document) -> dict[str, dict[str, str]]:
    """Collect the levels of the dataset's categorical variables, which format 1 recorded only in each component."""
    levels_by_variable: dict[str, dict[str, str]] = {}
    norms = [block["norms"] for block in model["blocks"].values() if block["norms"]]
    for component in (*model["classifiers"], *model["stagings"].values(), *norms):
        for name, levels in component["coding"]["levels"].items():
            if levels and name in model["from_columns"]:
                levels_by_variable.setdefault(name, {}).update(dict.fromkeys(levels, ""))
    return levels_by_variable


def _upgrade_format_1_model(model: _Document, arrays: _Arrays) -> _Document:
    """Return `model` in format 2, and add the new arrays to `arrays`."""
    processing_settings = {
        modality: {name: value for name, value in settings.items() if name != "version"}
        for modality, settings in model["recipes"].items()
    }
    stages = get_covariate_stages(model["ranges"].keys() - model["from_columns"])
    stages |= {stage for modality in processing_settings for stage in FORMAT_1_METHODS[modality]}
    return model | {
        "format_version": 2,
        "recipes": processing_settings,
        "methods": dict.fromkeys(sorted(stages), 1),
        "blocks": {name: _upgrade_block(block, arrays) for name, block in model["blocks"].items()},
        "classifiers": [_upgrade_classifier(classifier, arrays) for classifier in model["classifiers"]],
        "stagings": {group: _upgrade_staging(staging, arrays) for group, staging in model["stagings"].items()},
        "levels": _collect_levels(model),
        "advances_age": False,
        "subtypes": {},
        "water_fit": None,
    }


# Consistency checks of a model in format 2. Each holds for every model that 0.1.0 or 0.2.0 can write.


def _iterate_strings(value: Any) -> Iterator[str]:
    """Yield every string in the JSON `value`, except the keys of objects."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)


@dataclass(frozen=True)
class _ModelNode:
    """A value in `model.json`. Its checks raise `ValueError` with the value's `key_path`."""

    value: Any
    arrays: _Arrays
    key_path: tuple[str | int, ...] = ()

    def __getitem__(self, key: str | int) -> _ModelNode:
        return _ModelNode(self.value[key], self.arrays, (*self.key_path, key))

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[_ModelNode]:
        """Iterate over the items of a list, or the values of an object."""
        return (self[key] for key in (self.value if isinstance(self.value, dict) else range(len(self))))

    def require(self, is_valid: object, expected: str) -> None:
        """Raise `ValueError` with the description `expected`, unless `is_valid` is true."""
        if not is_valid:
            raise ValueError(f"{'.'.join(map(str, self.key_path))}: expected {expected}")

    def check_length(self, length: int) -> None:
        self.require(len(self) == length, f"{length} items, got {len(self)}")

    def check_choice(self, choices: Collection[str | None]) -> None:
        self.require(self.value in choices, f"one of {list(choices)}, got {self.value!r}")

    def check_names(self, choices: Collection[str] | None = None) -> None:
        """Check that the items of a list, or the keys of an object, are distinct and among `choices` if given."""
        self.require(len(set(self.value)) == len(self), "distinct names")
        if choices is not None:
            self.require(set(self.value) <= set(choices), f"names among {list(choices)}, got {list(self.value)}")

    def check_number(self, minimum: float = -math.inf, maximum: float = math.inf, *, nullable: bool = False) -> None:
        """Check for a finite number from `minimum` to `maximum`, or for null (NaN) if `nullable`."""
        if self.value is None and nullable:
            return
        is_finite = self.value is not None and math.isfinite(self.value)
        self.require(
            is_finite and minimum - _ROUNDING_TOLERANCE <= self.value <= maximum + _ROUNDING_TOLERANCE,
            f"a finite number in [{minimum:g}, {maximum:g}], got {self.value}",
        )

    def check_array(self, *shape: int | None) -> np.ndarray:
        """Return the array that this value names, after checking its `shape`, in which None matches any size."""
        array = self.arrays[self.value]
        is_matching = array.ndim == len(shape) and all(
            expected in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
        )
        self.require(is_matching, f"an array of shape {shape}, got {array.shape}")
        return array

    def check_scales(self, *shape: int | None) -> None:
        """Check for an array of `shape` with no negative or infinite value. Zero or NaN marks an unusable feature."""
        scales = self.check_array(*shape)
        self.require(not ((scales < 0) | np.isinf(scales)).any(), "no negative or infinite scale")

    def check_indices(self, item_count: int, *shape: int | None) -> np.ndarray:
        """Return the array that this value names, after checking that it has `shape` and indexes `item_count` items."""
        indices = self.check_array(*shape)
        is_integer = np.issubdtype(indices.dtype, np.integer)
        self.require(is_integer and ((indices >= 0) & (indices < item_count)).all(), f"indices below {item_count}")
        return indices


def _check_model(model: _ModelNode, format_version: int) -> None:
    """Check the top-level keys and each component of `model`, which was stored in `format_version`."""
    groups = model["groups"]
    groups.check_names()
    groups.require(len(groups), "at least one group")
    has_norms = any(block["norms"].value for block in model["blocks"])
    # `groups` lacks a control group that only format 1's norms used, or that was too small for any component.
    if (has_norms and format_version > 1) or model["stagings"] or model["subtypes"]:
        model["control"].check_choice([*groups.value, None])

    model["recipes"].check_names(FORMAT_1_METHODS)
    for settings in model["recipes"]:
        if "b0_threshold" in settings.value:
            settings["b0_threshold"].check_number(0)
    model["methods"].check_names([stage for stages in FORMAT_1_METHODS.values() for stage in stages])
    for version in model["methods"]:
        version.check_number(1, 2)
    for rule in model["rules"]:
        rule["limit"].check_number(0, nullable=True)
        rule["verdict"].check_choice(("excluded", "flagged"))
    model["from_columns"].check_names(model["variables"].value)
    model["levels"].check_names(model["from_columns"].value)
    for value_range in model["ranges"]:
        value_range.check_length(2)
        value_range.require(None in value_range.value or value_range[0].value <= value_range[1].value, "low <= high")

    _check_references(model["references"])
    for block in model["blocks"]:
        _check_block(block, model)
    for classifier in model["classifiers"]:
        _check_classifier(classifier, model)
    for key, check_component in (("stagings", _check_staging), ("subtypes", _check_subtypes)):
        model[key].check_names([group for group in groups.value if group != model["control"].value])
        for component in model[key]:
            check_component(component, model)


def _check_volume(volume: _ModelNode, *leading_shape: int | None) -> np.ndarray:
    """Return the data of `volume`, after checking that three spatial axes follow `leading_shape`."""
    volume["affine"].check_array(4, 4)
    return volume["data"].check_array(*leading_shape, None, None, None)


def _check_references(references: _ModelNode) -> None:
    """Check the templates, skeleton and atlases in `references`."""
    references["templates"].check_names(FORMAT_1_METHODS)
    for template in references["templates"]:
        _check_volume(template["image"], None)
        _check_volume(template["from_standard"]["field"], 3)
        template["from_standard"]["affine"].check_array(4, 4)
    if (skeleton := references["skeleton"]).value is not None:
        voxel_count = int(np.count_nonzero(_check_volume(skeleton["mask"])))
        skeleton["axes"].check_array(voxel_count)
        skeleton["reach"].check_array(2, voxel_count)
    for atlas in references["atlases"]:
        _check_volume(atlas["labels"])


def _count_features(block_name: _ModelNode, model: _ModelNode) -> int:
    """Return the number of features in the block of `model` that `block_name` refers to."""
    block_name.check_choice(model["blocks"].value)
    return len(model["blocks"][block_name.value]["spread"]["centre"].check_array(None))


def _count_covariates(coding: _ModelNode, model: _ModelNode) -> int:
    """Return the number of design columns in `coding`, after checking its variables against those of `model`."""
    coding["levels"].check_names([*model["variables"].value, *_DERIVED_VARIABLES])
    covariate_count = 0
    for levels in coding["levels"]:
        levels.check_names()
        if not levels:
            covariate_count += 1
        else:
            covariate_count += len(levels) if len(levels) > 2 else len(levels) - 1
    return covariate_count


def _check_modalities(modalities: _ModelNode, block_names: list[str], model: _ModelNode) -> None:
    """Check that `modalities` is a sorted list of known modalities that includes those of `block_names`."""
    required_modalities = {model["blocks"][name]["modality"].value for name in block_names} - {None}
    modalities.check_names(FORMAT_1_METHODS)
    expected = sorted(required_modalities.union(modalities.value))
    modalities.require(modalities.value == expected, f"{expected}, got {modalities.value}")


def _check_block(block: _ModelNode, model: _ModelNode) -> None:
    """Check the columns, the training distribution and the norms of `block`."""
    block["modality"].check_choice([*model["recipes"].value, None])
    distribution = block["spread"]
    feature_count = len(distribution["centre"].check_array(None))
    distribution["limit"].check_number(0, nullable=True)
    if block["columns"].value is None:
        block["columns"].require(block["modality"].value and not block["norms"].value, "a list of column names")
        # A PCA block has a mask, and one scale for all of its voxels.
        is_pca = str(block.key_path[-1]).endswith("-pca")
        references = model["references"]
        if is_pca:
            references["masks"][block.key_path[-1]].check_array(None, None, None)
        else:
            references["skeleton"].require(references["skeleton"].value, "a skeleton")
        distribution["scale"].check_scales(1 if is_pca else feature_count)
        return
    block["columns"].check_length(feature_count)
    block["columns"].check_names()
    distribution["scale"].check_scales(feature_count)
    if block["norms"].value is not None:
        _check_norms(block["norms"], feature_count, model)


def _check_norms(norms: _ModelNode, feature_count: int, model: _ModelNode) -> None:
    """Check the normative model `norms` of a block with `feature_count` features."""
    inner_knot_count = max(len(norms["knots"].check_array(None)) - 2, 0)
    covariate_count = _count_covariates(norms["coding"], model) + inner_knot_count
    term_count = covariate_count + 1
    site_count = len(norms["coding"]["levels"].value.get("site", []))
    pattern_count = len(norms["leverages"].check_array(None, term_count, term_count))
    norms["covariate_means"].check_array(covariate_count)
    norms["coefficients"].check_array(feature_count, term_count)
    norms["pattern"].check_indices(pattern_count, feature_count)
    norms["freedom"].check_array(pattern_count)
    norms["sds"].check_scales(feature_count)
    norms["log_offsets"].check_array(feature_count)
    norms["between_sites"].check_array(feature_count)
    norms["widths"]["by_age"].check_array(2)
    norms["widths"]["by_site"].check_array(site_count + 1, feature_count)


def _check_adjustment(adjustment: _ModelNode, feature_count: int, covariate_count: int, site_count: int) -> None:
    """Check the arrays of `adjustment` against `feature_count`, `covariate_count` and `site_count`."""
    adjustment["feature_means"].check_array(feature_count)
    adjustment["covariate_means"].check_array(covariate_count)
    adjustment["slopes"].check_array(covariate_count, feature_count)
    adjustment["scale"].check_scales(feature_count)
    adjustment["site_shifts"].check_array(site_count, feature_count)
    adjustment["site_factors"].check_array(site_count, feature_count)


def _count_terms(terms: _ModelNode, model: _ModelNode) -> tuple[int, int]:
    """Return the numbers of covariates and of sites in `terms`, after checking its levels against `model`."""
    levels_by_variable = model["levels"].value
    terms["sites"].check_names(levels_by_variable.get("site"))
    for name in terms["coding"]["levels"].value:
        terms["coding"]["levels"][name].check_names(levels_by_variable.get(name))
    return _count_covariates(terms["coding"], model), len(terms["sites"])


def _check_classifier(classifier: _ModelNode, model: _ModelNode) -> None:
    """Check the metrics, the ensemble members and the novelty detector of `classifier`."""
    classifier["name"].check_choice(_CLASSIFIER_NAMES)
    group_sizes = classifier["record"]["people"]
    groups = list(group_sizes.value)
    # This order assigns each pairwise model to its two groups.
    is_subsequence = groups == [group for group in model["groups"].value if group in groups]
    group_sizes.require(is_subsequence, f"groups among {model['groups'].value}, in that order, got {groups}")
    pair_count = math.comb(len(groups), 2)
    classifier["slopes"].check_array(pair_count)
    _check_metrics(classifier["record"], groups)

    classifier["members"].require(len(classifier["members"]), "at least one member")
    for member in classifier["members"]:
        member["shares"].check_scales(pair_count)
        member["pairs"].check_length(pair_count)
        for pair in member["pairs"]:
            _check_pair_model(pair, member, model)

    if (detector := classifier["likeness"]).value is not None:
        feature_count = sum(_count_features(name, model) for name in detector["blocks"])
        _check_modalities(detector["modalities"], detector["blocks"].value, model)
        _check_adjustment(detector["groups"]["adjustment"], feature_count, *_count_terms(detector["terms"], model))
        detector["groups"]["centres"].check_array(len(groups), feature_count)
        detector["groups"]["precision"].check_array(feature_count, feature_count)
        detector["groups"]["limit"].check_number(0, nullable=True)


def _check_metrics(metrics: _ModelNode, groups: list[str]) -> None:
    """Check the cross-validation `metrics` of a classifier of `groups`."""
    for group_size in metrics["people"]:
        group_size.check_number(1)
    metrics["least_effective"].check_number(0, min(metrics["people"].value.values()), nullable=True)
    for key in ("calibration_error", "confounds_accuracy"):
        metrics[key].check_number(0, 1, nullable=True)
    for node in (metrics, *metrics["pairs"]):
        node["ci_low"].check_number(0, 1, nullable=True)
        node["balanced_accuracy"].check_number(node["ci_low"].value or 0, 1, nullable=True)
    metrics["ci_high"].check_number(metrics["balanced_accuracy"].value or 0, 1, nullable=True)
    if metrics["pairs"]:  # Format 1 has no pairwise metrics.
        expected = [list(pair) for pair in combinations(groups, 2)]
        actual = [pair["groups"].value for pair in metrics["pairs"]]
        metrics["pairs"].require(actual == expected, f"the groups {expected}, got {actual}")


def _check_pair_model(pair: _ModelNode, member: _ModelNode, model: _ModelNode) -> None:
    """Check the inputs, the adjustment and the SVM of `pair`, which belongs to the ensemble's `member`."""
    input_count = 0
    for inputs in pair["inputs"]:
        feature_count = _count_features(inputs["block"], model)
        if inputs["axes"].value is None:
            input_count += len(inputs["columns"].check_indices(feature_count, None))
        else:
            input_count += inputs["axes"].check_array(feature_count, None).shape[1]
    _check_modalities(member["modalities"], [inputs["block"].value for inputs in pair["inputs"]], model)
    _check_adjustment(pair["adjustment"], input_count, *_count_terms(member["terms"], model))

    svm = pair["machine"]
    support_count = len(svm["support"].check_array(None, input_count))
    svm["beta"].check_array(support_count)
    svm["intercept"].check_number()
    svm["width"].check_number(0)
    # A linear SVM stores its weights as a single support vector, and an RBF one has some from each class.
    is_linear = svm["width"].value == 0
    svm["width"].require(is_linear == (support_count == 1), "0 for a linear kernel, and only for that")
    pair["spread"].check_number()
    pair["spread"].require(pair["spread"].value > 0, f"a positive number, got {pair['spread'].value}")


def _count_biomarkers(component: _ModelNode, model: _ModelNode) -> int:
    """Return the number of biomarkers of a staging or subtype `component`, after checking its inputs and norms."""
    feature_count = sum(_count_features(name, model) for name in component["blocks"])
    _check_modalities(component["modalities"], component["blocks"].value, model)
    biomarker_count = len(component["columns"].check_indices(feature_count, None))
    norms = component["model"]["norms"]
    _check_adjustment(norms["adjustment"], biomarker_count, _count_covariates(component["coding"], model), 0)
    norms["scale"].check_array(biomarker_count)  # Its sign is the direction of abnormality.
    return biomarker_count


def _check_staging(staging: _ModelNode, model: _ModelNode) -> None:
    """Check the event-based model `staging`."""
    biomarker_count = _count_biomarkers(staging, model)
    staging["events"].check_length(biomarker_count)
    staging["model"]["order"].check_indices(biomarker_count, biomarker_count)
    mixtures = staging["model"]["mixtures"]
    shape = mixtures["grid"].check_array(biomarker_count, None).shape
    for key in ("normal", "abnormal", "log_ratio"):
        mixtures[key].check_array(*shape)


def _check_subtypes(subtypes: _ModelNode, model: _ModelNode) -> None:
    """Check the subtype model `subtypes`."""
    biomarker_count = _count_biomarkers(subtypes, model)
    mixture = subtypes["model"]["subtypes"]
    event_count = int(mixture["events"]["levels"].check_array(biomarker_count).sum())
    subtype_count = len(mixture["orders"].check_indices(biomarker_count, None, event_count))
    mixture["events"]["maxima"].check_array(biomarker_count)
    mixture["shares"].check_scales(subtype_count)
    mixture["covariance"].check_array(biomarker_count, biomarker_count)
    subtypes["most_affected"].check_length(subtype_count)
