import json
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.jobs import level
from tests.tuning.machine import a_run, store
from vrambench.files.locations import bundled
from vrambench.files.schema import read_json
from vrambench.fitting import fit
from vrambench.fitting.profiles import constants_for, fit_profile, load_profile, profile_path, save_profile
from vrambench.measure.record import RealisedLengths, StageRecord
from vrambench.memory.constants import shipped
from vrambench.spec import State

SAMPLE = Path(__file__).parents[1] / "samples" / "profile" / "v1.json"
TABLE = Path(__file__).with_name("runs.csv")
C2 = ("--config", "c2", "--json")


def measured(output, name, extra_mib=1500, **fields):
    run = a_run(level(name), extra_mib)
    stages = {stage.value: StageRecord(1.0, round(mib)) for stage, mib in run.stage_peaks_mib.items()}
    peak = run.observed_peak_mib and round(run.observed_peak_mib)
    return store(output / name, run.job, run.state, observed_peak_mib=peak, stages=stages, **fields)


@pytest.fixture
def runs(tmp_path):
    for name in ("c1", "c2", "c5"):
        measured(tmp_path / "runs", name, run_id=name)
    return tmp_path / "runs"


def test_predict_and_plan_use_and_name_the_profile(cli, runs):
    before = cli("predict", *C2).json
    report = cli("calibrate", runs, "--json").json
    (gpu,) = report["gpus"]
    assert (report["added"], gpu["settings"], gpu["crashed_settings"]) == (3, 3, 1)
    assert gpu["before"]["mean_error_mib"] == pytest.approx(1500, abs=1)
    assert (
        gpu["after_on_fitted_runs"]["mean_error_mib"] < gpu["after_leaving_each_out"]["mean_error_mib"] < 1500
    )
    after = cli("predict", *C2).json
    assert (before["constants"], after["constants"]) == ("shipped", "default")
    assert after["peak_mib"] == pytest.approx(before["peak_mib"] + 1500, abs=200)
    assert cli("plan", *C2).json["forecast"]["constants"] == "default"
    assert cli("predict", *C2, "--profile", "shipped").json == before


def test_neither_repeats_nor_order_change_a_profile(cli, runs, tmp_path):
    cli("calibrate", runs)
    whole = profile_path("default").read_bytes()
    copy = shutil.copy(runs / "c1" / "attempt-1" / "run.json", tmp_path / "renamed.json")
    again = cli("calibrate", runs, runs / "c2" / "attempt-1" / "run.json", copy, "--json").json
    assert (again["added"], again["already_there"]) == (0, 3)
    assert profile_path("default").read_bytes() == whole
    assert cli("calibrate", "--remove").code == 0
    for name in ("c5", "c2", "c1"):
        cli("calibrate", runs / name)
    assert profile_path("default").read_bytes() == whole


def test_what_says_nothing_about_a_gpu_is_left_out_with_its_reason(cli, tmp_path):
    job = level()
    store(tmp_path, job, State.WITHIN_MARGIN, run_id="cpu", rehearsal=True, observed_peak_mib=700)
    store(tmp_path, None, State.WITHIN_MARGIN, run_id="plain", observed_peak_mib=9000)
    store(tmp_path, job, State.UNRESOLVED, run_id="late", failure_kind="timeout")
    store(tmp_path, job, State.WITHIN_MARGIN, run_id="gib", observed_peak_mib=33)
    store(tmp_path, job, State.MEMORY_FAILURE, run_id="cache", failure_kind="vllm_kv_too_small")
    nothing = cli("calibrate", tmp_path)
    assert nothing.code == 2 and "rehearsal" in nothing.err and not profile_path("default").exists()
    measured(tmp_path, "c2", run_id="good", lengths=RealisedLengths(111.0, 271.0, 198, 800))
    report = cli("calibrate", tmp_path, "--json").json
    reasons = {each["run_id"]: each["reason"] for each in report["left_out"]}
    expected = {"cpu": "CPU", "plain": "plain command", "late": "timeout", "gib": "MiB", "cache": "KV cache"}
    assert reasons.keys() == expected.keys() and all(expected[key] in reasons[key] for key in reasons)
    (run,) = load_profile("default").runs
    assert (run.run_id, run.details["max_response_tokens"]) == ("good", "800")
    assert "Left out 1 run: a plain command" in cli("calibrate", tmp_path).out


def test_a_run_table_with_a_surprising_crash_warns_and_can_be_forgotten(cli, tmp_path):
    cli("calibrate", TABLE)
    clean = constants_for(None)
    store(tmp_path, level("c1", gpu="H100-80GB"), State.MEMORY_FAILURE, run_id="odd")
    assert "odd ran out of memory far above" in cli("calibrate", tmp_path).out
    assert cli("predict", "--config", "c1", "--gpu", "H100", "--json").json["state"] == "memory_failure"
    assert cli("calibrate", "--forget", "odd", "--json").json["forgotten"] == 1
    assert constants_for(None) == clean


