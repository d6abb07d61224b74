from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.frameworks.readers import inputs
from tests.frameworks.readers.flagged import VALUES, crash_log, is_written, reads_back
from tests.frameworks.readers.inputs import said
from vrambench.catalog.models import resolve_model
from vrambench.errors import InputError
from vrambench.frameworks.base import framework_named
from vrambench.frameworks.overrides import overrides_clearing, overrides_for, reading_with, refusals_in
from vrambench.frameworks.slime.config import DEFAULTS
from vrambench.frameworks.slime.model import dense_layers
from vrambench.memory.forecast import forecast_reading
from vrambench.spec.job import RolePool

DENSE = (
    "--swiglu --num-layers 36 --hidden-size 4096 --ffn-hidden-size 12288 --num-attention-heads 32 "
    "--group-query-attention --num-query-groups 8 --qk-layernorm --vocab-size 151936 "
    "--untie-embeddings-and-output-weights "
)
LATENT = (
    "--swiglu --num-layers 27 --hidden-size 2048 --ffn-hidden-size 11264 --num-attention-heads 16 "
    "--multi-latent-attention --kv-lora-rank 512 --num-experts 64 --moe-router-topk 6 --vocab-size 163840 "
    "--moe-ffn-hidden-size 1408 --moe-shared-expert-intermediate-size 2816 --moe-layer-freq '[0]+[1]*26' "
    "--untie-embeddings-and-output-weights "
)
APART = (
    "python3 train.py --actor-num-nodes 1 --actor-num-gpus-per-node 4 --hf-checkpoint /data/Qwen3-8B "
    "--rollout-batch-size 32 --n-samples-per-prompt 8 --global-batch-size 128 "
    "--rollout-max-response-len 4096 "
    "--use-kl-loss --tensor-model-parallel-size 2 --sequence-parallel --use-dynamic-batch-size "
    "--max-tokens-per-gpu 8192 --recompute-granularity full --recompute-method uniform "
    "--recompute-num-layers 1 "
    "--rollout-num-gpus-per-engine 2 --sglang-mem-fraction-static 0.7 --lr 1e-6 --num-rollout 50 "
)
COLOCATED = APART + "--colocate "
SCRIPT = """#!/bin/bash
HERE="$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)"
source "${HERE}/models/policy.sh"
LINKS=$(nvidia-smi topo -m | wc -l)
ray job submit --runtime-env-json="{\\"env_vars\\": {\\"LINKS\\": \\"$LINKS\\", \\"MORE\\": \\"1\\"}}" \\
  -- %s ${MODEL_ARGS[@]}
"""


def read(text, *overrides, **flags):
    return inputs.read(text, *overrides, **{"vllm_version": None} | flags)


def in_folder(folder, command, model=None):
    if model:
        (folder / "models").mkdir()
        (folder / "models" / "policy.sh").write_text(f"MODEL_ARGS=(\n{model}\n)\n")
    (script := folder / "run.sh").write_text(SCRIPT % command)
    return read(None, source=script)


def test_a_script_is_read_with_the_file_that_it_sources(tmp_path):
    reading = in_folder(tmp_path, COLOCATED, DENSE)
    job, trainer, rollout = reading.job, reading.job.trainer, reading.job.rollout
    assert (job.framework, job.gpus, job.model.name) == ("slime", 4, "Qwen/Qwen3-8B")
    assert (trainer.batch_size, trainer.mini_batch_size, trainer.token_budget) == (32, 16, 8192)
    assert (trainer.megatron.tensor, trainer.gradient_checkpointing, trainer.sleeps) == (2, True, True)
    assert (rollout.engine, rollout.utilization, rollout.tensor_parallel) == ("sglang", 0.7, 2)
    assert (reading.unmodelled, reading.refusals) == ((), ())
    assert reading.inputs.source.environment["MORE"] == "1"


