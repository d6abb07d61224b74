"""Reward models, teachers, pools and turns, from a user's options to the verdict."""

import json

import pytest

from tests.frameworks.readers.inputs import ACTOR, FIXED, QWEN, REF, ROLLOUT, job_of, read, said, script
from tests.memory.toy import moments, toy
from vrambench.advice.plan import plan
from vrambench.catalog.models import resolve_model
from vrambench.errors import InputError
from vrambench.frameworks.overrides import job_with, overrides_for
from vrambench.memory.forecast import forecast, forecast_reading
from vrambench.memory.terms import MIB
from vrambench.report import words
from vrambench.spec import Job, Stage, State
from vrambench.spec.job import Resident

SEVEN, LARGE = "Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2.5-72B-Instruct"
RM, TEACHER = "reward.reward_model.", "distillation.teacher_models.teacher_model."
SERVED = (*FIXED, f"{RM}enable=True", f"{RM}model_path={SEVEN}", f"{RM}rollout.name=vllm")
OWN_POOL = (f"{RM}enable_resource_pool=True", f"{RM}nnodes=1", f"{RM}n_gpus_per_node=4")
WORKER = (
    *FIXED,
    "reward_model.enable=True",
    f"reward_model.model.path={SEVEN}",
    "reward_model.micro_batch_size_per_gpu=16",
)
TAUGHT = (*FIXED, "distillation.enabled=True", "distillation.nnodes=1", f"{TEACHER}model_path={SEVEN}")
SEPARATE = (
    *FIXED,
    "trainer.v1.trainer_mode=separate_async",
    f"{ROLLOUT}nnodes=1",
    f"{ROLLOUT}n_gpus_per_node=2",
)
APART = (*SEPARATE, "actor_rollout_ref.hybrid_engine=False")
TRL = (f"model_name_or_path={QWEN}", "num_generations=8", "dtype=bfloat16", "per_device_train_batch_size=8")
SERVER = (*TRL, "use_vllm=true", "vllm_mode=server")
OLD = {"verl_version": "0.6.1", "vllm_version": "0.11.0"}
SHAPE = resolve_model(SEVEN)[0]
BODY = SHAPE.parameters - SHAPE.embedding_parameters  # a score takes the place of the untied head


def predicted(*overrides, **flags):
    return forecast_reading(read(None, *overrides, **flags))


def test_a_served_reward_model_wakes_beside_the_trainer():
    result = predicted(*SERVED, f"{RM}rollout.gpu_memory_utilization=0.6")
    terms = result.stages[Stage.ROLLOUT].terms
    assert result.safe and not result.pools and "vllm_weights" not in terms and terms["optimizer_state"]
    assert terms["reward_weights"] == pytest.approx(SHAPE.parameters * 2 / 2 / MIB)
    plain = predicted(*FIXED)
    assert result.logged.max_memory_allocated_gib == plain.logged.max_memory_allocated_gib
    assert result.host_mib - plain.host_mib == pytest.approx(4 * 1.4 * SHAPE.parameters / MIB)


def test_a_reward_model_that_never_sleeps_stays_beside_the_rollout():
    result = predicted(*SERVED, f"{RM}rollout.free_cache_engine=False")
    assert (
        result.state is State.MEMORY_FAILURE and "reward_kv_cache" in result.stages[Stage.ACTOR_UPDATE].terms
    )


def test_a_reward_model_must_fit_its_own_share():
    result = predicted(*SERVED, f"{RM}rollout.gpu_memory_utilization=0.08")
    assert result.peak_mib < result.job.limit_mib and result.state is State.MEMORY_FAILURE
    assert [check.name for check in result.checks if not check.passed] == ["reward_kv_cache_room"]


def test_the_reward_worker_streams_its_weights_from_the_host():
    result = predicted(
        *WORKER, "reward_model.micro_batch_size_per_gpu=64", f"{ROLLOUT}gpu_memory_utilization=0.1", **OLD
    )
    terms = result.stages[Stage.ROLLOUT].terms
    layer = 64 * 1024 * (8 * SHAPE.hidden_size + 6 * SHAPE.intermediate_size) / MIB
    assert not result.unmodelled and "reward_weights" not in terms
    assert terms["reward_layer_activations"] == pytest.approx(layer, rel=0.2)  # a fitted factor


@pytest.mark.parametrize(("sharding", "ways"), [("zero2", 1), ("fsdp2", 1), ("zero3", 4)])
def test_trl_keeps_a_reward_model_whole_except_under_zero3(sharding, ways):
    result = predicted(*TRL, f"reward_funcs={SEVEN}", f"accelerate_config={sharding}", gpus=4)
    assert not result.unmodelled
    assert result.stages[Stage.ACTOR_UPDATE].terms["reward_weights"] == pytest.approx(2 * BODY / ways / MIB)


