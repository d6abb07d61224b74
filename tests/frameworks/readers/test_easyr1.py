"""EasyR1's launches, files and logs as jobs; what it does with memory; and changes in its own spelling."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vrambench
from vrambench import InputError
from vrambench.dataset.field import load_field
from vrambench.dataset.field_jobs import job_of
from vrambench.frameworks.easyr1.config import ACTOR, DEFAULTS, EXPERIENCE, LORA, REF, ROLLOUT, UPDATE
from vrambench.frameworks.overrides import job_with, overrides_for
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.memory.forecast import forecast_reading
from vrambench.memory.states import model_states
from vrambench.memory.tokens import fullest_batch
from vrambench.spec import Stage

MIB = 1 << 20
MODEL = "Qwen/Qwen2.5-7B-Instruct"
CONFIG = f"""\
data: {{max_prompt_length: 256, max_response_length: 768, rollout_batch_size: 64}}
worker:
  actor:
    global_batch_size: 32
    {UPDATE}: 2
    {EXPERIENCE}: 4
    dynamic_batching: false
    model: {{model_path: {MODEL}}}
  rollout: {{n: 4, tensor_parallel_size: 1, gpu_memory_utilization: 0.4}}
trainer: {{n_gpus_per_node: 4}}
"""


def read(*overrides, text=CONFIG, **flags):
    return read_job(JobRequest(text=text, overrides=overrides, **{"gpu": "H100"} | flags))


def terms(stage, *overrides):
    return forecast_reading(read(*overrides)).stages[stage].terms


def test_a_launch_lies_over_its_file_and_is_not_verl(tmp_path):
    (tmp_path / "my.yaml").write_bytes(b"\xef\xbb\xbf" + CONFIG.replace("\n", "\r\n").encode())
    script = tmp_path / "run.sh"
    script.write_text(f"N=8\npython3 -m verl.trainer.main {ROLLOUT}n=$N config=my.yaml data.seed=3\n")
    job = read(text=None, source=script).job
    assert (job.framework, job.gpus, job.rollout.samples, job.rollout.max_model_len) == ("easyr1", 4, 8, 1024)
    assert job.id == read(f"{ROLLOUT}n=8").job.id
    assert not job.unmodelled


def test_a_missing_file_is_an_error_unless_it_is_the_shipped_example():
    with pytest.raises(InputError, match=r"line 1: config names mine.yaml, which is not here"):
        read(text="python -m verl.trainer.main config=mine.yaml")
    command = "python -m verl.trainer.main config=examples/config.yaml"
    new, old = read(text=command), read(text=command, framework_version="0.3.0")
    assert "as EasyR1 0.3.3.dev0 ships it" in new.assumed["launch_files"]
    assert (new.job.trainer.micro_batch, new.job.trainer.dynamic_batching) == (1, True)
    assert (old.job.trainer.micro_batch, old.job.trainer.dynamic_batching) == (4, False)
    assert (new.job.versions.vllm, old.job.versions.vllm) == ("0.11.0", "0.8.3")


def test_the_model_can_be_named_by_flag():
    assert read(text=f"python -m verl.trainer.main {ROLLOUT}n=4", model=MODEL).job.model.name == MODEL


def test_an_old_option_dates_the_file():
    reading = read(text=f"python -m verl.trainer.main {ACTOR}ulysses_sequence_parallel_size=2", model=MODEL)
    assert (reading.job.versions.of("easyr1"), reading.job.trainer.sequence_parallel) == ("0.3.0", 2)
    assert overrides_for(reading, {"trainer.lora_rank": 32}) is None


def test_the_head_has_no_entropy_and_four_copies_in_the_update():
    vocabulary = read().job.model.vocab_size
    assert terms(Stage.ACTOR_UPDATE, f"{ACTOR}{UPDATE}=8")["logits"] == 8 * 1024 * vocabulary * 8 / MIB
    old, reference = (terms(stage)["logits"] for stage in (Stage.OLD_LOGPROB, Stage.REFERENCE_LOGPROB))
    assert old == reference


def test_a_dynamic_micro_batch_may_overfill_by_one_sequence():
    job = read(f"{ACTOR}dynamic_batching=true").job
    assert fullest_batch(job, 32, 2, None, 1).tokens == 3 * 1024
    assert fullest_batch(job, 32, 2, None, 2).tokens == 3 * 512


def test_kahans_optimizer_takes_six_bytes_and_the_reference_two():
    job = read(f"{ACTOR}optim.strategy=adamw_bf16").job
    held = {name: mib * MIB for name, mib, _ in model_states(job, job.trainer).after_update}
    share = job.model.parameters / 4
    sizes = [held[name] / share for name in ("weights", "optimizer_state", "reference_weights")]
    assert sizes == pytest.approx([4, 6, 2])
    assert "reference_weights" not in terms(Stage.ROLLOUT, f"{REF}fsdp.enable_cpu_offload=true")


def test_a_base_is_in_bf16_under_fp32_adapters_and_returns_by_layer_for_the_sync():
    overrides = f"{LORA}rank=16", f"{ACTOR}offload.offload_params=true"
    model = read().job.model
    shard = (2 * model.parameters + 4 * model.lora_parameters(16)) / 4 / MIB
    assert terms(Stage.ACTOR_UPDATE, *overrides)["weights"] == pytest.approx(shard)
    assert terms(Stage.WEIGHT_SYNC, *overrides).get("weights", 0) <= shard / model.layers


def test_its_logged_counters_leave_out_the_sleeping_pool():
    low, high = (
        forecast_reading(read(f"{ROLLOUT}gpu_memory_utilization={share}")).logged for share in (0.3, 0.6)
    )
    assert low.max_memory_allocated_gib == pytest.approx(high.max_memory_allocated_gib)


@pytest.mark.parametrize(
    "changes",
    [
        {"rollout.utilization": 0.3, "rollout.tensor_parallel": 2, "rollout.enforce_eager": True},
        {"trainer.micro_batch": 1, "trainer.logprob_micro_batch": 2, "trainer.sequence_parallel": 2},
        {"trainer.param_offload": True, "trainer.optimizer_offload": True, "trainer.master_dtype": "bf16"},
        {"trainer.lora_rank": 32, "lengths.max_response": 384},
        {"gpus": 16, "nodes": 2},
    ],
)
def test_changes_are_written_in_its_own_options(changes):
    reading = read()
    overrides = overrides_for(reading, changes)
    assert {each.partition("=")[0] for each in overrides} <= DEFAULTS.keys()
    assert {path: job_with(reading, overrides).at(path) for path in changes} == changes


@pytest.mark.parametrize("changes", [{"trainer.strategy": "fsdp2"}, {"trainer.fused_head": True}])
def test_what_it_lacks_is_not_offered(changes):
    assert overrides_for(read(), changes) is None


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        (f"{ROLLOUT}n=1", "several responses"),
        (f"{ACTOR}global_batch_size=48", "does not divide the rollout batch"),
        (f"{ACTOR}{UPDATE}=3", "does not divide a GPU's 32"),
        (f"{ACTOR}{EXPERIENCE}=3", "does not divide the rollout's 256"),
        (f"{ACTOR}fsdp.enable_cpu_offload=true", "cannot accumulate"),
        ("data.max_response_length=8192", "fewer than the caps' 8,448"),
    ],
)
def test_what_it_refuses_a_plan_mends(override, reason):
    from vrambench.advice.options import repaired

    reading = read(override)
    assert reason in reading.refusals[0]
    assert not repaired(reading)[0].refusals


def test_a_critic_and_an_option_of_a_later_release_are_refused():
    assert any("its critic" in each for each in read("algorithm.adv_estimator=gae").refusals)
    assert "has no option" in read(framework_version="0.3.1").refusals[0]


@pytest.mark.parametrize(
    "override",
    [
        f"{ACTOR}fsdp.enable_rank0_init=false",
        f"{REF}fsdp.torch_dtype=fp32",
        f"{REF}fsdp.enable_full_shard=false",
        f"{ACTOR}model.override_config.num_hidden_layers=99",
        f"{ROLLOUT}max_turns=4",
        "data.mini_rollout_batch_size=128",
    ],
)
def test_what_could_take_more_is_listed(override):
    assert read(override).unmodelled[0].startswith(override.partition("=")[0])


def test_a_misspelt_option_is_named():
    with pytest.raises(InputError, match=f"Did you mean {ROLLOUT}tensor_parallel_size"):
        read(f"{ROLLOUT}tensor_paralel_size=2")


@pytest.mark.parametrize("version", ["0.3.0", "0.3.2", "0.3.3.dev0"])
def test_a_saved_job_reads_back(version):
    adapted = [f"{LORA}rank=8", f"{LORA}target_modules=q_proj,v_proj"] if "dev" in version else []
    text = f"python -m verl.trainer.main config=examples/config.yaml {ACTOR}optim.strategy=adamw_bf16"
    saved = read(*adapted, text=text, framework_version=version, model="Qwen/Qwen2.5-VL-3B-Instruct").job
    again = read(text=json.dumps(saved.to_dict()))
    assert (again.job.id, again.refusals) == (saved.id, ())


def test_a_log_gives_its_job_and_its_cause_of_death(tmp_path):
    import yaml

    printed = yaml.safe_load(CONFIG)
    printed["worker"]["actor"]["global_batch_size_per_device"] = -1
    lines = [f"\x1b[36m(Runner pid=71)\x1b[0m {line}" for line in json.dumps(printed, indent=2).splitlines()]
    lines.insert(9, "(WorkerDict pid=90)   Loading")
    lines += [
        "Traceback (most recent call last):",
        '  File "/x/verl/trainer/ray_trainer.py", line 600, in fit',
        "    old = self.actor_rollout_ref_wg.compute_log_probs(batch)",
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 9.00 GiB.",
    ]
    log = tmp_path / "run.log"
    log.write_text("\n".join(lines) + "\n")
    job = read(text=None, source=log).job
    assert job.id == read(framework_version="0.3.2").job.id
    diagnosis = read(text=None, source=log).run.diagnosis
    assert (diagnosis.stage, diagnosis.advice[0]) == (Stage.OLD_LOGPROB, f"Lower {ACTOR}{EXPERIENCE}.")


def test_its_published_runs_are_jobs():
    jobs = [job_of(record) for record in load_field() if record.framework == "easyr1"]
    assert len(jobs) == 14
    assert {job.versions.of("easyr1") for job in jobs} == {"0.3.0", "0.3.2"}


VALUES = st.sampled_from(["0", "1", "2", "-1", "0.5", "true", "null", "x", "[1]", "bf16", "gae", "1e99"])


@given(
    st.dictionaries(st.sampled_from(sorted(key for key in DEFAULTS if "path" not in key)), VALUES, max_size=3)
)
def test_any_values_give_a_forecast_or_a_clear_error(values):
    try:
        assert forecast_reading(read(*(f"{key}={value}" for key, value in values.items()))).peak_mib > 0
    except vrambench.VrambenchError as error:
        assert str(error)
