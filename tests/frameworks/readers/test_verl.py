import re

import pytest

from tests.frameworks.readers.inputs import (
    ACTOR,
    DYNAMIC,
    FIXED,
    FSDP,
    GLOBAL,
    MODEL,
    PPO,
    QWEN,
    REF,
    ROLLOUT,
    job_of,
    read,
    said,
    script,
)
from vrambench.errors import InputError
from vrambench.frameworks.fields import option_fields

BASE = script(*FIXED)
VLLM = f"+{ROLLOUT}engine_kwargs.vllm."


@pytest.mark.parametrize(
    ("overrides", "path", "value"),
    [
        (f"{ROLLOUT}n=2 ++{ROLLOUT}n=3", "rollout.samples", 3),
        (f"~{ROLLOUT}n", "rollout.samples", 1),
        (f"{ACTOR}fsdp_config={{param_offload:true}}", "trainer.param_offload", True),
        (f"{ROLLOUT}max_model_len=${{data.max_response_length}}", "rollout.max_model_len", 768),
        (f"{ROLLOUT}max_num_seqs=${{.n}}0", "rollout.max_num_seqs", 40),
        (f"{ROLLOUT}max_num_seqs=${{oc.select:no.such,7}}", "rollout.max_num_seqs", 7),
        (f"{ACTOR}ulysses_sequence_parallel_size=2", "trainer.sequence_parallel", 2),
        (f"{FSDP}ulysses_sequence_parallel_size=4 {MODEL}lora_rank=8", "trainer.sequence_parallel", 4),
        (
            f"{MODEL}lora_rank=8 {MODEL}target_modules=[q_proj,v_proj]",
            "trainer.lora_targets",
            ("q_proj", "v_proj"),
        ),
        (f"{MODEL}lora.merge=True", "trainer.lora_merge", True),
        (f"{FSDP}model_dtype=bfloat16", "trainer.master_dtype", "bf16"),
        (f"+{FSDP}mixed_precision.param_dtype=fp16", "trainer.compute_dtype", "fp16"),
        (f"{FSDP}offload_policy=True", "trainer.cpu_offload", False),
        (f"{FSDP}offload_policy=True {ACTOR}strategy=fsdp2", "trainer.cpu_offload", True),
        (f"{FSDP}fsdp_size=2", "trainer.shard_group_size", 2),
        (f"{ACTOR}optim.optimizer=AdamW8bit", "trainer.optimizer", "adamw_8bit"),
        (f"{ACTOR}entropy_coeff=1e-3", "trainer.entropy_in_update", True),
        (f"{FSDP}entropy_from_logits_with_chunking=True", "trainer.chunked_entropy", True),
        (f"{ACTOR}use_kl_loss=False", "trainer.reference", False),
        (f"{ACTOR}use_kl_loss=False algorithm.use_kl_in_reward=True", "trainer.reference", True),
        ("critic.enable=True", "trainer.critic", True),
        (f"{ROLLOUT}ignore_eos=True", "lengths.forced_response", 768),
        (f"{ROLLOUT}enable_chunked_prefill=False", "rollout.max_batched_tokens", 32768),
        (f"+{ROLLOUT}enable_sleep_mode=False", "rollout.sleep", False),
        (f"{ROLLOUT}name=hf", "rollout.engine", "transformers"),
        (f"{VLLM}kv_cache_dtype=fp8_e4m3", "rollout.kv_cache_dtype", "fp8"),
        (f"{VLLM}gpu_memory_utilization=0.9", "rollout.utilization", 0.9),
        (f"{VLLM}compilation_config.cudagraph_capture_sizes=[1,8]", "rollout.graph_sizes", (1, 8)),
        ("actor_rollout_ref.hybrid_engine=False", "rollout.colocated", False),
        ("trainer.val_before_train=False", "schedule.validation", False),
        ("trainer.save_freq=5", "schedule.checkpoint", True),
    ],
)
def test_an_option_reaches_its_field(overrides, path, value):
    reading = read(BASE, *overrides.split())
    assert option_fields(reading.job)[path] == value
    assert not reading.unmodelled