def test_profiles_are_named_listed_shown_and_removed(cli, runs, tmp_path):
    assert "--profile lab" in cli("calibrate", runs, "--profile", "lab").out
    assert constants_for(None) is shipped() and constants_for("lab").name == "lab"
    cli("calibrate", runs, "--profile", tmp_path / "team.json")
    assert constants_for(str(tmp_path / "team.json")).stacks == constants_for("lab").stacks
    assert [(p["profile"], p["runs"]) for p in cli("calibrate", "--list", "--json").json["profiles"]] == [
        ("lab", 3)
    ]
    assert "crashed" in cli("calibrate", "--show", "--profile", "lab").out
    assert cli("calibrate", "--remove", "--profile", "lab").code == 0
    assert "no profiles" in cli("calibrate", "--list").out
    assert cli("predict", *C2, "--profile", "lab").code == 2


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ((), "name the runs"),
        (("absent",), "no such file"),
        (("empty",), "holds no run.json"),
        (("other.json",), "not a valid run file"),
        (("runs", "--profile", "../up"), "cannot name a profile"),
        (("runs", "--profile", "shipped"), "another name"),
        (("runs", "--profile", "other.json"), "not a valid profile"),
        (("--remove", "--profile", "other.json"), "not a valid profile"),
        (("runs", "--shipped"), "does not go with"),
        (("runs", "--check"), "go with --shipped"),
        (("--show",), "no profile"),
    ],
)
def test_bad_input_is_refused_and_harms_no_file(cli, runs, tmp_path, monkeypatch, arguments, said):
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("other.json").write_text('{"mine": 1}')
    result = cli("calibrate", *arguments)
    assert (result.code, said in result.err) == (2, True), result.err
    assert Path("other.json").read_text() == '{"mine": 1}'


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 2}'])
def test_a_damaged_profile_says_how_to_remove_it(cli, runs, text):
    cli("calibrate", runs)
    profile_path("default").write_text(text)
    assert "--remove" in cli("predict", *C2).err
    assert cli("calibrate", "--list", "--json").json["profiles"][0]["error"]
    assert cli("calibrate", "--remove").code == 0


def test_a_profile_of_another_release_is_fitted_again(cli):
    path = profile_path("old")
    path.parent.mkdir(parents=True)
    shutil.copy(SAMPLE, path)
    assert constants_for(str(SAMPLE)).stacks == constants_for("old").stacks
    assert read_json(path, "profile")["base"] != read_json(SAMPLE, "profile")["base"]
    assert (
        cli("predict", "--config", "c2", "--gpu", "MI250X", "--profile", "old", "--json").json["constants"]
        == "old"
    )


def test_reading_a_profile_imports_nothing_heavy(cli, runs):
    cli("calibrate", runs)
    code = (
        "import sys; from vrambench.fitting.profiles import constants_for;"
        "print(constants_for(None).name, *{'numpy', 'scipy', 'jsonschema', 'pandas'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["default"]


def test_the_shipped_constants_are_current_and_the_check_can_tell(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(fit, "refit", cache(fit.refit))
    assert cli("calibrate", "--shipped", "--check", "--json").json["stale"] == []
    path = tmp_path / "constants.json"
    cli("calibrate", "--shipped", "--output", path)
    for more_mib, code in ((0.5, 0), (50, 1)):
        document = json.loads(path.read_text())
        document["stacks"]["amd"]["values"]["contexts"] += more_mib
        path.write_text(json.dumps(document))
        result = cli("calibrate", "--shipped", "--check", "--output", path)
        assert (result.code, "amd.contexts" in result.out) == (code, bool(code))


def test_an_installed_package_is_not_written_to(cli, tmp_path, monkeypatch):
    shutil.copytree(bundled("baselines"), tmp_path / "baselines")
    monkeypatch.setattr(fit, "bundled", tmp_path.joinpath)
    result = cli("calibrate", "--shipped")
    assert result.code == 2 and "--output" in result.err


@pytest.mark.parametrize(("field", "said"), [("unmodelled", "not modelled"), ("uncounted_savings", "saving")])
def test_a_run_with_an_unmodelled_option_is_left_out_and_a_profile_keeps_one(cli, runs, field, said):
    job = level(changes={field: ("odd.option=True: it changes memory",)})
    odd = store(runs / "odd", job, State.WITHIN_MARGIN, run_id="odd", observed_peak_mib=9000).run
    (left_out,) = cli("calibrate", runs, "--json").json["left_out"]
    assert left_out["run_id"] == "odd" and said in left_out["reason"]
    assert "odd.option=True" in left_out["reason"]
    clean = load_profile("default")
    save_profile("default", fit_profile("default", [*clean.runs, odd]))
    kept = load_profile("default")
    assert kept.constants == clean.constants and job in [run.job for run in kept.runs]
    assert "odd is kept, but not fitted" in cli("calibrate", "--show", "--json").json["warnings"][0]


def test_an_older_run_that_names_what_is_unmodelled_in_its_provenance_is_left_out(cli, runs):
    measured(runs / "old", "c1", run_id="old", provenance={"unmodelled": ["rollout.name=sglang: no term"]})
    (left_out,) = cli("calibrate", runs, "--json").json["left_out"]
    assert left_out["run_id"] == "old" and "rollout.name=sglang" in left_out["reason"]
