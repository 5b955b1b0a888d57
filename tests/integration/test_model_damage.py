"""The predict level rejects a damaged model, and accepts one that was only reformatted."""

import hashlib
import json
import operator
import shutil
from functools import reduce

import numpy as np
import pytest

from bids_app.dataset.files import hash_file
from bids_app.group.prediction.storage import compute_content_checksum
from tests.support.feature_study import train_feature_model, write_feature_study
from tests.support.scans import run_parkscan

DELETE = object()
PAIR = "classifiers.0.members.0.pairs.0"


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    """A directory with a trained model, and with a dataset `new` to score."""
    directory = tmp_path_factory.mktemp("trained")
    options = ["--analyses", "classify", "stage", "subtype", "--max-subtypes", 1, "--biomarkers", "f1", "f2", "f3"]
    train_feature_model(directory, 25, *options)
    write_feature_study(directory / "new", 1, 1, "new")
    return directory


@pytest.fixture
def model_path(trained_directory, tmp_path):
    return shutil.copytree(trained_directory / "out/group/main/model", tmp_path / "model") / "model.json"


@pytest.fixture
def run_predict(trained_directory, model_path, tmp_path):
    def run_command(output_name="out"):
        dataset = trained_directory / "new"
        options = ["--model", model_path.parent, "--features-table", dataset / "new.tsv", "--nprocs", 1]
        return run_parkscan(dataset, tmp_path / output_name, "predict", *options)

    return run_command


@pytest.fixture
def assert_damage_reported(run_predict, tmp_path, capsys):
    def check_rejection():
        assert run_predict() == 65
        assert "the model is damaged" in capsys.readouterr().err
        assert not (tmp_path / "out").exists()

    return check_rejection


def get_value(document, keys):
    return reduce(operator.getitem, keys, document)


def parse_key_path(key_path):
    return [int(key) if key.isdigit() else key for key in key_path.split(".")]


def edit_document(model_path, key_path, value):
    """Set the item at the dotted `key_path` to `value`, or remove it if `value` is `DELETE`."""
    document = json.loads(model_path.read_text())
    *parent_keys, key = parse_key_path(key_path)
    if value is DELETE:
        del get_value(document, parent_keys)[key]
    else:
        get_value(document, parent_keys)[key] = value
    model_path.write_text(json.dumps(document))


def convert_to_format_2(model_path):
    """Format 2 has no checksum, and keeps the content of `components` under top-level keys.

    Its norms have no skew or support, and one dependence of the variance on age for all features.
    """
    document = json.loads(model_path.read_text())
    with np.load(model_path.with_name("arrays.npz")) as archive:
        arrays = dict(archive)
    for name, block in document["blocks"].items():
        norms = block["norms"]
        arrays[norms["widths"]["by_age"]] = np.zeros(2)
        for array_name in (*norms.pop("skew").values(), *norms.pop("support").values()):
            del arrays[array_name]
        del norms["square_correlation"]
        edit_document(model_path, f"blocks.{name}.norms", norms)
    np.savez(model_path.with_name("arrays.npz"), **arrays)
    edit_document(model_path, "arrays_sha256", hash_file(model_path.with_name("arrays.npz")))
    components = document["components"]
    edit_document(model_path, "classifiers", components["classify"]["classifiers"])
    edit_document(model_path, "stagings", components["stage"]["models"])
    edit_document(model_path, "subtypes", components["subtype"]["models"])
    edit_document(model_path, "components", DELETE)
    edit_document(model_path, "content_sha256", DELETE)
    edit_document(model_path, "format_version", 2)


@pytest.mark.parametrize(
    ("key_path", "value"),
    [
        (f"components.classify.{PAIR}.machine.intercept", 0.25),
        ("groups.2", "CBS"),
        ("blocks.old.columns.0", DELETE),
        ("simulated", True),
        ("content_sha256", DELETE),
        ("format_version", 2),
        ("format_version", 4),
        ("format_version", DELETE),
    ],
)
def test_predict_rejects_edited_model(model_path, assert_damage_reported, key_path, value):
    edit_document(model_path, key_path, value)
    assert_damage_reported()