def test_each_version_has_its_own_defaults():
    old, new = (job_of(BASE, verl_version=version).rollout for version in ("0.4.1", "0.9.1"))
    assert (old.max_model_len, old.enforce_eager, old.max_num_seqs, old.load_format) == (
        1024,
        True,
        1024,
        "dummy",
    )
    assert (new.max_model_len, new.enforce_eager, new.max_num_seqs) == (None, False, 256)
    assert job_of(BASE, f"{ROLLOUT}free_cache_engine=False", verl_version="0.4.1").rollout.sleep
    assert job_of(BASE, f"{ACTOR}use_kl_loss=False", verl_version="0.2.0.dev").trainer.reference


def test_an_option_that_a_version_ignores_saves_nothing():
    reading = read(BASE, f"{ACTOR}entropy_from_logits_with_chunking=True", verl_version="0.8.0")
    assert not reading.job.trainer.chunked_entropy
    assert "has no effect" in said(reading)
    assert "has no critic.model.fsdp_config" in said(
        read(script(*PPO), "critic.model.fsdp_config.param_offload=1")
    )


def test_defaults_are_stated_and_settings_are_not():
    reading = read(BASE)
    assert "gpu_memory_utilization=0.5" in reading.assumed["rollout.utilization"]
    assert "32,768 positions" in reading.assumed["rollout.max_model_len"]
    assert "rollout.samples" not in reading.assumed


def test_a_global_micro_batch_is_shared_among_the_replicas():
    assert job_of(script(*GLOBAL)) == job_of(BASE)
    assert job_of(script(*GLOBAL), f"{ACTOR}ulysses_sequence_parallel_size=2").trainer.micro_batch == 8
    assert job_of(script(*GLOBAL), gpus=8).trainer.micro_batch == 2
    reading = read(script(*GLOBAL), f"{ACTOR}ppo_micro_batch_size_per_gpu=1")
    assert reading.job.trainer.micro_batch == 1
    assert "to null" in said(reading)


def test_forward_passes_follow_the_token_budget_unless_given_their_own():
    trainer = job_of(script(*DYNAMIC), f"{REF}log_prob_max_token_len_per_gpu=4096").trainer
    assert (trainer.token_budget, trainer.logprob_token_budget, trainer.reference_token_budget) == (
        8192,
        None,
        4096,
    )


def test_the_critic_is_batched_as_its_version_does_it():
    def critic(version, *overrides):
        job = job_of(script(*PPO, "critic.ppo_max_token_len_per_gpu=9000"), *overrides, verl_version=version)
        return job.trainer.critic.micro_batch, job.trainer.critic.token_budget

    assert critic("0.6.1") == (4, None)
    assert critic("0.8.0") == critic("0.9.1", "trainer.use_v1=False") == (4, 9000)
    assert critic("0.9.1") == (4, 32768)


def test_the_critic_has_its_own_model_only_if_it_differs():
    assert job_of(script(*PPO), model="Qwen/Qwen3-4B").trainer.critic.model is None
    other = job_of(script(*PPO), "critic.model.path=Qwen/Qwen2.5-0.5B-Instruct").trainer.critic.model
    assert other.hidden_size == 896


def test_generation_alone_and_a_rollout_elsewhere():
    old = job_of(f"python -m verl.trainer.main_generation model.path={QWEN} rollout.response_length=64")
    assert (old.trainer, old.rollout.samples, old.lengths.max_prompt, old.lengths.max_response) == (
        None,
        5,
        1536,
        64,
    )
    assert job_of(BASE.replace("main_ppo", "main_generation_server")) == job_of(BASE, generation_only=True)
    assert job_of(BASE, generation_only=True).trainer is None
    separate = BASE.replace("trainer.main_ppo", "experimental.fully_async_policy.fully_async_main")
    assert not job_of(separate).rollout.colocated


@pytest.mark.parametrize(
    "override",
    [
        f"{ROLLOUT}name=trtllm",
        f"{ROLLOUT}agent.default_agent_loop=my_agent",
        f"{ROLLOUT}quantization=torchao",
        "reward_model.enable=True",
        f"{ACTOR}optim.optimizer=Muon",
        f"{VLLM}cpu_offload_gb=4",
        f"+{MODEL}override_config.num_hidden_layers=2",
        f"+{MODEL}override_config.attn_implementation=eager",
        f"+{ACTOR}my_offload_trick=True",
        f"+{MODEL}param_offload=True",
    ],
)
def test_what_is_not_modelled_is_named(override):
    (sentence,) = read(BASE, override).unmodelled
    assert sentence.startswith(override.lstrip("+"))


