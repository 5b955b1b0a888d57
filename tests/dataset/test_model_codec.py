"""Encoding and decoding dataclasses with `ModelCodec`."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pytest

from bids_app.dataset.model_codec import ModelCodec


@dataclass
class Node:
    weights: np.ndarray


@dataclass
class ScaledNode(Node):
    scale: float = 1.0


@dataclass
class Constant:
    value: int


type Child = ScaledNode | Constant


@dataclass
class Tree:
    kernel: Literal["linear", "rbf"]
    children: dict[int, Child]
    threshold: float | None


@dataclass
class Forest:
    nodes: dict[str, Node]


TREE_KEYS = {
    Node: {"weights": "w"},
    ScaledNode: {"scale": "s"},
    Constant: {"value": "v"},
    Tree: {"kernel": "k", "children": "c", "threshold": "t"},
}
TREE_CODEC = ModelCodec(Tree, TREE_KEYS)
TREE_DOCUMENT = {"k": "rbf", "c": {"1": {"w": "a0", "s": None}, "2": {"v": 7}}, "t": 0.5}


def test_decode_selects_subclass_by_key():
    codec = ModelCodec(Forest, TREE_KEYS | {Forest: {"nodes": "n"}}, {Node: {"base": Node, "scaled": ScaledNode}})
    arrays = {}
    document = codec.encode(Forest({"scaled": ScaledNode(np.arange(3), 2.0)}), arrays)
    assert document == {"n": {"scaled": {"w": "a0", "s": 2.0}}}
    assert codec.decode(document, arrays).nodes["scaled"].scale == 2.0


def test_encode_writes_stored_keys_and_json_types():
    children = {np.int64(1): ScaledNode(np.arange(3), math.nan), 2: Constant(np.int64(7))}
    assert TREE_CODEC.encode(Tree("rbf", children, np.float32(0.5)), {}) == TREE_DOCUMENT


def test_encode_keeps_arrays_of_earlier_calls():
    codec = ModelCodec(Node, TREE_KEYS)
    arrays = {}
    documents = [codec.encode(Node(np.full(2, value)), arrays) for value in (3, 4)]
    assert [codec.decode(document, arrays).weights.tolist() for document in documents] == [[3, 3], [4, 4]]


def test_decode_builds_dataclasses():
    weights = np.arange(3)
    tree = TREE_CODEC.decode(TREE_DOCUMENT, {"a0": weights})
    assert tree.kernel == "rbf"
    assert tree.children[1].weights is weights
    assert tree.children[2] == Constant(7)


def test_decode_reads_null_as_nan_unless_field_is_optional():
    tree = TREE_CODEC.decode(TREE_DOCUMENT | {"t": None}, {"a0": np.arange(3)})
    assert math.isnan(tree.children[1].scale)
    assert tree.threshold is None


@pytest.mark.parametrize(
    ("document", "invalid_key"),
    [({"w": "a0"}, "s"), ({"w": "a1", "s": 1}, "w"), ({"w": "a0", "s": "large"}, "s")],
    ids=["missing key with default", "missing array", "wrong type"],
)
def test_decode_names_invalid_key(document, invalid_key):
    with pytest.raises(ValueError, match=f"^{invalid_key}: "):
        ModelCodec(ScaledNode, TREE_KEYS).decode(document, {"a0": np.arange(3)})


@pytest.mark.parametrize(
    "keys", [{}, {"scale": "w"}, {"scale": "s", "offset": "o"}], ids=["missing field", "duplicate key", "unknown field"]
)
def test_encode_rejects_invalid_key_table(keys):
    with pytest.raises(TypeError, match="ScaledNode"):
        ModelCodec(ScaledNode, TREE_KEYS | {ScaledNode: keys}).encode(ScaledNode(np.arange(3)), {})
