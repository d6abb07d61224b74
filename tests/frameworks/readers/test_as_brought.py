"""Jobs as people bring them: cut out of a script, written for an early release, or with a plan's flags."""

import json

import pytest

from vrambench import InputError
from vrambench.frameworks.request import JobRequest, read_job

MODEL = "Qwen/Qwen2.5-1.5B-Instruct"
SWIFT = f"swift rlhf --rlhf_type grpo --model {MODEL} --train_type full --num_generations 3"
OPENRLHF = f"python -m openrlhf.cli.train_ppo_ray --pretrain {MODEL} --remote_rm_url r.py"
SLIME = f"python train.py --actor-num-nodes 1 --colocate --hf-checkpoint {MODEL} --rollout-batch-size 8"


def read(text, *overrides, **flags):
    return read_job(JobRequest(text=text, overrides=overrides, gpu="H100", **flags))


@pytest.mark.parametrize(
    ("script", "flags", "overrides"),
    [
        (SWIFT, ["--per_device_train_batch_size=3"], ["per_device_train_batch_size=3"]),
        (OPENRLHF, ["--micro_train_batch_size", "2"], ["micro_train_batch_size=2"]),
        (OPENRLHF, ["--adam_offload", "zero_stage=3"], ["adam_offload=True", "zero_stage=3"]),
        (SLIME, ["--tensor-model-parallel-size=2"], ["tensor-model-parallel-size=2"]),
        (SLIME, ["--no-offload-train"], ["offload-train=False"]),
    ],
)
def test_a_frameworks_own_flags_are_overrides(tmp_path, cli, script, flags, overrides):
    (file := tmp_path / "run.sh").write_text(script)
    job = json.loads(cli("predict", file, *flags, "--gpu", "H100", "--json").out)["job"]
    assert job == read(script, *overrides).job.to_dict() != read(script).job.to_dict()


@pytest.mark.parametrize(("flag", "said"), [("--gpsu", "No such option"), ("--my_size", "no option of this")])
def test_any_other_flag_is_an_error(tmp_path, cli, flag, said):
    (file := tmp_path / "run.sh").write_text(SWIFT)
    result = cli("predict", file, "--gpu", "H100", flag, "4")
    assert result.code == 2 and said in result.err and flag in result.err


def test_a_recipe_takes_the_flags_that_it_is_launched_with(tmp_path):
    (recipe := tmp_path / "a.yaml").write_text(
        f"model_name_or_path: {MODEL}\nnum_generations: 4\nuse_vllm: true\nvllm_mode: server\n"
    )
    (tmp_path / "README.md").write_text(
        "accelerate launch --num_processes 2 grpo.py --config a.yaml --vllm_mode colocate --seed 1\n"
    )
    reading = read(None, source=recipe)
    assert reading.job.gpus == 2 and reading.job.rollout.colocated
    assert any(each.count("--vllm_mode colocate.") for each in reading.assumed.values())
    assert not read(None, "vllm_mode=server", source=recipe).job.rollout.colocated


@pytest.mark.parametrize(
    ("before", "flags", "left_out"),
    [
        ("CUDA_VISIBLE_DEVICES=0,1,2,3", "--use_vllm true", "use_vllm"),
        ("", "--use_vllm true --vllm_device auto", "use_vllm"),
        ("", "--use_lmdeploy true", "use_lmdeploy"),
        ("CUDA_VISIBLE_DEVICES=0,1,2", "--use_vllm true --num_infer_workers 3", None),
        ("CUDA_VISIBLE_DEVICES=0,1,2,3", "--use_vllm true --vllm_mode colocate", None),
    ],
)
def test_early_swift_engines_on_spare_gpus_are_not_taken_as_colocated(before, flags, left_out):
    unmodelled = read(f"{before} NPROC_PER_NODE=3 {SWIFT} {flags}").unmodelled
    assert [each.partition("=")[0] for each in unmodelled] == ([left_out] if left_out else [])


def test_swift_in_python_is_its_command():
    head = "from swift.llm import RLHFArguments, rlhf_main\n"
    rest = f"model='{MODEL}', train_type='full', num_generations=3"
    assert read(f"{head}rlhf_main(RLHFArguments(rlhf_type='grpo', {rest}))").job == read(SWIFT).job
    with pytest.raises(InputError, match="preference"):
        read(f"{head}rlhf_main(RLHFArguments({rest}))")


def test_a_slime_command_without_its_arrays_is_not_whole():
    assert not read(SLIME + " ${MODEL_ARGS[@]} ${WANDB_ARGS[@]}").unmodelled
    (missing,) = read(SLIME + " ${MODEL_ARGS[@]} ${PERF_ARGS[@]}").unmodelled
    assert "PERF_ARGS" in missing


@pytest.mark.parametrize(
    "arguments", ["..., num_generations=4", "\n  num_generations=4,  # few\n  ...\n", "num_generations=4, …"]
)
def test_arguments_that_a_paste_leaves_out_are_unmodelled(arguments):
    reading = read(f"args = GRPOConfig({arguments})\nprint(...)\n", model=MODEL)
    assert reading.job.rollout.samples == 4
    assert [each.partition(":")[0] for each in reading.unmodelled] == ["arguments=unknown"]


def test_a_later_pythons_f_string_may_be_joined_to_another():
    text = 'import trl\nnote = (\n  f"{row["a"]} and "\n  f"{b}"\n)\nargs = trl.GRPOConfig(num_generations=4)'
    assert read(text, model=MODEL).job.rollout.samples == 4


@pytest.mark.parametrize(
    ("text", "title"),
    [
        (f"python examples/run_grpo_math.py policy.model_name={MODEL}", "NeMo-RL"),
        (f"m, t = FastModel.from_pretrained('{MODEL}')\nSFTTrainer(model=m).train()", "supervised"),
        ("DPOTrainer(model=model, args=DPOConfig(beta=0.1)).train()", "preference"),
        ("from swift.llm import sft_main\nsft_main(arguments)", "supervised"),
    ],
)
def test_other_trainers_are_named_without_their_imports(text, title):
    with pytest.raises(InputError, match=title):
        read(text, model=MODEL)


@pytest.mark.parametrize("command", [SWIFT, OPENRLHF, SLIME])
def test_flags_that_a_paste_leaves_out_are_unmodelled(command):
    whole, cut = read(command), read(f"{command} \\\n  ...")
    assert cut.job.changed({"unmodelled": ()}) == whole.job
    assert [each.partition(":")[0] for each in cut.unmodelled] == ["arguments=unknown"]


@pytest.mark.parametrize(
    ("file", "function", "said"),
    [
        ("slime/backends/megatron_utils/model.py", "train_one_step", "SGLang gives its memory back"),
        ("swift/rlhf_trainers/rollout_mixin.py", "_move_model_to_vllm", "move_model_batches"),
    ],
)
def test_remedies_name_the_frameworks_own_engine_and_options(tmp_path, cli, file, function, said):
    (log := tmp_path / "run.log").write_text(
        f'Traceback (most recent call last):\n  File "/opt/{file}", line 9, in {function}\n'
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 9.00 GiB.\n"
    )
    assert said in cli("diagnose", log, "--json").out
