"""The shipped design `h100-trainer`, and sealing again."""

import json
import shutil
from collections import Counter
from dataclasses import replace

import pytest

import vrambench
from benchmarks.h100_trainer import design as generated
from tests.study.conftest import edit_json, snapshot
from vrambench.files.locations import bundled
from vrambench.frameworks.launching.launcher import launcher_of
from vrambench.frameworks.trl import launch_config, launch_shape
from vrambench.spec import Stage, State
from vrambench.study.design import read_protocol
from vrambench.study.offline.slices import estimate_run_s
from vrambench.study.opening import open_study
from vrambench.study.seal import Code

FOLDER = bundled("protocols", "h100-trainer")
DESIGN = read_protocol(FOLDER / "protocol.json")
JOBS = [named.job for named in DESIGN.jobs]


def test_the_design_is_what_its_script_writes():
    assert generated() == DESIGN, "python -m benchmarks.h100_trainer, then seal --again"


def needs_checkpoint(job):
    return launcher_of(job.framework).needs_checkpoint(job)


def test_it_spans_the_models_lengths_and_kinds_of_training():
    assert len({job.id for job in JOBS}) == 24
    sizes = [job.model.parameters / 1e9 for job in JOBS]
    assert (round(min(sizes), 1), round(max(sizes), 1)) == (0.5, 7.6)
    tokens = {job.lengths.max_prompt + job.lengths.max_response for job in JOBS}
    assert tokens == {2048, 4096, 8192, 16384, 32768}
    kinds = Counter((job.trainer.lora_rank > 0, job.trainer.gradient_checkpointing) for job in JOBS)
    assert len(kinds) == 4 and min(kinds.values()) >= 4
    assert not any(map(needs_checkpoint, JOBS))


@pytest.mark.parametrize(
    "change",
    [
        {"gpus": 2},
        {"framework": "verl"},
        {"rollout.engine": "vllm"},
        {"trainer.strategy": "fsdp2"},
        {"trainer.reference": True, "trainer.lora_rank": 0},
    ],
)
def test_weights_that_are_sharded_or_loaded_by_path_are_still_written(change):
    assert needs_checkpoint(JOBS[0].changed(change))


def test_the_update_limits_every_setting_on_both_sides_of_capacity():
    forecasts = [vrambench.predict(job) for job in open_jobs()]
    assert {forecast.limiting_stage for forecast in forecasts} == {Stage.ACTOR_UPDATE}
    shares = [forecast.peak_mib / forecast.job.device.capacity_mib for forecast in forecasts]
    assert sum(0.8 < share < 1 for share in shares) >= 4
    assert sum(1 < share < 1.25 for share in shares) >= 4
    for part, least in ((forecasts, 6), (forecasts[:8], 2)):
        states = Counter(forecast.state for forecast in part)
        assert min(states[State.WITHIN_MARGIN], states[State.MEMORY_FAILURE]) >= least


def open_jobs():
    return [target.job for target in open_study(FOLDER).matrix.targets]


def test_each_job_is_what_trl_is_told_to_run(tmp_path):
    for job in JOBS:
        (tmp_path / "grpo.json").write_text(json.dumps(launch_config(job) | launch_shape(job)))
        read = vrambench.predict(tmp_path / "grpo.json", gpu="H100").job
        assert replace(read, versions=job.versions).id == job.id
        assert f"trl=={job.versions.trl}\n" in (FOLDER / "requirements.txt").read_text()


def test_one_seed_is_estimated_at_under_half_of_the_budget():
    seconds = [estimate_run_s(job) for job in JOBS]
    assert DESIGN.stopping.max_gpu_hours * 60 == pytest.approx(25)
    assert sum(seconds) < 25 * 60 / 2 and max(seconds) < DESIGN.stopping.timeout_s / 3


def test_the_seal_outlives_the_code_that_made_it(protocol, machine, monkeypatch, tmp_path):
    assert protocol("verify", "h100-trainer", "--json").json["ok"]
    copy = shutil.copytree(FOLDER, tmp_path / "copy")
    sealed = snapshot(copy / "sealed")
    for module in ("running", "collecting", "audit"):
        monkeypatch.setattr(f"vrambench.study.{module}.this_code", lambda: Code("9.0", "f" * 64))
    protocol("run", copy, "--only", "7b-lora-4k")
    assert protocol("collect", copy, "--json").json["scores"]["shipped"]["queries"] >= 1
    protocol("verify", copy)
    assert snapshot(copy / "sealed") == sealed


def test_sealing_again_takes_the_design_as_it_is_now(protocol, sealed):
    before = protocol("verify", sealed, "--json").json["seal_sha256"]
    edit_json(sealed / "protocol.json", lambda design: design.update(predictors=["always_reject"]))
    protocol("seal", sealed, "--again")
    assert protocol("verify", sealed, "--json").json["seal_sha256"] != before
    assert [path.name for path in (sealed / "sealed/predictions").iterdir()] == ["always_reject.jsonl"]


def test_a_seal_that_cannot_be_made_again_stays(protocol, sealed):
    before = snapshot(sealed)
    assert "nothing.csv" in protocol("seal", sealed, "--again", "--predictions", "nothing.csv", code=2).err
    assert snapshot(sealed) == before


@pytest.mark.parametrize("removed", [None, "runs", "ledger.jsonl"])
def test_a_study_that_has_run_is_never_sealed_again(protocol, sealed, machine, removed):
    protocol("run", sealed, "--limit", 1)
    if removed:
        shutil.move(sealed / removed, sealed.parent / "away")
    before = snapshot(sealed)
    assert "so that stays" in protocol("seal", sealed, "--again", code=2).err
    assert snapshot(sealed) == before