def test_every_reward_model_of_a_python_script_counts():
    text = (
        f"own = AutoModelForSequenceClassification.from_pretrained('{SEVEN}')\n"
        "args = GRPOConfig(num_generations=4, model_init_kwargs={'dtype': 'bfloat16'})\n"
        f"GRPOTrainer(model='{QWEN}', args=args, reward_funcs=[own, length, '{SEVEN}', '{QWEN}'])"
    )
    found = sorted((each.model.name, each.dtype) for each in job_of(text).residents)
    assert found == [(QWEN, "bf16"), (SEVEN, "bf16"), (SEVEN, "fp32")]


@pytest.mark.parametrize(
    ("overrides", "name", "too_large"),
    [
        ((*SERVED, *OWN_POOL), "reward", f"{RM}model_path={LARGE}"),
        (TAUGHT, "teacher", f"{TEACHER}model_path={LARGE}"),
        (APART, "rollout", f"{ROLLOUT}gpu_memory_utilization=0.02"),
        (SERVER, "rollout", "vllm_server.gpu_memory_utilization=0.02"),
    ],
)
def test_a_job_is_safe_only_if_every_pool_is(overrides, name, too_large):
    fits, fails = predicted(*overrides), predicted(*overrides, too_large)
    assert fits.safe and [pool["name"] for pool in fits.to_dict()["pools"]] == ["trainer", name]
    assert [pool.safe for pool in fails.pools] == [True, False] and fails.peak_mib == fits.peak_mib
    assert not fails.safe and fails.state is State.MEMORY_FAILURE and name in fails.unsafe_because[0]
    assert name in words.verdict_sentence(fails)
    assert sum(text.startswith("Pool ") for text, _ in words.qualifications(fails)) == 2


def test_a_teacher_holds_the_logits_of_whole_prompts():
    terms = (
        predicted(*TAUGHT).pools[1].terms | predicted(*TAUGHT, "data.max_response_length=3840").pools[1].terms
    )
    assert terms["logits"] == pytest.approx(14 * 4096 * SHAPE.vocab_size / MIB)


def test_added_teachers_replace_the_default_one():
    added = [
        f"+distillation.teacher_models.{name}.{option}"
        for name in ("math", "code")
        for option in (f"model_path={QWEN}", "num_replicas=2", "inference.tensor_model_parallel_size=2")
    ]
    pools = predicted(*TAUGHT, *added).pools[1:]
    assert [(pool.name, pool.gpus) for pool in pools] == [("teacher math", 4), ("teacher code", 4)]


def test_top_k_distillation_keeps_three_fp32_copies():
    topk = predicted(*TAUGHT, "distillation.distillation_loss.loss_mode=forward_kl_topk")
    logits = topk.stages[Stage.ACTOR_UPDATE].terms["logits"]
    assert logits == pytest.approx((2 + 12) * 4 * 1024 * topk.job.model.vocab_size / MIB)


def test_summed_squared_probabilities_copy_the_old_logits():
    summed, plain = (
        predicted(*FIXED, f"{ACTOR}calculate_sum_pi_squared={on}").stages[Stage.OLD_LOGPROB].terms["logits"]
        for on in (True, False)
    )
    assert summed / plain == pytest.approx((4 + 10) / 4)


def test_a_pool_receives_weights_through_three_buckets():
    pool = predicted(*APART, f"{ROLLOUT}free_cache_engine=False").pools[1]
    assert pool.limiting_stage is Stage.WEIGHT_SYNC and pool.terms["sync_bucket"] == 3 * 2048


def test_hybrid_engines_run_on_both_pools():
    result = predicted(*SEPARATE)
    assert not result.unmodelled and result.pools[1].gpus == 2
    assert "kv_cache" in result.stages[Stage.ROLLOUT].terms


@pytest.mark.parametrize("gpu", ["RTX4090", "A100-40GB", "H100"])
def test_a_server_that_is_not_described_is_assumed_to_have_room(gpu):
    result = predicted(*SERVER, gpu=gpu)
    assert result.pools[1].safe and any("server is taken" in each for each in result.assumptions)


def test_the_server_is_read_from_the_script():
    text = (
        f"trl vllm-serve --model {QWEN} --tensor-parallel-size 2 --data_parallel_size 2"
        " --max_model_len 4096 &\n"
        f"trl grpo --model_name_or_path {QWEN} --use_vllm --vllm_mode server"
    )
    rollout = job_of(text).rollout
    assert (rollout.pool_gpus, rollout.tensor_parallel, rollout.max_model_len) == (4, 2, 4096)


