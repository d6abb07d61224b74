from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.frameworks.readers import inputs
from tests.frameworks.readers.flagged import VALUES, crash_log, is_written, reads_back
from tests.frameworks.readers.inputs import QWEN, said
from vrambench.errors import InputError
from vrambench.frameworks.base import framework_named
from vrambench.frameworks.openrlhf.config import FLAGS
from vrambench.frameworks.overrides import overrides_clearing, overrides_for, reading_with, refusals_in
from vrambench.memory.forecast import forecast_reading
from vrambench.spec.job import RolePool

JUDGE = "Qwen/Qwen2.5-1.5B"
START = "python3 -m openrlhf.cli.train_ppo_ray "
PPO = START + (
    f"--actor.model_name_or_path {QWEN} --reward.model_name_or_path {JUDGE} --actor.num_gpus_per_node 4 "
    "--ref.num_gpus_per_node 4 --critic.num_gpus_per_node 4 --reward.num_gpus_per_node 4 "
    "--vllm.num_engines 2 "
    "--vllm.tensor_parallel_size 2 --vllm.gpu_memory_utilization 0.6 --ds.zero_stage 3 --ds.packing_samples "
    "--rollout.batch_size 64 --rollout.n_samples_per_prompt 4 --train.batch_size 128 "
    "--train.micro_batch_size 4 "
    "--rollout.micro_batch_size 8 --data.max_len 3072 --rollout.max_new_tokens 2048 --actor.adam.lr 5e-7 "
    "--actor.gradient_checkpointing_enable "
)
HYBRID = PPO + "--train.colocate_all --vllm.enable_sleep --ds.enable_sleep "


def formerly(text):
    names = {name: flag.former for name, flag in FLAGS.items()} | {"actor.adam.lr": "actor_learning_rate"}
    return " ".join(f"--{names[word[2:]]}" if word.startswith("--") else word for word in text.split()) + " "


OLDEST = formerly(HYBRID).replace("--max_len 3072 --max_new_tokens", "--bf16 --flash_attn --generate_max_len")


def read(text, *overrides, **flags):
    return inputs.read(text, *overrides, **{"vllm_version": None} | flags)


def test_a_hybrid_engine_is_read_whole():
    reading = read(HYBRID)
    job, trainer = reading.job, reading.job.trainer
    assert (job.framework, job.gpus, job.lengths.max_prompt, job.lengths.max_response) == (
        "openrlhf",
        4,
        1024,
        2048,
    )
    assert (trainer.batch_size, trainer.mini_batch_size, trainer.micro_batch) == (64, 32, 4)
    assert (trainer.strategy, trainer.sleeps, trainer.reference, trainer.apart) == ("zero3", True, True, None)
    assert (trainer.critic.model.name, job.residents[0].model.name) == (JUDGE, JUDGE)
    assert (job.rollout.colocated, job.rollout.sleep, job.rollout.max_model_len) == (True, True, 3072)
    assert (reading.unmodelled, reading.refusals) == ((), ())


def test_a_ray_job_with_arrays_is_the_same_job_and_starts_no_script(tmp_path):
    script = tmp_path / "train_openrlhf.sh"
    script.write_text(
        f"#!/bin/bash\nHERE=$(dirname $0)\nARGS=(\n{HYBRID.removeprefix(START)}\n# --ds.adam_offload\n)\n"
        """ray job submit --runtime-env-json='{"working_dir": "/openrlhf"}' """
        f"-- {START} ${{ARGS[@]}} $MORE\n"
    )
    assert read(None, source=script).job == read(HYBRID).job


@pytest.mark.parametrize(
    "line", ['cd "$(dirname "$0")"', 'cp "$0" other.sh', "chmod +x other.sh", 'sbatch "$0"']
)
def test_a_script_that_names_a_script_does_not_start_it(tmp_path, line):
    (script := tmp_path / "run.sh").write_text(f"#!/bin/bash\n{line}\nmake data\n")
    with pytest.raises(InputError, match=r"holds no|starts no job"):
        read(None, source=script)


def test_the_spelling_dates_a_script():
    assert read(HYBRID).job.versions.of("openrlhf") == "0.11.2"
    assert read(formerly(HYBRID)).job.versions.of("openrlhf") == "0.10.1"
    oldest = read(OLDEST)
    assert (oldest.job.versions.of("openrlhf"), oldest.job.versions.vllm) == ("0.8.9", "0.10.0")
    assert (oldest.job.trainer, oldest.job.lengths) == (read(HYBRID).job.trainer, read(HYBRID).job.lengths)
    assert (oldest.unmodelled, oldest.refusals) == ((), ())
    assert "has no --pretrain" in read(formerly(HYBRID), framework_version="0.11.0").refusals[0]