def test_predict_rejects_component_of_unknown_analysis(model_path, run_predict, capsys):
    edit_document(model_path, "components.future", {})
    edit_document(model_path, "content_sha256", compute_content_checksum(json.loads(model_path.read_text())))
    assert run_predict() == 65
    assert "'future'" in capsys.readouterr().err


def test_predict_rejects_truncated_model(model_path, assert_damage_reported):
    model_path.write_text(model_path.read_text()[:1000])
    assert_damage_reported()


def test_predict_rejects_model_with_sorted_keys(model_path, assert_damage_reported):
    """The order of keys determines the order of the classifier's groups."""
    model_path.write_text(json.dumps(json.loads(model_path.read_text()), sort_keys=True))
    assert_damage_reported()


def test_predict_gives_same_table_for_reformatted_model(model_path, run_predict, tmp_path):
    """The table includes the model's fingerprint. JavaScript's formatters write 1.0 as 1."""
    assert run_predict("expected") == 0
    document = json.loads(model_path.read_text(), parse_float=lambda text: json.loads(text.removesuffix(".0")))
    model_path.write_text(json.dumps(document, indent="\t"), encoding="utf-8-sig", newline="\r\n")
    assert run_predict("actual") == 0
    assert (tmp_path / "actual/predictions.tsv").read_text() == (tmp_path / "expected/predictions.tsv").read_text()


def test_format_2_fingerprint_is_digest_of_file(model_path, run_predict, tmp_path):
    convert_to_format_2(model_path)
    assert run_predict() == 0
    expected = hashlib.sha256(model_path.read_bytes()).hexdigest()[:12]
    assert f"\t{expected}" in (tmp_path / "out/predictions.tsv").read_text()


@pytest.mark.parametrize(
    ("key_path", "value"),
    [
        ("groups.2", "CBS"),
        ("groups.1", DELETE),
        ("control", "healthy"),
        ("methods", {"unknown stage": 1}),
        ("ranges.age", [75, 55]),
        ("blocks.old.columns.0", DELETE),
        ("blocks.old.spread.limit", -1),
        ("blocks.old.norms.coding.levels.age", DELETE),
        ("blocks.old.norms.sds", "a0"),
        ("classifiers.0", DELETE),
        ("classifiers.0.name", "main"),
        ("classifiers.0.record", DELETE),
        ("classifiers.0.record.people.PSP", DELETE),
        ("classifiers.0.record.balanced_accuracy", 1.5),
        ("classifiers.0.members.0.terms.coding.levels.sex.0", "female"),
        ("classifiers.0.members.0.modalities", ["pet"]),
        (f"{PAIR}.inputs.0.block", "other"),
        (f"{PAIR}.machine.intercept", None),
        (f"{PAIR}.machine.intercept", "large"),
        (f"{PAIR}.machine.width", 2),
        (f"{PAIR}.spread", 0),
        ("stagings.PSP.events.0", DELETE),
        ("stagings.PSP.verdict", "certain"),
        ("subtypes.PSP.most_affected", []),
    ],
)
def test_predict_rejects_inconsistent_format_2_model(model_path, assert_damage_reported, key_path, value):
    convert_to_format_2(model_path)
    edit_document(model_path, key_path, value)
    assert_damage_reported()


@pytest.mark.parametrize(
    ("key_path", "factor"),
    [(f"{PAIR}.inputs.0.columns", 100), ("stagings.PSP.model.order", -1), (f"{PAIR}.adjustment.scale", -1)],
)
def test_predict_rejects_format_2_array_out_of_range(model_path, assert_damage_reported, key_path, factor):
    convert_to_format_2(model_path)
    arrays_path = model_path.with_name("arrays.npz")
    with np.load(arrays_path) as archive:
        arrays = dict(archive)
    arrays[get_value(json.loads(model_path.read_text()), parse_key_path(key_path))] *= factor
    np.savez(arrays_path, **arrays)
    edit_document(model_path, "arrays_sha256", hashlib.sha256(arrays_path.read_bytes()).hexdigest())
    assert_damage_reported()