def test_the_script_itself_can_leave_things_out():
    text = f"export PYTORCH_CUDA_ALLOC_CONF=roundup_power2_divisions:4\n{script(*FIXED, '$(cat more)')}{BASE}"
    assert re.search("cat more.*more jobs.*roundup", " ".join(read(text).unmodelled))
    assert read(BASE, model="deepseek-ai/DeepSeek-V3.2").unmodelled


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (f"{ROLLOUT}gpu_memory_utilisation=0.4", f"line 16: .* Did you mean {ROLLOUT}gpu_memory_utilization"),
        (f"+{FSDP}parm_offload=True", f"Did you mean {FSDP}param_offload"),
        (f"{ACTOR}optimizer_offload=True", f"Did you mean {FSDP}optimizer_offload"),
        ("actor_rollout.rollout.n=2", f"Did you mean {ROLLOUT}n"),
        ("critic.fsdp.parm_offload=True", "Did you mean critic.fsdp.param_offload"),
        (f"{ACTOR}strategy=veomni", "only verl's fsdp"),
        ("model_engine=veomni", "only verl's fsdp"),
        ("--config-name=ppo_veomni_trainer.yaml", "Veomni"),
        (f"{ROLLOUT}n=$N", "--env N=VALUE"),
        (f"{ROLLOUT}n=<samples>", "placeholder"),
        (f"{MODEL}path=$MODEL", "--env MODEL=VALUE, or give --model"),
        (f"{ROLLOUT}n=2,4", "sweep"),
        (f"{ROLLOUT}n=0", "at least 1"),
        (f"{ROLLOUT}n=1.5", "a whole number"),
        (f"{ROLLOUT}enforce_eager=maybe", "True or False"),
        (f"{ROLLOUT}n='${{{ROLLOUT}n}}'", "refers to itself"),
        (f"{ROLLOUT}n='${{oc.env:HOME}}'", "--env HOME=VALUE"),
    ],
)
def test_what_cannot_be_read_is_refused(setting, message):
    with pytest.raises(InputError, match=message):
        read(script(*FIXED, setting))


def test_runaway_references_are_refused():
    chain = [f"+x.a{n}=${{x.a{n + 1}}}${{x.a{n + 1}}}" for n in range(40)]
    with pytest.raises(InputError, match="too many other options"):
        read(BASE, *chain, "+x.a40=1", f"{ROLLOUT}n=${{x.a0}}")


def test_an_unknown_value_matters_only_if_memory_depends_on_it(monkeypatch):
    monkeypatch.setenv("N", "2")
    idle = (
        "data.train_files=$(ls)",
        "trainer.project_name=<mine>",
        "critic.ppo_micro_batch_size=$N",
        "$EXTRA",
    )
    assert job_of(script(*FIXED, *idle, f"{MODEL}path=$HOME/models/Qwen2.5-3B-Instruct")) == job_of(BASE)
    needed = script(*FIXED, f"{ROLLOUT}n=$N")
    assert job_of(needed, env={"N": "8"}) == job_of(needed, f"{ROLLOUT}n=8") == job_of(BASE, f"{ROLLOUT}n=8")
    assert job_of(script(*FIXED, "trainer.n_gpus_per_node=$(nvidia-smi -L | wc -l)"), gpus=4) == job_of(BASE)


def test_a_configuration_file_lies_under_the_overrides(tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/base.yaml").write_text("actor_rollout_ref: {rollout: {max_num_seqs: 7, n: 1}}")
    (tmp_path / "config/mine.yaml").write_text("defaults: [ppo_trainer, base, _self_]\ntrainer: {nnodes: 2}")
    (tmp_path / "run.sh").write_text(script("--config-path=$PWD/config --config-name mine", *FIXED))
    job = job_of(source=tmp_path / "run.sh")
    assert (job.gpus, job.rollout.max_num_seqs, job.rollout.samples) == (8, 7, 4)
    assert "not here" in read(script("--config-name=absent", *FIXED)).unmodelled[0]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (f"{ACTOR}ppo_micro_batch_size_per_gpu=3", "do not divide"),
        (f"{ACTOR}use_dynamic_bsz=True {ACTOR}ppo_max_token_len_per_gpu=512", "holds no sequence"),
        (f"{MODEL}lora_rank=8 {ROLLOUT}layered_summon=True", "safetensors"),
    ],
)
def test_what_verl_itself_would_refuse_is_said(overrides, reason):
    assert reason in said(read(BASE, *overrides.split()))