@pytest.mark.parametrize(("version", "sizes"), [("0.9.10", (4, 8)), ("0.10.0", (1, 1))])
def test_the_default_micro_batches_fell_in_0_10(version, sizes):
    trainer = read(f"{START} --pretrain {QWEN} --vllm_num_engines 1", framework_version=version).job.trainer
    assert (trainer.micro_batch, trainer.logprob_micro_batch) == sizes


@pytest.mark.parametrize(
    ("flags", "apart", "engines"),
    [
        ("", ["reference", "critic", "reward"], 4),
        ("--train.colocate_actor_ref", ["critic", "reward"], 4),
        ("--train.colocate_actor_ref --train.colocate_critic_reward", ["critic reward"], 4),
        ("--train.colocate_all", [], None),
        ("--train.colocate_all --train.colocate_critic_reward", ["critic reward"], None),
        ("--train.colocate_all --train.async_enable", [], 4),
        ("--algo.advantage.estimator rloo --algo.kl.init_coef 0 --reward.remote_url r.py", [], 4),
    ],
)
def test_each_placement_has_its_pools(flags, apart, engines):
    reading = read(PPO + flags)
    pools = tuple(RolePool(tuple(roles.split()), 4) for roles in apart)
    assert (reading.job.trainer.apart or (), reading.job.rollout.pool_gpus) == (pools, engines)
    others = len(apart) + bool(engines)
    assert len(forecast_reading(reading).pools) == others + bool(others)
    reads_back(reading)


def test_what_shares_the_actors_gpus_follows_their_number():
    reading = read(HYBRID.replace("actor.num_gpus_per_node 4", "actor.num_gpus_per_node $(count)"), gpus=16)
    assert (reading.job.gpus, reading.job.nodes, reading.unmodelled, reading.refusals) == (16, 2, (), ())


def test_dynamic_batches_and_ring_attention_pack_and_split_any_heads():
    text = HYBRID.replace("--ds.packing_samples", "--train.dynamic_batch_enable --ds.ring_attn_size 8")
    reading = read(text, model="Qwen/Qwen2.5-7B", gpus=8)
    trainer = forecast_reading(reading).job.trainer
    assert (trainer.token_budget, trainer.sequence_parallel, trainer.remove_padding) == (16192, 8, True)


def test_one_cap_for_both_is_split_and_says_so():
    reading = read(HYBRID.replace("--rollout.max_new_tokens 2048", ""), "data.max_len=9216")
    assert (reading.job.lengths.max_prompt, reading.job.lengths.max_response) == (1024, 8192)
    assert "share 9,216 tokens" in said(reading)


def test_an_unknown_reward_model_is_asked_for_by_its_own_option():
    with pytest.raises(
        InputError, match=r"line 1: reward.model_name_or_path.*reward.model_name_or_path=MODEL"
    ):
        read(HYBRID.replace(JUDGE, "/models/judge"))


@pytest.mark.parametrize("module", ["train_sft", "train_dpo", "train_rm", "train_kto", "train_ppo"])
def test_its_other_trainers_are_refused(module):
    with pytest.raises(InputError, match="not modelled"):
        read(f"deepspeed --module openrlhf.cli.{module} --pretrain {QWEN} --micro_rollout_batch_size 4")


@pytest.mark.parametrize(
    ("changes", "new", "old"),
    [
        ({"trainer.optimizer_offload": True}, "ds.adam_offload=True", "adam_offload=True"),
        ({"trainer.micro_batch": 1}, "train.micro_batch_size=1", "micro_train_batch_size=1"),
        ({"rollout.tensor_parallel": 4}, "vllm.num_engines=1", "vllm_num_engines=1"),
        ({"lengths.max_response": 512}, "data.max_len=1536", "generate_max_len=512"),
        ({"gpus": 8}, "critic.num_gpus_per_node=8", "ref_num_gpus_per_node=8"),
        (
            {"trainer.reference_param_offload": True, "residents.0.placement": "host"},
            "reward.offload=True",
            "ref_reward_offload=True",
        ),
    ],
)
def test_changes_are_written_as_the_script_spells_them(changes, new, old):
    assert new in is_written(read(HYBRID), changes)
    assert old in is_written(read(OLDEST), changes)


@pytest.mark.parametrize("path", ["param_offload", "fused_head", "activation_offload", "lora_rank"])
def test_what_it_lacks_is_not_offered(path):
    assert overrides_for(read(HYBRID), {f"trainer.{path}": 1}) is None


def test_an_override_is_pasted_as_a_flag():
    pasted = map(
        framework_named("openrlhf").as_argument, ("bf16=True", "ds.zero_stage=3", "enforce_eager=False")
    )
    assert list(pasted) == ["--bf16", "--ds.zero_stage=3", "(remove --enforce_eager)"]