@pytest.mark.parametrize(
    ("flags", "name"),
    [(DENSE, "Qwen/Qwen3-8B"), (LATENT, "moonshotai/Moonlight-16B-A3B")],
    ids=["dense", "latent"],
)
def test_the_flags_give_the_shape_of_a_checkpoint_whose_name_says_nothing(flags, name):
    reading, known = read(COLOCATED + flags + "--hf-checkpoint /data/mine"), resolve_model(name)[0]
    assert reading.job.model.parameters == pytest.approx(known.parameters, rel=1e-5)
    assert reading.job.model.kv_elements_per_token() == known.kv_elements_per_token()
    assert "counted from Megatron's flags" in said(reading)


def test_the_flags_win_over_a_name_that_they_contradict():
    assert read(COLOCATED + DENSE + "--num-layers 4").job.model.layers == 4


def test_layers_of_a_plugin_are_not_guessed():
    reading = read(COLOCATED + DENSE + "--hf-checkpoint /data/mine --spec plugins.hybrid get_spec")
    assert "--spec" in reading.unmodelled[0]


def test_without_the_sourced_file_the_checkpoints_name_has_to_do(tmp_path):
    (deep := tmp_path / ("deep" * 20)).mkdir()
    reading = in_folder(deep, COLOCATED)
    assert (reading.job.model.name, reading.unmodelled) == ("Qwen/Qwen3-8B", ())
    assert "models/policy.sh is not here" in said(reading)
    with pytest.raises(InputError, match=r"--model.*where the script sources it"):
        in_folder(deep, COLOCATED + "--hf-checkpoint /data/mine")


@given(st.lists(st.booleans(), min_size=1, max_size=20), st.integers(1, 9))
def test_a_list_of_layers_counts_its_dense_ones(routed, times):
    listed = [int(each) for each in routed]
    assert dense_layers(listed, len(listed)) == listed.count(0)
    assert dense_layers(f"([0]*3+{listed}*{times})", 99) == 3 + times * listed.count(0)


@pytest.mark.parametrize(
    ("flags", "placed", "sleeping"),
    [
        ("--colocate", (True, None), (True, True)),
        ("--colocate --no-offload-train", (True, None), (False, True)),
        ("--colocate --no-offload-rollout", (True, None), (True, False)),
        ("--colocate --rollout-num-gpus 6", (True, 2), (True, True)),
        ("--rollout-num-gpus 6", (False, 6), (False, False)),
        ("--rollout-num-gpus 6 --advantage-estimator ppo", (False, 6), (True, False)),
        ("--debug-train-only", (False, None), (False, False)),
    ],
)
def test_placement_decides_what_is_offloaded(flags, placed, sleeping):
    reading = read(APART + flags)
    job = reading.job
    assert (job.rollout.colocated, job.rollout.pool_gpus) == placed
    assert ((job.trainer.sleeps, job.rollout.sleep), reading.refusals) == (sleeping, ())
    reads_back(reading)


def test_before_0_3_the_critic_had_gpus_of_its_own():
    reading = read(APART + "--rollout-num-gpus 2 --advantage-estimator ppo --critic-num-gpus-per-node 2")
    assert (reading.job.versions.of("slime"), reading.job.trainer.apart) == (
        "0.2.4",
        (RolePool(("critic",), 2),),
    )
    assert [pool.name for pool in forecast_reading(reading).pools] == ["trainer", "rollout", "critic"]
    reads_back(reading)


def test_an_engines_gpus_are_shared_among_its_data_ranks():
    flags = (
        "--rollout-num-gpus-per-engine 4 --sglang-dp-size 2 --sglang-enable-dp-attention --sglang-ep-size 4 "
    )
    flags += "--sglang-moe-a2a-backend deepep --sglang-speculative-algorithm EAGLE "
    flags += "--sglang-cuda-graph-bs 1 $(seq 8 8 16)"
    reading = read(COLOCATED + flags, model="Qwen/Qwen3-30B-A3B")
    rollout = reading.job.rollout
    assert (rollout.tensor_parallel, rollout.data_parallel, rollout.graph_sizes) == (2, 2, (1, 8, 16))
    assert (rollout.dispatch_tokens, rollout.draft_tokens, rollout.max_num_seqs) == (128, 4, 48)
    reads_back(reading)


