"""What vrambench computes, against what the study published."""

import csv
import json
import re

import pytest

import vrambench
from vrambench.bench.predictions import Submission
from vrambench.bench.rules import load_rule
from vrambench.bench.rules.learned import fit_components
from vrambench.bench.running import run_rule
from vrambench.bench.scoring.answers import grouped, match
from vrambench.bench.scoring.labels import label_scores
from vrambench.bench.scoring.peaks import peak_scores

FOLDS = {"Granite": "granite", "Phi": "phi3", "Qwen": "qwen2"}
METHODS = {"donor": "donor_copy", "regression": "component_regression", "logistic": "logistic"}


@pytest.mark.parametrize("rule", ["source_label", "always_approve", "always_reject"])
@pytest.mark.parametrize("folder", [None, "rlvrambench/benchmark"])
def test_every_published_score(shared, rule, folder):
    published = json.loads((shared / "rlvrambench/published/scores.json").read_text())
    ours = vrambench.evaluate(load_rule(rule), data=folder and shared / folder)
    for theirs in [
        published["reference_scores"][rule],
        *[published["baseline_scores"]] * (rule == "source_label"),
    ]:
        for key in theirs.keys() - {"cost_scope", "cost_warning", "evaluation_warning"}:
            assert json.dumps(ours[key]) == json.dumps(theirs[key])


def test_the_published_predictions_and_replay_byte_for_byte(cli, shared, tmp_path):
    for command, name in (("baseline", "baseline_predictions.csv"), ("replay", "decision_summary.csv")):
        assert cli(command, "--output", tmp_path / name).code == 0
        assert (tmp_path / name).read_bytes() == (shared / "rlvrambench/published" / name).read_bytes()


def test_inputs_hold_the_published_rows(cli, shared):
    rows = {}
    for name in ("configurations", "outcomes"):
        with (shared / f"rlvrambench/benchmark/{name}.csv").open() as stream:
            rows[name] = {row["configuration_id"]: row for row in csv.DictReader(stream)}
    for task in cli("inputs").json:
        for entry in task["source"] + task["targets"]:
            key = entry["settings"]["configuration_id"]
            assert entry["settings"] == rows["configurations"][key]
            assert entry.get("measurements") == (None if "query_id" in entry else rows["outcomes"][key])


def published_folds(shared):
    held_out = None
    for line in (shared / "facts/methods.md").read_text().splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if len(cells) == 8 and cells[1] in METHODS:
            held_out = FOLDS[cells[0].split()[0]] if cells[0] else held_out
            yield METHODS[cells[1]], f"family_holdout-{held_out}", cells[2:]


def test_the_nine_fold_results(shared, every):
    benchmark = every.narrowed("family_holdout")
    folds = list(published_folds(shared))
    assert len(folds) == 9
    for rule, task, expected in folds:
        answers = match(Submission(rule, tuple(run_rule(rule, benchmark))), benchmark)
        fold = grouped(answers, lambda answer: answer.task.task_id)[task]
        labels, peaks = label_scores(fold, benchmark.dataset), peak_scores(fold)
        approved = "{approved_within_margin}/{approved_above_margin}/{approved_memory_failure}".format(
            **labels
        )
        assert [str(labels["correct_three_state"]), approved, str(peaks["peaks"] or "")] == expected[:3]
        errors = [peaks[key] for key in ("mean_absolute_error_mib", "bias_mib", "worst_underestimate_mib")]
        assert errors == [pytest.approx(float(cell), abs=0.051) if cell else None for cell in expected[3:]]


def test_the_full_pool_coefficients(shared, every):
    line = re.search(r"intercept first: (.*)\.", (shared / "facts/methods.md").read_text())[1]
    pool = [every.dataset.by_id[each.target] for _, each in every.narrowed("family_holdout").questions()]
    coefficients, _ = fit_components([each for each in pool if each.completed])
    assert list(coefficients) == pytest.approx([float(word) for word in line.split(",")], abs=1e-5)