def test_a_plan_fits_when_it_is_read_again(cli, tmp_path):
    (script := tmp_path / "ppo.sh").write_text(HYBRID.replace("--ds.enable_sleep", ""))
    question = (script, "--gpu", "A100-40GB", "--json")
    assert cli("predict", *question).json["state"] == "memory_failure"
    overrides = cli("plan", *question).json["options"][0]["overrides"]
    assert cli("predict", *question, "--check", *overrides).code == 0


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (HYBRID + "--vllm.num_engines 4", "are not the actor's 4"),
        (HYBRID + "--ref.num_gpus_per_node 2", "differs from actor"),
        (HYBRID + "--train.async_enable", "cannot sleep"),
        (HYBRID + "--train.micro_batch_size 5", "no multiple of 5"),
        (HYBRID + "--rollout.micro_batch_size 128", "no micro-batch of 128"),
        (HYBRID + "--ds.lora.rank 16", "PEFT's names"),
        (HYBRID + "--ds.param_dtype fp16", "no weights in fp16"),
        (OLDEST.replace("--bf16", ""), "no weights in fp32"),
        (OLDEST + "--zero_stage 2", "only in stage 3"),
    ],
    ids=lambda value: value[-24:],
)
def test_what_it_refuses_a_plan_mends(text, reason):
    reading = read(text)
    (refusal,) = refusals_in(reading)
    assert reason in refusal.sentence
    assert not reading_with(reading, overrides_clearing(reading, refusal.fault)).refusals


@pytest.mark.parametrize(
    "flags",
    [
        *("ds.tensor_parallel_size 2", "ds.zpg 4", "ds.grad_accum_dtype fp32", "ds.deepcompile"),
        *("actor.optim muon", "train.enable_ema --ds.zero_stage 2", "critic.num_gpus_per_node 2"),
        "ds.zero_stag3 3",
    ],
)
def test_what_could_take_more_is_listed(flags):
    (part,) = read(f"{HYBRID} --{flags}").unmodelled
    assert part.startswith(flags.split()[0] + "=")


def test_the_beginning_of_a_flag_is_that_flag():
    assert read(formerly(PPO) + "--colocate_all").job.rollout.colocated


@pytest.mark.parametrize(
    "text",
    [
        OLDEST + "--use_dynamic_batch --ref_reward_offload --zero_stage 0 --max_len 2560 --max_epochs 2",
        HYBRID + "--train.agent_func_path a.py --eval.dataset d --eval.steps 4 --actor.entropy_coef 0.01",
        PPO + "--train.async_enable --rollout.vllm_generate_batch_size 200 --ds.zpg 2",
    ],
    ids=["old", "agent", "async"],
)
def test_a_saved_forecast_reads_back(text):
    reads_back(read(text))


@pytest.mark.parametrize(
    ("actor", "file", "function", "stage"),
    [
        ("PolicyModelActor.fit", "ppo_actor.py", "training_step", "actor_update"),
        ("PolicyModelActor.execute_batch", "ppo_actor.py", "forward", "old_logprob"),
        ("ReferenceModelActor.execute_batch", "launcher.py", "forward", "reference_logprob"),
        ("CriticModelActor.fit", "ppo_critic.py", "fit", "critic_update"),
        ("CriticModelActor.execute_batch", "ppo_critic.py", "forward", "critic_values"),
        ("CriticModelActor.init_model_from_pretrained", "ppo_critic.py", "prepare", "initializing"),
        ("PolicyModelActor.broadcast_to_vllm", "ppo_actor.py", "_handle_cuda_ipc", "weight_sync"),
    ],
)
def test_a_traceback_shows_its_stage(cli, tmp_path, actor, file, function, stage):
    (log := tmp_path / "run.log").write_text(crash_log(actor, (f"openrlhf/trainer/ray/{file}", function)))
    found = cli("diagnose", log, "--json")
    assert (found.json["outcome"], found.json["stage"]) == ("memory_failure", stage)
    assert "actor_rollout_ref" not in found.out


def test_a_traced_launch_in_a_log_is_its_job():
    log = f"+ ray job submit -- {HYBRID} --ds.overlap_comm\n" + crash_log(
        "PolicyModelActor.fit", ("openrlhf/a.py", "fit")
    )
    assert read(log).job.trainer == read(HYBRID).job.trainer


@given(st.dictionaries(st.sampled_from(sorted(FLAGS)), st.sampled_from(VALUES), max_size=4), st.booleans())
def test_any_values_give_a_forecast_or_a_clear_error(values, hybrid):
    with suppress(InputError):
        reading = read(HYBRID if hybrid else PPO, *(f"{key}={value}" for key, value in values.items()))
        assert forecast_reading(reading).peak_mib > 0