def test_without_a_share_sglang_keeps_10_gib_of_a_large_card():
    job = read(
        COLOCATED.replace("--sglang-mem-fraction-static 0.7", "--sglang-chunked-prefill-size 2048")
    ).job
    assert job.rollout.utilization == round(1 - 10240 / job.device.capacity_mib, 3)


def test_turns_of_the_users_own_need_a_context():
    text = COLOCATED + "--custom-generate-function-path agent.generate"
    assert "rollout-max-context-len" in read(text).unmodelled[0]
    bounded = read(text, "rollout-max-context-len=20000")
    assert (bounded.job.lengths.max_response, bounded.unmodelled) == (20000 - 512, ())


def test_a_custom_config_wins_over_the_flags(tmp_path):
    (tmp_path / "own.yaml").write_text("max_tokens_per_gpu: 5000\nmy_threshold: 3\n")
    reading = in_folder(tmp_path, COLOCATED + "--custom-config-path own.yaml")
    assert (reading.job.trainer.token_budget, reading.unmodelled) == (5000, ())


def test_a_count_of_the_machines_gpus_asks_for_the_flag():
    text = COLOCATED + "--actor-num-gpus-per-node $(nvidia-smi -L | wc -l)"
    with pytest.raises(InputError, match=r"line 1: actor-num-gpus-per-node .* --gpus"):
        read(text)
    assert read(text, gpus=2).job.gpus == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (COLOCATED + "--loss-type sft_loss", "supervised training"),
        (COLOCATED + "--train-backend fsdp", "not modelled"),
        (COLOCATED.replace(" --hf-checkpoint", "\n--hf-checkpoint"), "no model is named"),
        ("python tools/convert_hf_to_torch_dist.py --hf-checkpoint /data/Qwen3-8B --save out", "holds no"),
    ],
    ids=["sft", "fsdp", "a lost backslash", "a tool"],
)
def test_what_is_no_rl_job_with_megatron_is_an_error(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("changes", "override"),
    [
        ({"rollout.utilization": 0.5}, "sglang-mem-fraction-static=0.5"),
        ({"rollout.tensor_parallel": 4}, "rollout-num-gpus-per-engine=4"),
        ({"trainer.token_budget": 4608}, "max-tokens-per-gpu=4608"),
        ({"trainer.sequence_parallel": 2}, "context-parallel-size=2"),
        ({"trainer.megatron.pipeline": 2}, "pipeline-model-parallel-size=2"),
        ({"gpus": 16, "nodes": 2}, "actor-num-nodes=2"),
        (
            {"trainer.megatron.cpu_optimizer_share": 1.0, "trainer.megatron.precision_aware": True},
            "optimizer-cpu-offload=True",
        ),
    ],
)
def test_changes_are_written_as_its_flags(changes, override):
    assert override in is_written(read(COLOCATED), changes)


@pytest.mark.parametrize("path", ["param_offload", "fused_head", "lora_rank"])
def test_what_it_lacks_is_not_offered(path):
    assert overrides_for(read(COLOCATED), {f"trainer.{path}": 1}) is None


def test_an_override_is_pasted_as_a_flag():
    pasted = map(framework_named("slime").as_argument, ("offload-train=False", "colocate=True", "spec=null"))
    assert list(pasted) == ["--no-offload-train", "--colocate", "(remove --spec)"]


def test_a_plan_for_ppo_fits_when_it_is_read_again(cli, tmp_path):
    (script := tmp_path / "ppo.sh").write_text(COLOCATED + "--advantage-estimator ppo")
    question = (script, "--gpu", "A100-40GB", "--host-memory", "2000", "--json")
    assert cli("predict", *question).json["state"] == "memory_failure"
    overrides = cli("plan", *question).json["options"][0]["overrides"]
    assert cli("predict", *question, "--check", *overrides).code == 0


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--tensor-model-parallel-size 8", "does not divide 4 GPUs"),
        ("--num-steps-per-rollout 4", "and not 128"),
        ("--global-batch-size 127", "no multiple"),
        ("--decoder-last-pipeline-num-layers 3", "no pipeline"),
        ("--optimizer-cpu-offload", "precision-aware"),
        ("--sglang-dp-size 2", "data-parallel attention"),
    ],
)
def test_what_it_refuses_a_plan_mends(flags, reason):
    reading = read(COLOCATED + flags)
    (refusal,) = refusals_in(reading)
    assert reason in refusal.sentence
    assert not reading_with(reading, overrides_clearing(reading, refusal.fault)).refusals