def test_a_reference_of_another_size():
    larger = predicted(*FIXED, f"+{REF}model.path={LARGE}", **OLD)
    assert not larger.unmodelled and larger.job.trainer.reference_model.name == LARGE
    plain = predicted(*FIXED, **OLD).stages[Stage.REFERENCE_LOGPROB].terms["gathered_weights"]
    assert larger.stages[Stage.REFERENCE_LOGPROB].terms["gathered_weights"] > 5 * plain


@pytest.mark.parametrize(
    "override",
    [f"{RM}model_path=/no/such/judge", f"{RM}rollout.quantization=fp8", f"{RM}rollout.data_parallel_size=2"],
)
def test_what_is_not_known_of_a_resident_stays_unmodelled(override):
    assert read(None, *SERVED, override).unmodelled


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (f"{RM}enable_resource_pool=True", "nnodes"),
        (f"{RM}rollout.tensor_model_parallel_size=3", "reward engine"),
    ],
)
def test_an_impossible_pool_is_an_error(override, message):
    with pytest.raises(InputError, match=message):
        predicted(*SERVED, override)


@pytest.mark.parametrize(
    ("overrides", "flags"),
    [
        *((each, {}) for each in (SERVED, (*SERVED, *OWN_POOL), TAUGHT, SEPARATE, APART, SERVER)),
        ((*TRL, f"reward_funcs={SEVEN}"), {}),
        ((*FIXED, f"{ROLLOUT}multi_turn.enable=True"), {}),
        ((*WORKER, f"+{REF}model.path={SEVEN}"), OLD),
    ],
)
def test_it_survives_saving(overrides, flags):
    result = predicted(*overrides, **flags)
    assert Job.from_dict(json.loads(json.dumps(result.job.to_dict()))) == result.job
    assert job_of(json.dumps(result.to_dict()), **flags).id == result.job.id


def test_a_plan_moves_a_residents_own_options():
    reading = read(None, *SERVED, f"{RM}rollout.gpu_memory_utilization=0.95")
    changes = {"residents.0.serving.utilization": 0.4}
    assert overrides_for(reading, changes) == [f"{RM}rollout.gpu_memory_utilization=0.4"]
    assert not forecast_reading(reading).safe
    assert forecast(job_with(reading, plan(reading).options[0].overrides)).safe


def test_verl_cuts_all_turns_to_the_caps():
    turns = read(
        None,
        *FIXED,
        f"{ROLLOUT}multi_turn.enable=True",
        f"{ROLLOUT}agent.default_agent_loop=tool_agent",
        workload="gsm8k",
    )
    assert not turns.unmodelled and turns.job.lengths == job_of(None, *FIXED).lengths
    assert "single turns" in said(turns)
    assert read(None, *FIXED, f"{ROLLOUT}agent.default_agent_loop=my_agent").unmodelled


def test_the_chat_scheduler_stops_only_at_the_context():
    chat = (f"{ROLLOUT}multi_turn.enable=True", f"{ROLLOUT}mode=async", f"{ROLLOUT}max_model_len=4096")
    assert job_of(None, *FIXED, *chat, verl_version="0.4.1").lengths.max_response == 4096 - 256


@pytest.mark.parametrize(("turns", "response"), [(2, 2 * (400 + 300) + 400), (9, 4096)])
def test_search_r1_trains_on_all_turns(turns, response):
    lengths = ("data.max_prompt_length=4096", "data.max_response_length=400", "data.max_start_length=1024")
    own = ("data.max_obs_length=300", f"max_turns={turns}", f"{ROLLOUT}n=1", f"{ROLLOUT}n_agent=5")
    reading = read(script(*FIXED, *lengths, *own), verl_version=None, vllm_version=None)
    job = reading.job
    assert (job.lengths.max_prompt, job.lengths.max_response) == (1024, response) and not reading.unmodelled
    assert (job.trainer.batch_size, job.rollout.max_model_len, job.versions.verl) == (64 * 5, 4496, "0.1")


def test_verl_agent_counts_each_turn_as_a_sample():
    small = (*FIXED, "data.train_batch_size=6", f"{ACTOR}ppo_mini_batch_size=256", f"{ROLLOUT}n=1")
    assert read(script(*small), verl_version="0.3.1").refusals
    reading = read(
        script(*small, "env.max_steps=15", "env.rollout.n=8"), verl_version=None, vllm_version=None
    )
    assert not reading.refusals and not reading.unmodelled and reading.job.trainer.batch_size == 768


def test_a_sharded_resident_gathers_its_layers_beside_a_whole_trainer():
    job = toy({"residents": (Resident("teacher", toy().model, placement="sharded"),)}, strategy="zero2")
    # The embedding of 64 Mi elements and two layers of 15, in 16 bits.
    assert moments(job, Stage.ROLLOUT)[-1]["teacher_gathered_weights"] == 2 * (64 + 2 * 15)
