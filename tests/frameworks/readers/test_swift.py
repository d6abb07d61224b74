"""ms-swift's launches, files and logs as jobs; what it does with memory; and changes in its own spelling."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vrambench import InputError, VrambenchError
from vrambench.advice.options import repaired
from vrambench.frameworks.base import framework_named
from vrambench.frameworks.overrides import job_with, overrides_for
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.frameworks.swift.config import OPTIONS
from vrambench.memory.forecast import forecast_reading
from vrambench.memory.handover import exports, offloaded_for_rollout, reloaded_copies
from vrambench.memory.states import model_states
from vrambench.spec import Stage

MIB = 1 << 20
MODEL = "Qwen/Qwen2.5-7B-Instruct"
COMMON = f"--rlhf_type grpo --model {MODEL} --max_length 256 --max_completion_length 768 --num_generations 4"
ENGINE = "--use_vllm true --vllm_mode colocate --vllm_gpu_memory_utilization 0.4 --vllm_max_model_len 1024"
FLAGS = f"{COMMON} {ENGINE} --per_device_train_batch_size 2 --gradient_accumulation_steps 4"
SCRIPT = f"NPROC_PER_NODE=4 swift rlhf {FLAGS}\n"
MEGATRON = f"NPROC_PER_NODE=8 megatron rlhf {COMMON} {ENGINE} --global_batch_size 64 --micro_batch_size 2\n"
SERVED = f"""\
CUDA_VISIBLE_DEVICES=4,5 swift rollout --model {MODEL} --vllm_data_parallel_size 2 --vllm_max_model_len 900 &
NPROC_PER_NODE=4 swift rlhf {COMMON} --use_vllm true --vllm_mode server --vllm_server_host <one> <two>
"""
RAY = f"""\
rlhf_type: grpo
model: {MODEL}
global_batch_size: 32
lora_rank: 4
colocate_groups: [[train, rollout]]
train: {{gpus: 4, tuner_type: lora, lora_rank: 16}}
rollout: {{gpus: 4, vllm_gpu_memory_utilization: 0.4, vllm_max_model_len: 1024}}
"""
FULL_ZERO3 = ("tuner_type=full", "deepspeed=zero3")


def read(*overrides, text=SCRIPT, **flags):
    return read_job(JobRequest(text=text, overrides=overrides, **{"gpu": "H100"} | flags))


def summed(terms):
    """Bytes by name."""
    return {name: MIB * sum(mib for same, mib, _ in terms if same == name) for name, _, _ in terms}


def test_a_launch_is_read_over_its_defaults():
    reading = read()
    job, trainer, rollout = reading.job, reading.job.trainer, reading.job.rollout
    assert (job.framework, job.gpus, job.versions.of("swift"), job.versions.vllm) == (
        "swift",
        4,
        "4.6.0",
        "0.23.0",
    )
    assert (trainer.lora_rank, trainer.strategy, trainer.master_dtype, trainer.batch_size) == (
        8,
        "ddp",
        "bf16",
        8,
    )
    assert (rollout.max_num_seqs, rollout.max_batched_tokens, rollout.sleep) == (8, 2048, False)
    assert not (reading.unmodelled or reading.refusals)


@pytest.mark.parametrize(
    "text",
    [
        f"torchrun --nproc_per_node=4 swift/cli/rlhf.py {FLAGS}",
        f"python -m torch.distributed.run --nproc_per_node 4 -m swift.cli.rlhf {FLAGS}",
        f"export NPROC_PER_NODE=4\r\nswift rlhf \\\r\n  {FLAGS.replace('--model ', '--model=')}\r\n",
        f"run sh: `/usr/bin/python3 -m torch.distributed.run --nproc_per_node 4 /x/swift/cli/rlhf.py {FLAGS} "
        "--system You're <careful> (very).`\nTraceback (most recent call last):\n",
    ],
)
def test_other_ways_to_start_it_are_the_same_job(text):
    assert read(text=text).job.id == read().job.id


@pytest.mark.parametrize("suffix", ["yaml", "json"])
def test_a_file_holds_the_flags_and_the_variables(tmp_path, suffix):
    import yaml

    words = FLAGS.replace("--", "").split()
    document = dict(zip(words[::2], map(yaml.safe_load, words[1::2]), strict=True))
    file = tmp_path / f"grpo.{suffix}"
    file.write_text(
        (json.dumps if suffix == "json" else yaml.dump)(document | {"ENV": {"NPROC_PER_NODE": 4}})
    )
    assert read(text=None, source=file).job.id == read().job.id
    for arguments, samples in (
        (f"{file.name} --num_generations 8", 8),
        (f"--config {file.name} --num_generations 8", 4),
    ):
        (script := tmp_path / "run.sh").write_text(f"swift rlhf {arguments}\n")
        assert read(text=None, source=script).job.rollout.samples == samples


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"swift sft --model {MODEL} --per_device_train_batch_size 1", "supervised"),
        (f"torchrun swift/cli/sft.py --model {MODEL} --per_device_train_batch_size 1", "supervised"),
        (f"swift rlhf --rlhf_type kto --model {MODEL}", "preference"),
        (
            f"swift rlhf --rlhf_type rloo --model {MODEL}",
            "line 1: rlhf_type is 'rloo', which is not modelled",
        ),
        (f"swift rlhf --model {MODEL}", "runs DPO"),
        (f"swift rollout --model {MODEL} --vllm_max_model_len 512", "holds no"),
        ("swift rlhf grpo.yaml", "line 1: the configuration grpo.yaml is not here"),
        (f"NPROC_PER_NODE=$(nproc) swift rlhf {FLAGS}", "nproc_per_node depends on .*--gpus"),
        (SCRIPT.replace("--num_generations", "--num_generation"), "Did you mean num_generations"),
    ],
)
def test_what_cannot_be_read_is_named(text, message):
    with pytest.raises(InputError, match=message):
        read(text=text)


def test_an_earlier_name_dates_the_file_and_is_kept():
    reading = read(text=SCRIPT.replace("--model", "--train_type full --model"))
    assert (reading.job.versions.of("swift"), reading.job.trainer.lora_rank) == ("4.0.4", 0)
    assert overrides_for(reading, {"trainer.lora_rank": 32}) == ["train_type=lora", "lora_rank=32"]


def test_what_changes_only_the_time_is_read():
    job = read("num_iterations=2", "async_generate=true", text=SERVED).job
    assert (job.trainer.epochs, job.rollout.overlapped) == (2, True)


def test_early_releases_accumulate_to_sixteen():
    text = f"NPROC_PER_NODE=2 swift rlhf {COMMON}"
    assert read(text=text, framework_version="3.6.4").job.trainer.batch_size == 4
    assert read(text=text, framework_version="3.7.0").job.trainer.batch_size == 1


def test_the_nodes_of_one_job_are_not_several_jobs():
    reading = read(text="".join(f"NNODES=2 NODE_RANK={rank} {SCRIPT}" for rank in (0, 1)))
    assert (reading.job.gpus, reading.job.nodes, reading.unmodelled) == (8, 2, ())


@pytest.mark.parametrize(
    ("override", "fields"),
    [
        ("deepspeed=zero0", ("ddp", False, False)),
        ("deepspeed=zero2_offload", ("zero2", True, False)),
        ("deepspeed=zero3_offload", ("zero3", True, True)),
        ("deepspeed={zero_optimization:{stage:1}}", ("zero1", False, False)),
        ("fsdp=fsdp2", ("fsdp2", False, False)),
    ],
)
def test_its_named_configurations(override, fields):
    trainer = read(override).job.trainer
    assert (trainer.strategy, trainer.optimizer_offload, trainer.cpu_offload) == fields


def test_an_fsdp_file_is_read_or_missed(tmp_path):
    (file := tmp_path / "mine.json").write_text('{"fsdp_config": {"reshard_after_forward": false}}')
    trainer = read(text=f"{SCRIPT.strip()} --fsdp {file.as_posix()}").job.trainer
    assert (trainer.strategy, trainer.reshard_after_forward) == ("fsdp2", False)
    with pytest.raises(InputError, match="line 1: fsdp must be fsdp2 or a file"):
        read(text=f"{SCRIPT.strip()} --fsdp absent.json")


def test_the_arguments_that_a_run_saved():
    saved = {"model": MODEL, "ref_model": MODEL, "rlhf_type": "grpo", "swift_version": "4.6.0", "fsdp": []}
    saved |= {"tuner_type": "full", "global_world_size": 16, "local_world_size": 8, "max_length": 32768}
    saved |= {"deepspeed": {"zero_optimization": {"stage": 3}}, "adapters": [], "sglang_tp_size": 1}
    reading = read(text=json.dumps(saved))
    job = reading.job
    assert (job.gpus, job.nodes, job.trainer.strategy, job.lengths.max_prompt) == (16, 2, "zero3", 512)
    assert not reading.unmodelled


def test_a_server_has_its_own_pool_and_bounds_the_prompt():
    reading = read(text=SERVED)
    rollout = reading.job.rollout
    assert (rollout.colocated, rollout.pool_gpus, rollout.utilization) == (False, 2, 0.9)
    assert (reading.job.lengths.max_prompt, reading.unmodelled) == (900 - 768, ())


def test_an_image_variable_enters_the_guess_of_the_prompt():
    text = "MAX_PIXELS=784000 swift rlhf --rlhf_type grpo --model Qwen/Qwen2.5-VL-3B-Instruct"
    job = read(text=text).job
    assert (job.lengths.max_prompt, job.trainer.frozen_tower) == (512 + 1000, True)


def test_turns_fill_the_context_and_are_not_modelled_without_one():
    turns = "multi_turn_scheduler=mine", "max_turns=3"
    bounded = read(*turns, "vllm_max_model_len=8192")
    assert (bounded.job.lengths.max_response, bounded.unmodelled) == (8192 - 256, ())
    assert "vllm_max_model_len" in read(*turns, "vllm_max_model_len=null").unmodelled[0]


@pytest.mark.parametrize(
    ("overrides", "tokens", "width"),
    [
        ((), 8 * 768, 16),
        (("deepspeed=zero2",), 8 * 768, 8),
        (("deepspeed=zero2", "log_entropy=true"), 8 * 768, 10),
        (("num_generations=4",), 8 * 1024, 16),  # two prompts share the micro-batch
    ],
)
def test_the_logits_of_an_update(overrides, tokens, width):
    reading = read("per_device_train_batch_size=8", "num_generations=8", *overrides)
    logits = forecast_reading(reading).stages[Stage.ACTOR_UPDATE].terms["logits"]
    assert logits * MIB == tokens * reading.job.model.vocab_size * width


def test_zero3_gathers_everything_unless_it_is_moved_in_batches():
    def gathered(*overrides, **flags):
        job = read(*FULL_ZERO3, *overrides, **flags).job
        return summed(exports(job, job.trainer, model_states(job, job.trainer), first=False)[0])[
            "sync_gather"
        ]

    model = read().job.model
    assert gathered() == 2 * model.parameters
    assert gathered("move_model_batches=14") == 2 * (2 * model.layer_parameters + model.non_layer_parameters)
    assert gathered(framework_version="3.9.3") == 2 * model.largest_tensor_parameters


def test_offloading_under_zero_frees_the_reference_and_the_moments_but_not_the_flat_buffer():
    job = read(*FULL_ZERO3, "offload_model=true", "offload_optimizer=true").job
    states, share = model_states(job, job.trainer), job.model.parameters / 4
    away = summed(offloaded_for_rollout(job, states))
    assert away == pytest.approx(
        {"weights": 0, "reference_weights": -2 * share, "optimizer_state": -8 * share}
    )
    assert summed(reloaded_copies(job, states)) == {"weights": 2 * share}


def test_an_offloaded_base_is_away_for_the_rollout_and_back_for_the_sync():
    stages = forecast_reading(
        read("offload_model=true", "sleep_level=1", "vllm_gpu_memory_utilization=0.3")
    ).stages
    base = 2 * read().job.model.parameters / MIB
    assert (
        stages[Stage.ROLLOUT].terms["weights"]
        < 0.01 * base
        < base
        < stages[Stage.WEIGHT_SYNC].terms["weights"]
    )


def test_megatron_builds_a_reference_and_offloads_its_buffers():
    overrides = "beta=0", "tensor_model_parallel_size=2", "offload_model=true", "offload_optimizer=true"
    job = read(*overrides, "sleep_level=1", text=MEGATRON).job
    trainer = job.trainer
    assert (trainer.strategy, trainer.lora_rank, trainer.reference, trainer.batch_size) == (
        "megatron",
        0,
        True,
        16,
    )
    states = model_states(job, trainer)
    left = summed([*states.after_update, *offloaded_for_rollout(job, states)])
    assert [left[name] for name in ("weights", "reference_weights", "master_weights", "optimizer_state")] == [
        0
    ] * 4


def test_rays_sections_win_and_its_engine_has_a_process_of_its_own():
    reading = read(text=RAY)
    rollout = reading.job.rollout
    assert (reading.job.gpus, reading.job.trainer.lora_rank, rollout.sleep, rollout.own_process) == (
        4,
        16,
        True,
        True,
    )
    assert overrides_for(reading, {"rollout.utilization": 0.3}) == ["rollout.vllm_gpu_memory_utilization=0.3"]
    assert read(text=RAY.replace("rlhf_type: grpo", "")).job.id == reading.job.id
    apart = read(text=RAY.replace("[[train, rollout]]", "[]")).job.rollout
    assert (apart.colocated, apart.pool_gpus, apart.utilization) == (False, 4, 0.4)


@pytest.mark.parametrize(
    ("text", "changes", "expected"),
    [
        (SCRIPT, {"rollout.sleep": True, "rollout.offloads_model": True}, "sleep_level=1 offload_model=True"),
        (SCRIPT, {"trainer.micro_batch": 1}, "per_device_train_batch_size=1 gradient_accumulation_steps=8"),
        (
            SCRIPT,
            {"trainer.strategy": "zero3", "rollout.sync_groups": 8},
            "move_model_batches=8 deepspeed=zero3",
        ),
        (SCRIPT, {"trainer.remove_padding": True}, "padding_free=True attn_impl=flash_attn"),
        (SCRIPT, {"trainer.base_format": "4bit_nested"}, "quant_method=bnb quant_bits=4"),
        (SCRIPT, {"gpus": 8}, "nproc_per_node=8 gradient_accumulation_steps=2"),
        (SERVED, {"rollout.utilization": 0.8}, "vllm_server.vllm_gpu_memory_utilization=0.8"),
        (MEGATRON, {"trainer.megatron.pipeline": 2}, "pipeline_model_parallel_size=2"),
        (
            MEGATRON,
            {"trainer.gradient_checkpointing": True},
            "recompute_granularity=full recompute_method=uniform recompute_num_layers=1",
        ),
    ],
)
def test_changes_are_written_in_its_own_options(text, changes, expected):
    reading = read(text=text)
    overrides = overrides_for(reading, changes)
    assert sorted(overrides) == sorted(expected.split())
    assert {path: job_with(reading, overrides).at(path) for path in changes} == changes


def test_a_smaller_micro_batch_keeps_an_optimizer_step_that_spans_generations():
    overrides = overrides_for(read("steps_per_generation=1"), {"trainer.micro_batch": 1})
    assert {"gradient_accumulation_steps=8", "steps_per_generation=2"} <= set(overrides)


@pytest.mark.parametrize(
    ("override", "argument"),
    [
        ("offload_model=True", "--offload_model=true"),
        ("target_modules=[q_proj,v_proj]", "(give --target_modules q_proj v_proj)"),
        ("vllm_limit_mm_per_prompt={video:0}", '--vllm_limit_mm_per_prompt={"video": 0}'),
        ("nproc_per_node=8", "(set NPROC_PER_NODE=8)"),
        ("deepspeed=null", "(remove --deepspeed)"),
    ],
)
def test_an_override_as_its_command_takes_it(override, argument):
    assert framework_named("swift").as_argument(override) == argument


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (SCRIPT.replace("--vllm_mode colocate", ""), "needs a vllm_mode"),
        (f"CUDA_VISIBLE_DEVICES=0,1 swift rlhf {FLAGS}", "device_map"),
        (SCRIPT.replace("generations 4", "generations 5"), "generation batch of 32"),
        (SCRIPT.replace("generations 4", "generations 1"), "at least 2"),
        (f"{SCRIPT.strip()} --num_generations 8 --split_dataset_ratio 0.1", "evaluation batch of 4"),
        (f"{SCRIPT.strip()} --use_liger_kernel true --log_entropy true", "Liger"),
        (f"{SCRIPT.strip()} --padding_free true", "flash attention"),
        (f"{MEGATRON.strip()} --micro_batch_size 4", "no multiple of 128"),
        (f"{MEGATRON.strip()} --pipeline_model_parallel_size 8", "28 layers do not divide"),
    ],
)
def test_what_it_refuses_a_plan_mends(text, reason):
    reading = read(text=text)
    assert reason in reading.refusals[0]
    assert not repaired(reading)[0].refusals


@pytest.mark.parametrize(
    "override",
    [
        "tuner_type=llamapro",
        "modules_to_save=[lm_head]",
        "chord_sft_dataset=mine",
        "teacher_model=nobody/unknown",
        "quant_method=hqq",
        "vllm_engine_kwargs.swap_space=8",
        "my_offload_size=3",
    ],
)
def test_what_could_take_more_is_listed(override, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert read(override).unmodelled[0].startswith(override.partition("=")[0])


def test_a_teacher_and_a_reward_model_are_residents():
    job = read(*FULL_ZERO3, "teacher_model=Qwen/Qwen3-32B", "reward_model=Qwen/Qwen2.5-0.5B").job
    assert [(each.role, each.placement) for each in job.residents] == [
        ("reward", "sharded"),
        ("teacher", "sharded"),
    ]


@pytest.mark.parametrize("text", [SCRIPT, SERVED, MEGATRON, RAY])
def test_a_saved_job_reads_back(text):
    saved = read("teacher_model=Qwen/Qwen3-32B", "max_length=100", text=text).job
    again = read(text=json.dumps(saved.to_dict()))
    assert (again.job.id, again.refusals) == (saved.id, ())


@pytest.mark.parametrize(
    ("frames", "stage", "option"),
    [
        (["train", "_fast_infer", "_move_model_to_vllm"], "weight_sync", "vllm_gpu_memory_utilization"),
        (["train", "_fast_infer", "offload_context", "load_model"], "rollout", "vllm_gpu_memory_utilization"),
        (["__init__", "_prepare_vllm"], "initializing", "vllm_gpu_memory_utilization"),
        (["training_step", "compute_loss"], "actor_update", "with Megatron, micro_batch_size"),
    ],
)
def test_its_tracebacks(cli, tmp_path, frames, stage, option):
    lines = (
        f'  File "/x/swift/rlhf_trainers/grpo_trainer.py", line 9, in {name}\n    pass\n' for name in frames
    )
    error = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 9.00 GiB.\n"
    (log := tmp_path / "run.log").write_text("Traceback (most recent call last):\n" + "".join(lines) + error)
    found = cli("diagnose", log, "--json").json
    assert (found["outcome"], found["stage"]) == ("memory_failure", stage)
    assert option in found["advice"][0]


VALUES = st.sampled_from(["0", "1", "2", "-1", "0.5", "true", "null", "x", "[1]", "{a:1}", "full", "1e99"])


@given(
    st.sampled_from([SCRIPT, SERVED, MEGATRON, RAY]),
    st.dictionaries(st.sampled_from(sorted(OPTIONS)), VALUES, max_size=3),
)
def test_any_values_give_a_forecast_or_a_clear_error(text, values):
    values = {key: value for key, value in values.items() if not key.endswith("model")}
    try:
        reading = read(*(f"{key}={value}" for key, value in values.items()), text=text)
        assert forecast_reading(reading).peak_mib > 0
    except VrambenchError as error:
        assert str(error)