def test_engines_need_gpus_and_asynchronous_ones_their_own():
    assert "have no GPUs" in read(APART).refusals[0]
    assert "takes no --colocate" in read(COLOCATED.replace("train.py", "train_async.py")).refusals[0]


@pytest.mark.parametrize(
    "flags",
    [
        *("fp8-param-gather", "optimizer muon", "attention-backend unfused", "sglang-enable-torch-compile"),
        *("megatron-config-path roles.yaml", "custom-config-path gone.yaml", "max-token-per-gpu 1"),
    ],
)
def test_what_could_take_more_is_listed(flags):
    (part,) = read(f"{COLOCATED} --{flags}").unmodelled
    assert part.startswith(flags.split()[0] + "=")


def test_fp8_adds_copies_of_the_weights():
    reading = read(f"{COLOCATED} --fp8-format e4m3 --fp8-recipe blockwise")
    assert (reading.job, reading.unmodelled) == (
        read(COLOCATED).job.changed({"trainer.megatron.fp8": True}),
        (),
    )


@pytest.mark.parametrize(
    "flags",
    [
        "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 9 --keep-old-actor --fp16",
        "--recompute-granularity selective --recompute-modules mlp layernorm --rollout-top-p 0.9",
        "--optimizer-cpu-offload --optimizer-offload-fraction 0.5 --use-opd --opd-type megatron",
        "--over-sampling-batch-size 99 --pipeline-model-parallel-layout 'Et*36L' --kl-coef 0.1",
        "--debug-rollout-only",
        "--custom-generate-function-path agent.generate",
    ],
)
def test_a_saved_forecast_reads_back(flags):
    reads_back(read(COLOCATED + flags))


@pytest.mark.parametrize(
    ("functions", "stage"),
    [
        ("init initialize_model_and_optimizer", "initializing"),
        ("train train_actor compute_log_prob forward_only", "old_logprob"),
        ("train train_actor train train_one_step", "actor_update"),
        ("train train_critic forward_only", "critic_values"),
        ("train train_critic train train_one_step", "critic_update"),
        ("update_weights", "weight_sync"),
    ],
)
def test_a_traceback_shows_its_stage(cli, tmp_path, functions, stage):
    frames = [("slime/backends/megatron_utils/actor.py", name) for name in functions.split()]
    (log := tmp_path / "run.log").write_text(crash_log(f"MegatronTrainRayActor.{frames[0][1]}", *frames))
    found = cli("diagnose", log, "--json")
    assert (found.json["outcome"], found.json["stage"]) == ("memory_failure", stage)
    assert "--max-tokens-per-gpu" in found.out or "--sglang-mem-fraction-static" in found.out


def test_a_traced_launch_in_a_log_is_its_job():
    log = f"+ ray job submit -- {COLOCATED} --overlap-grad-reduce\n" + crash_log(
        "MegatronTrainRayActor.train", ("a.py", "train")
    )
    assert read(log).job.trainer == read(COLOCATED).job.trainer


@given(st.dictionaries(st.sampled_from(sorted(DEFAULTS)), st.sampled_from(VALUES), max_size=4), st.booleans())
def test_any_values_give_a_forecast_or_a_clear_error(values, named):
    text = COLOCATED + LATENT + ("" if named else "--hf-checkpoint /data/mine")
    with suppress(InputError):
        assert forecast_reading(read(text, *(f"{key}={value}" for key, value in values.items()))).peak_mib > 0
