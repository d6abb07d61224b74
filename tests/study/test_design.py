"""`protocol new`, the matrix and the estimate."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.study.conftest import GRID, edit_json
from vrambench.catalog.study import A100_STACK
from vrambench.dataset.load import load_dataset
from vrambench.errors import InputError
from vrambench.study.cost import Timings
from vrambench.study.design import DesignGrid, Protocol, parse_protocol
from vrambench.study.matrix import expand, short_names, slug
from vrambench.study.opening import open_study

EXAMPLES = Path(__file__).parents[2] / "examples"
SEVEN = "Qwen/Qwen2.5-7B-Instruct"


def test_without_flags_it_plans_a_study_and_says_what_it_costs(protocol, tmp_path, monkeypatch):
    monkeypatch.setattr("vrambench.study.drafting.local_gpu_count", lambda: 0)
    out = protocol("new", tmp_path / "My Study").out
    assert "Planned: 9 processes of 3 configurations." in out
    assert "GPU-hours" in out and "measured times of" in out and "similar bundled runs" in out
    assert "my-study-qwen25-3b-gsm8k-c3" in out
    assert [path.name for path in (tmp_path / "My Study").iterdir()] == ["protocol.json"]


def test_flags_give_the_slots_of_the_estimation_study(protocol, tmp_path):
    flags = ("--model", SEVEN, "--workloads", "gsm8k,math", "code_heavy_tail", "--config", "c2", "c3")
    status = protocol("new", *flags, "--gpus=2,4", tmp_path, *GRID, "--json").json
    theirs = open_study("estimation").matrix
    assert {row["slot_id"] for row in status["slots"]} == set(theirs.slot)
    assert status["slots"][0]["pair_id"] == "est-qwen25-7b-gsm8k-c2-s151"
    assert status["counts"]["planned_pairs"] == 18
    assert status["estimate"]["low_gpu_hours"] <= status["estimate"]["gpu_hours"]


def test_a_slot_without_a_pair_has_no_arm(design):
    assert list(open_study(design).matrix.slot) == [f"est-qwen25-3b-gsm8k-c2-s{n}" for n in (151, 152, 153)]


@given(
    seeds=st.lists(st.integers(0, 2**32 - 1), min_size=1, max_size=5, unique=True),
    levels=st.lists(st.sampled_from(["c0", "c2", "c5"]), min_size=1, unique=True),
    gpus=st.lists(st.sampled_from([1, 2, 4]), min_size=1, unique=True),
)
def test_a_matrix_has_every_slot_once_and_balanced_pairs(seeds, levels, gpus):
    grid = DesignGrid((SEVEN,), ("math",), tuple(levels), tuple(gpus), "H100", A100_STACK)
    design = Protocol("p", tuple(seeds), grid=grid)
    assert parse_protocol(json.dumps(design.to_dict()).encode(), "it")[0] == design
    matrix = expand(design)
    assert len(matrix.slot) == len(matrix.slots) == len(seeds) * len(levels) * len(gpus)
    assert [slot.seed for slot in matrix.slots[:: len(levels) * len(gpus)]] == seeds
    if len(gpus) > 1:
        assert [slot.period for slot in matrix.slots] == list(range(1, len(gpus) + 1)) * len(seeds) * len(
            levels
        )
        first = Counter(slot.configuration_id for slot in matrix.slots if slot.period == 1)
        assert max(first.values()) - min(first[key] for key in matrix.target) <= 1


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=4,
)


@given(key=st.sampled_from(list(Protocol.__dataclass_fields__)), value=JSON)
def test_any_design_is_read_or_refused_in_words(key, value):
    document = json.loads((open_study("example").folder / "protocol.json").read_text()) | {key: value}
    try:
        assert expand(parse_protocol(json.dumps(document).encode(), "it")[0]).slots
    except InputError as error:
        assert str(error)


@given(st.text())
def test_an_id_is_a_plain_folder_name(text):
    assert set(slug(text)) <= set("abcdefghijklmnopqrstuvwxyz0123456789_-")
    assert slug(slug(text)) == slug(text)


def test_models_that_would_share_a_name_keep_theirs():
    assert len(set(short_names([SEVEN, "Qwen/Qwen2.5-7B"]).values())) == 2


def test_a_script_is_kept_with_its_command_and_without_its_secrets(protocol, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("VLLM_USE_V1", "1")
    script = tmp_path / "train.sh"
    exports = "export JUDGE=abcdefgh1234 CUDA_VISIBLE_DEVICES=0 VLLM_USE_V1=1\nprompt_length="
    script.write_text((EXAMPLES / "train.sh").read_text().replace("\nprompt_length=", f"\n{exports}", 1))
    override = "actor_rollout_ref.rollout.gpu_memory_utilization=0.4"
    flags = ("--gpu", "H100", "--gpus", 4, 8, "--env", "OFFLOAD=1", "--name", "mine")
    out = protocol("new", tmp_path / "s", script, override, *flags).out
    assert "JUDGE, OFFLOAD stay out of the design" in out
    assert "abcdefgh1234" not in (tmp_path / "s" / "protocol.json").read_text()
    matrix = open_study(tmp_path / "s").matrix
    four = matrix.target["mine-train-4gpu"]
    assert (four.job.gpus, four.job.rollout.utilization, four.job.trainer.param_offload) == (4, 0.4, True)
    assert four.command[:2] == ("-m", "verl.trainer.main_ppo") and override in four.command
    assert "data.train_files=/home/me/data/math/train.parquet" in four.command
    assert four.variables == {"VLLM_USE_V1": "1"}
    assert matrix.planned["planned_pairs"] == 3


def test_a_script_whose_command_is_not_known_is_refused(protocol, tmp_path, monkeypatch):
    monkeypatch.delenv("HOME", raising=False)
    assert "--env HOME=VALUE" in protocol("new", tmp_path, EXAMPLES / "train.sh", "--gpu", "H100", code=2).err


def test_each_workload_gives_a_script_its_prompts(protocol, tmp_path):
    scripts = (EXAMPLES / "train.sh", EXAMPLES / "grpo.yaml")
    protocol(
        "new", tmp_path, *scripts, *GRID, "--gpus", 8, "--workload", "gsm8k,math", "--env", "HOME=/home/me"
    )
    targets = open_study(tmp_path).matrix.target
    assert list(targets) == ["est-train-gsm8k", "est-train-math", "est-grpo-gsm8k", "est-grpo-math"]
    assert (targets["est-train-math"].data, targets["est-train-math"].job.lengths.workload) == (
        "math",
        "math",
    )


def test_predictions_are_for_the_lengths_that_will_run(protocol, tmp_path):
    protocol("new", tmp_path, *GRID, "--random-weights", "--margin", "4GiB", "--steps", 5)
    job = open_study(tmp_path).matrix.targets[0].job
    assert job.lengths.forced_response == job.lengths.max_response
    assert (job.margin_mib, job.schedule.steps) == (4096, 5)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--config", "c9"), "unknown level"),
        (("--workload", "gsm8"), "gsm8k"),
        (("--predictor", "donor_cpy"), "Did you mean donor_copy"),
        (("--name", "../up"), "name"),
        (("--gpus", "0"), "gpus"),
        (("--seed", "1,2,3", "--screen-seed", "3"), "both a seed and a screen seed"),
        (("--max-gpu-hours", "nan"), "max_gpu_hours"),
        (("--description", "\udc80"), "canonical"),
        (("--from", "example"), "either that"),
        (("absent.sh",), "no such file"),
        (("a.b=1",), "none is named"),
    ],
)
def test_a_bad_design_is_refused_and_nothing_is_written(protocol, tmp_path, flags, said):
    assert said in protocol("new", tmp_path / "s", *GRID, *flags, code=2).err
    assert not (tmp_path / "s").exists()


def test_a_design_is_never_overwritten(protocol, design):
    before = (design / "protocol.json").read_bytes()
    assert "not overwritten" in protocol("new", design, *GRID, code=2).err
    assert (design / "protocol.json").read_bytes() == before


def test_too_few_seeds_are_warned_of(protocol, tmp_path):
    assert "A label needs 3 seeds" in protocol("new", tmp_path, *GRID, "--seed", 1).out


def test_a_mistake_in_an_edited_design_is_named(protocol, design):
    edit_json(design / "protocol.json", lambda it: it["stopping"].update(timeout=5))
    error = protocol("seal", design, code=2).err
    assert "protocol.json" in error and "stopping" in error and "'timeout'" in error


def test_the_estimate_holds_for_studies_that_it_has_not_seen():
    runs = [run for run in load_dataset().runs if run.completed and run.elapsed_seconds]
    ratios = []
    for study in sorted({run.study for run in runs}):
        timings = Timings(run for run in runs if run.study != study)
        for job, run in {run.job: run for run in runs if run.study == study}.items():
            ratio = timings.duration(job).seconds / run.elapsed_seconds
            ratios.append(max(ratio, 1 / ratio))
    print(f"{len(ratios)} jobs; median factor {median(ratios):.2f}; within 2: {sum(r <= 2 for r in ratios)}")
    assert median(ratios) < 1.5


def test_a_job_unlike_any_measured_is_marked():
    runs = load_dataset().runs
    timings, job = Timings(runs), next(run.job for run in runs if run.completed)
    assert not timings.duration(job).far
    assert timings.duration(replace(job, gpus=512)).far
