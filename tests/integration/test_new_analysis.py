"""One directory and one entry of the registry add an analysis to the group level, the saved model and predict."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import bids_app

PACKAGE_DIRECTORY = Path(bids_app.__file__).parent
TOY_SOURCES = {
    "__init__.py": "",
    "analysis.py": """
from dataclasses import dataclass
from bids_app.core.options import Options, declare_option
from bids_app.group.analysis import Analysis

@dataclass(frozen=True, kw_only=True)
class ToyOptions(Options):
    title = "toy"
    toy_factor: float = declare_option(1, "multiplies each value", "X", gt=0)

def plan_analysis(study, options):
    from bids_app.group.analyses.toy.run import plan_toy_analysis
    return plan_toy_analysis(study, options)

def load_component_class():
    from bids_app.group.analyses.toy.component import ToyComponent
    return ToyComponent

TOY = Analysis(name="toy", options_class=ToyOptions, plan=plan_analysis, load_component_class=load_component_class)
""",
    "component.py": """
from dataclasses import dataclass
import numpy as np
from bids_app.core.messages import Message
from bids_app.group.component import ComponentScore, ModelComponent, SheetPart

@dataclass(frozen=True, eq=False)
class ToyComponent(ModelComponent):
    block_name: str
    weights: np.ndarray

    def apply_disclosure_control(self, sample, specs):
        return self

    def score_visit(self, visit, context):
        score = float(visit.values[self.block_name] @ self.weights)
        part = SheetPart(headline_phrases=[f"toy score {score:g}"])
        return ComponentScore(cells={"toy_score": score}, build_sheet_part=lambda context: part)

    def list_caveats(self):
        return [Message("toy_model", t"The model is a toy.")]

ToyComponent.stored_keys = {ToyComponent: {"block_name": "block", "weights": "weights"}}
""",
    "run.py": """
from functools import partial
from pathlib import Path
import numpy as np
from bids_app.core.messages import Message
from bids_app.group.analyses.toy.component import ToyComponent
from bids_app.group.contract import AnalysisPlan, AnalysisResult, ModelComponents
from bids_app.report.canvas import create_axes_grid
from bids_app.report.group_page import Finding, ReportSection

def plot_means(means):
    figure, (axes,) = create_axes_grid(1, 1, 2)
    axes.bar(means["group"], means["size"])
    return figure

def run_toy_analysis(spec, options, features):
    table = features.get_feature_set(spec).table * options.toy_factor
    means = table.groupby(features.study.records.get_baseline_groups(table.index)).mean().reset_index()
    component = ToyComponent(spec.name, np.array([options.toy_factor]))
    return AnalysisResult(
        tables={"toy/means": means},
        figures={"toy": partial(plot_means, means)},
        findings=[Finding("The toy computed means.")],
        section=ReportSection("toy", "Toy", Path(__file__).with_name("section.html"), {"group_count": len(means)}),
        methods=["Means were taken."],
        notes=[Message("toy_factor", t"The factor was {options.toy_factor:g}.")],
        model_components=ModelComponents(training_visits=table.index, required_blocks=spec.blocks, component=component),
    )

def plan_toy_analysis(study, options):
    (spec,) = study.feature_store.parse_feature_sets(*study.records.feature_tables)
    return AnalysisPlan(run=partial(run_toy_analysis, spec, options), blocks=spec.blocks)
""",
    "section.html": """
{% from "macros.html" import render_figure %}
<p>{{ group_count }} means</p>
{{ render_figure(figures, "toy", "Bars") }}
""",
}


def install_toy_analysis(directory):
    """Copy the package into `directory`, and add the toy analysis to the copy."""
    package = shutil.copytree(PACKAGE_DIRECTORY, directory / "bids_app", ignore=shutil.ignore_patterns("__pycache__"))
    (package / "group/analyses/toy").mkdir()
    for name, source in TOY_SOURCES.items():
        (package / "group/analyses/toy" / name).write_text(source)
    registry_path = package / "group/registry.py"
    source = registry_path.read_text().replace("    CHANGE,\n", "    CHANGE,\n    TOY,\n")
    registry_path.write_text(f"from bids_app.group.analyses.toy.analysis import TOY\n{source}")


def write_dataset(directory, groups, sizes):
    directory.mkdir()
    participant_ids = [f"sub-{directory.name}{index}" for index in range(len(sizes))]
    table = pd.DataFrame({"participant_id": participant_ids, "group": groups, "size": sizes})
    table[["participant_id", "group"]].to_csv(directory / "participants.tsv", sep="\t", index=False)
    table[["participant_id", "size"]].to_csv(directory / "sizes.tsv", sep="\t", index=False)


def run_package_copy(directory, arguments):
    cache = {"NUMBA_CACHE_DIR": str(PACKAGE_DIRECTORY / "core/runtime/__pycache__")}  # avoids compiling again
    environment = cache | os.environ | {"PYTHONPATH": str(directory)}
    command = [sys.executable, "-m", "bids_app", *arguments.split(), "--nprocs", "1"]
    subprocess.run(command, cwd=directory, env=environment, check=True)


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("toy")


@pytest.fixture(scope="module")
def results_directory(work_directory):
    install_toy_analysis(work_directory)
    write_dataset(work_directory / "study", ["HC"] * 6 + ["PD"] * 6, [1, 2, 3, 4, 5, 9, 4, 5, 6, 7, 9, 11])
    run_package_copy(work_directory, "study out group --analyses toy --toy-factor 2 --features-table study/sizes.tsv")
    return work_directory / "out/group/main"


@pytest.fixture(scope="module")
def predictions_directory(work_directory, results_directory):
    write_dataset(work_directory / "new", ["HC", "PD"], [2.5, 8])
    run_package_copy(work_directory, "new scored predict --model out/group/main --features-table new/sizes.tsv")
    return work_directory / "scored"


def test_group_level_saves_option(results_directory):
    assert "toy_factor = 2" in (results_directory / "settings.toml").read_text()


def test_group_level_writes_table(results_directory):
    assert pd.read_csv(results_directory / "toy/means.tsv", sep="\t")["size"].tolist() == [8, 14]


@pytest.mark.parametrize(
    "expected", ["The toy computed means.", 'href="#toy"', "<p>2 means</p>", 'alt="Bars"', "The factor was 2."]
)
def test_report_includes_analysis(results_directory, expected):
    assert expected in (results_directory / "report.html").read_text()


def test_methods_include_analysis(results_directory):
    assert "Means were taken." in (results_directory / "methods.txt").read_text()


def test_saved_model_includes_component(results_directory):
    assert json.loads((results_directory / "model/model.json").read_text())["components"]["toy"]["block"] == "sizes"


def test_predictions_include_component_column(predictions_directory):
    assert pd.read_csv(predictions_directory / "predictions.tsv", sep="\t")["toy_score"].tolist() == [5, 16]


def test_prediction_pages_include_component(predictions_directory):
    assert "Toy score 16." in (predictions_directory / "sub-new1.html").read_text()
    assert "The model is a toy." in (predictions_directory / "predictions.html").read_text()
