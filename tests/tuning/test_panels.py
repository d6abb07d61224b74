import csv

import pytest

from vrambench.bench.replay.curves import budget_rows, replay_panels
from vrambench.bench.replay.panels import PANELS, panel_cases
from vrambench.bench.replay.policies import Bisection
from vrambench.bench.replay.rules import Decision, DirectScreen, walk
from vrambench.dataset.load import load_dataset
from vrambench.files.locations import bundled
from vrambench.files.schema import check, read_json
from vrambench.spec import State

BUDGET = "budget_target_attempts_per_case"
PLUGIN = """
class LastFirst:
    def next_screen(self, options, screens):
        return next((o.candidate_id for o in reversed(options) if o.candidate_id not in screens), None)

    def decide(self, options, screens):
        fits = {key for key, run in screens.items() if run.state == "within_margin"}
        return {o.candidate_id: "approve" if o.candidate_id in fits else "abstain" for o in options}

class Silent(LastFirst):
    def decide(self, options, screens):
        return {}

class Twice(LastFirst):
    def next_screen(self, options, screens):
        return options[0].candidate_id

class Broken(LastFirst):
    def next_screen(self, options, screens):
        return 1 / 0
"""


@pytest.fixture(scope="module")
def panels():
    return {name: panel_cases(name, load_dataset()) for name in PANELS}


def test_each_seed_is_the_screen_once_and_never_its_own_truth(panels):
    for cases in panels.values():
        screens = [each.screen[0].run_id for case in cases for each in case.candidates]
        assert len(screens) == len(set(screens)) >= 200
        for case in cases:
            assert len({each.option.job for each in case.candidates}) == len(case.candidates) > 1
            for each in case.candidates:
                assert len({slot[0].seed for slot in (each.screen, *each.evaluation)}) == 3
                assert each.option.donor is None or each.option.donor.job.model != each.option.job.model


def test_a_rule_is_prepared_without_the_model_in_question(panels):
    seen = []

    class Spy(DirectScreen):
        def prepare(self, sources):
            self.models = {run.job.model.name for run in sources.runs}

        def decide(self, options, screens):
            seen.append(options[0].job.model.name not in self.models and len(self.models) > 3)
            return super().decide(options, screens)

    replay_panels(panels, load_dataset(), {"spy": Spy}, [0])
    assert seen == [True] * sum(map(len, panels.values()))


def test_a_screen_costs_its_duration_on_each_gpu(panels):
    case = panels["six_level"][0]
    one, every = replay_panels({"one": [case]}, load_dataset(), {"direct": DirectScreen}, [1, 6])["summary"]
    assert one["spent_gpu_seconds"] == 2 * case.candidates[0].screen[0].elapsed_seconds
    assert 0 < one["gpu_time_share"] < every["gpu_time_share"] == 1


def test_bisection_settles_a_six_level_grid_in_three_screens(panels):
    for case in panels["six_level"]:
        walked = walk(case, Bisection(), 6)
        assert len(walked.attempts) <= 3
        for each in case.candidates:
            approved = walked.decisions[each.option.candidate_id] is Decision.APPROVE
            assert approved == (each.screen[0].state is State.WITHIN_MARGIN)


@pytest.mark.slow
def test_the_stored_results_are_current(cli):
    assert cli("replay", "--check", "--json").json["stale"] == []


def test_tune_finds_95_percent_and_approves_no_failure_in_a_quarter_of_the_gpu_time():
    read_json(bundled("baselines", "replay.json"), "replay")
    rows = [row for row in budget_rows() if row["rule"] == "tune"]
    assert not any(row["approved_known_memory_failure"] for row in rows)
    (pooled,) = (row for row in rows if (row["panel"], row[BUDGET]) == ("pooled", 3))
    assert pooled["within_margin_recall"] >= 0.95 and pooled["gpu_time_share"] <= 0.25


def test_a_plug_in_chooses_its_own_order(cli, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_policies.py").write_text(PLUGIN)
    flags = ("replay", "--panel", "six-level", "--budget", 2, "--budget", 6, "--rule")
    report = cli(*flags, "my_policies:LastFirst", "--json", "--output", tmp_path / "rows.csv").json
    check(report, "replay", "report")
    assert [row["within_margin_recall"] for row in report["summary"]] == [0, 1]
    assert len(list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))) == 2
    assert "six_level: 36 cases" in cli(*flags, "bisection").out
    for name, said in (
        ("Silent", "is not one of"),
        ("Twice", "already screened"),
        ("Broken", "ZeroDivision"),
    ):
        result = cli(*flags, f"my_policies:{name}")
        assert result.code == 2 and said in result.err


def test_unknown_names_are_refused(cli):
    assert "Did you mean mi250x" in cli("replay", "--panel", "mi250").err
    assert "Did you mean bisection" in cli("replay", "--rule", "bisect").err
    assert cli("replay", "--check", "--rule", "tune").code == 2
