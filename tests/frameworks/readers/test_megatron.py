"""verl with Megatron, from a launch to its forecast and its plan."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vrambench
from tests.tuning.machine import a_run, store
from vrambench.advice.options import repaired
from vrambench.errors import InputError
from vrambench.frameworks.fields import explicit
from vrambench.frameworks.megatron import chunk_layers
from vrambench.frameworks.overrides import job_with, overrides_for, refusals_in
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.memory.trainers.layouts import layout_changes, layouts
from vrambench.memory.weights import largest_sent
from vrambench.spec import Job, Stage

ACTOR, REF = "actor_rollout_ref.actor.", "actor_rollout_ref.ref.megatron."
OWN, OPTIMIZER = ACTOR + "megatron.", f"+{ACTOR}optim.override_optimizer_config."
LAYERS = OWN + "override_transformer_config."
TP, PP, EP = (f"{OWN}{name}_model_parallel_size" for name in ("tensor", "pipeline", "expert"))
DENSE, EXPERTS = "Qwen/Qwen3-8B", "Qwen/Qwen3-30B-A3B"
COMMON = (
    f"algorithm.adv_estimator=grpo data.train_batch_size=64 {ACTOR}ppo_mini_batch_size=32 "
    f"{ACTOR}use_dynamic_bsz=True {ACTOR}ppo_max_token_len_per_gpu=4096 {ACTOR}use_kl_loss=True "
    "actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=4 trainer.nnodes=2"
)


def launch(settings="", model=DENSE, engine="model_engine=megatron"):
    return (
        f"python -m verl.trainer.main_ppo {engine} {COMMON} actor_rollout_ref.model.path={model} {settings}\n"
    )


def read(settings="", version="0.9.1", **parts):
    return read_job(JobRequest("job.sh", text=launch(settings, **parts), gpu="H100", verl_version=version))


def predict(settings="", **parts):
    return vrambench.predict(text=launch(settings, **parts), gpu="H100", verl_version="0.9.1")


@pytest.mark.parametrize(
    "engine",
    [
        "model_engine=megatron",
        "--config-name=ppo_megatron_trainer.yaml",
        f"{ACTOR}strategy=megatron",
        f"{TP}=1",
    ],
)
def test_each_way_to_choose_it(engine):
    trainer = read(engine=engine).job.trainer
    assert (trainer.strategy, trainer.gradient_checkpointing) == ("megatron", False)


@pytest.mark.parametrize("defaults", ["ppo_megatron_trainer", "ppo_trainer, override model_engine: megatron"])
def test_a_file_inherits_it(tmp_path, defaults):
    (path := tmp_path / "job.yaml").write_text(
        f"defaults: [{defaults}, _self_]\ndata:\n  train_batch_size: 8\n"
    )
    assert read_job(JobRequest(str(path), model=DENSE, gpu="H100")).job.trainer.strategy == "megatron"


@pytest.mark.parametrize(
    ("settings", "path", "value"),
    [
        (f"{OWN}context_parallel_size=2", "sequence_parallel", 2),
        (f"+{LAYERS}fp8=e4m3", "megatron.fp8", True),
        (f"{OWN}param_offload=True", "reference_param_offload", True),
        (f"{ACTOR}fsdp_config.param_offload=True", "param_offload", False),
        ("actor_rollout_ref.model.lora.rank=16", "lora_rank", 16),
        ("actor_rollout_ref.model.lora_rank=16", "lora_rank", 0),
        ("actor_rollout_ref.model.enable_gradient_checkpointing=True", "gradient_checkpointing", False),
        ("actor_rollout_ref.model.mtp.enable=True", "megatron.draft_layers", 1),
        (f"{OPTIMIZER}optimizer_offload_fraction=1", "megatron.cpu_optimizer_share", 0),
        (
            f"{OPTIMIZER}optimizer_offload_fraction=0.5 {OPTIMIZER}optimizer_cpu_offload=True",
            "megatron.cpu_optimizer_share",
            0.5,
        ),
        (f"{ACTOR}optim.exp_avg_dtype=bf16", "megatron.first_moment_dtype", "fp32"),
        (
            f"{ACTOR}optim.exp_avg_dtype=bf16 {ACTOR}optim.use_precision_aware_optimizer=True",
            "megatron.first_moment_dtype",
            "bf16",
        ),
        (
            f"{LAYERS}recompute_granularity=selective {LAYERS}recompute_modules=[moe,mlp]",
            "megatron.recompute_modules",
            ("mlp", "moe"),
        ),
        (f"{PP}=2 \"+{LAYERS}pipeline_model_parallel_layout='Et*8|(t*10|)*2,t*8L'\"", "megatron.virtual", 2),
        (
            "algorithm.adv_estimator=gae critic.megatron.optimizer_offload=True",
            "critic.optimizer_offload",
            True,
        ),
    ],
)
def test_settings(settings, path, value):
    reading = read(settings)
    assert reading.job.at(f"trainer.{path}") == value
    assert not reading.unmodelled and not reading.job.unmodelled
    assert Job.from_dict(json.loads(json.dumps(reading.job.to_dict()))) == reading.job


@pytest.mark.parametrize(
    "setting",
    [
        f"+{LAYERS}fp4=e2m1",
        f"+{LAYERS}a_new_buffer=True",
        f"+{LAYERS}ffn_hidden_size=9",
        f"{LAYERS}attention_backend=unfused",
        f"{REF}tensor_model_parallel_size=2",
    ],
)
def test_what_could_take_more_is_never_safe(setting):
    result = predict(f"{TP}=8 {setting}")
    assert setting.lstrip("+").lower() in result.unmodelled[0].lower() and not result.safe


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (f"{TP}=0", "at least 1"),
        (f"{OWN}tensor_model_paralel_size=2", "Did you mean"),
        (f"{LAYERS}recompute_granularity=all", "full, selective"),
        (f"+{LAYERS}pipeline_model_parallel_layout=abc", "a layout such as"),
        (f"{OPTIMIZER}optimizer_cpu_offload=True {OPTIMIZER}optimizer_offload_fraction=2", "from 0 to 1"),
        (f"{PP}=1000000", "at most 4,096 chunks"),
    ],
)
def test_bad_values(setting, message):
    with pytest.raises(InputError, match=message):
        predict(setting)


@pytest.mark.parametrize(
    ("settings", "model", "rule"),
    [
        (f"{TP}=8 {PP}=4", DENSE, "layout_among_gpus"),
        (f"{TP}=4 {EP}=8", EXPERTS, "layout_among_gpus"),
        (f"{EP}=2", DENSE, "layout_of_model"),
        (f"{PP}=8", DENSE, "layers_among_stages"),
        (f"{OWN}virtual_pipeline_model_parallel_size=2", DENSE, "layers_among_stages"),
        (f"{TP}=2 {EP}=8 {OWN}sequence_parallel=False", EXPERTS, "experts_without_sequence_parallel"),
        (
            f"{OWN}use_distributed_optimizer=False {ACTOR}optim.use_precision_aware_optimizer=True",
            DENSE,
            "precision_aware_optimizer",
        ),
        (f"{LAYERS}recompute_granularity=full", DENSE, "incomplete_recomputation"),
    ],
)
def test_a_refusal_and_its_repair(settings, model, rule):
    reading = read(settings, model=model)
    assert [each.rule.name for each in refusals_in(reading)] == [rule]
    assert not refusals_in(repaired(reading)[0])


def test_grad_offload_went_in_0_9_1():
    setting = f"{OWN}grad_offload=True"
    assert not read(setting, "0.9.0").refusals and "grad_offload" in read(setting).refusals[0]


def test_the_fullest_stage_decides():
    result = predict(f"{TP}=2 {PP}=4 +{LAYERS}num_layers_in_last_pipeline_stage=18 {OWN}param_offload=True")
    stages = result.to_dict()["pipeline_stages"]
    assert [stage["layers"] for stage in stages] == [6, 6, 6, 18]
    assert (
        result.peak_mib == pytest.approx(stages[-1]["peak_mib"])
        and stages[-1]["peak_mib"] > stages[1]["peak_mib"]
    )
    assert "no run with Megatron" in result.evidence_notes


def test_offloading_makes_room_for_the_engine_and_not_in_the_update():
    kept, moved = (
        predict(f"{TP}=4 {OWN}param_offload={on} {OWN}optimizer_offload={on} {REF}param_offload=True").stages
        for on in (False, True)
    )
    assert {"weights", "gradients", "master_weights", "optimizer_state"} <= kept[Stage.ROLLOUT].terms.keys()
    assert (
        not {"weights", "gradients", "master_weights", "optimizer_state"} & moved[Stage.ROLLOUT].terms.keys()
    )
    for name in ("weights", "gradients", "master_weights", "optimizer_state"):
        assert moved[Stage.ACTOR_UPDATE].terms[name] == pytest.approx(kept[Stage.ACTOR_UPDATE].terms[name])
    assert "reference_weights" in moved[Stage.REFERENCE_LOGPROB].terms


@pytest.mark.parametrize("version", ["0.5.0", "0.7.1", "0.9.1"])
def test_layouts_are_written_and_never_refused(version):
    reading = read(f"{ACTOR}strategy=megatron", version, model=EXPERTS, engine="")
    job = reading.job
    for layout in layouts(job, job.trainer)[::7]:
        changes = layout_changes(job, job.trainer, layout)
        assert job_with(reading, overrides_for(reading, changes)) == job.changed(changes)


def test_a_plan_holds_when_pasted():
    assert not predict().safe
    options = vrambench.plan(text=launch(), gpu="H100", verl_version="0.9.1").options
    assert options and any("model_parallel_size" in each for each in options[0].overrides)
    for option in options:
        pasted = predict(" ".join(option.overrides))
        assert pasted.safe and pasted.peak_mib == option.forecast.peak_mib


def test_a_saved_job_takes_overrides():
    job = predict(
        f"{TP}=4 {PP}=2 {OPTIMIZER}optimizer_cpu_offload=True {OPTIMIZER}optimizer_offload_fraction=1"
    ).job
    again = vrambench.predict(text=json.dumps(job.to_dict()), overrides=[f"{TP}=2"]).job
    assert explicit(again) == explicit(job.changed({"trainer.megatron.tensor": 2}))


def test_a_whole_configuration_refers_to_the_actors_sections():
    followed = f"'{REF}override_transformer_config=${{oc.select:{OWN}override_transformer_config,{{}}}}'"
    assert not read(
        f"{followed} +actor_rollout_ref.model.override_config.moe_config.freeze_moe_router=True"
    ).unmodelled


def test_the_critic_once_took_the_actors_recomputation():
    settings = f"algorithm.adv_estimator=gae {LAYERS}recompute_granularity=full"
    old, new = (read(settings, version).job.trainer.critic for version in ("0.5.0", "0.6.1"))
    assert old.gradient_checkpointing and not new.gradient_checkpointing


def test_experts_are_sent_one_by_one():
    assert largest_sent(read(model=EXPERTS).job) == 2048 * 4096
    assert largest_sent(read(model=EXPERTS, engine="").job) == 128 * 2 * 768 * 2048


def test_runs_calibrate_it(cli, tmp_path):
    job = read(f"{TP}=4 {PP}=2").job
    (path := tmp_path / "job.json").write_text(json.dumps(job.to_dict()))
    before = cli("predict", path, "--json").json
    for share in (0.4, 0.5, 0.6):
        run = a_run(job.changed({"rollout.utilization": share}), 1500)
        peak = round(run.observed_peak_mib)
        store(tmp_path / "runs" / str(share), run.job, run.state, observed_peak_mib=peak, run_id=str(share))
    assert cli("calibrate", tmp_path / "runs", "--json").json["added"] == 3
    after = cli("predict", path, "--json").json
    assert after["peak_mib"] - before["peak_mib"] == pytest.approx(1500, abs=400)
    assert "no run with Megatron" not in after["evidence_notes"]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=9))
def test_a_layout_reads_alike_in_each_spelling(counts):
    spellings = (
        "E" + "|".join("t" * count for count in counts) + "L",
        "E" + "|".join(f"(t)*{count}" for count in counts) + ",mL",
        [["decoder"] * count for count in counts],
    )
    assert {chunk_layers(each) for each in spellings} == {tuple(counts)}
