"""RLOO, PPO, tools and recipes."""

import json

import pytest

from tests.frameworks.readers.inputs import QWEN, job_of, read, said
from vrambench import predict
from vrambench.errors import InputError
from vrambench.frameworks.overrides import job_with, overrides_for
from vrambench.memory import joint
from vrambench.memory.roles import Batch
from vrambench.memory.states import actor_of
from vrambench.memory.timeline import timeline
from vrambench.memory.vision import tower_pass
from vrambench.spec import Stage

SMALL = "Qwen/Qwen2.5-0.5B-Instruct"
MIB = 1 << 20
PPO = f"""
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification as Scorer
from trl.experimental.ppo import PPOConfig, PPOTrainer
half = dict(dtype=torch.bfloat16)
policy = AutoModelForCausalLM.from_pretrained("{SMALL}", **half)
value, reward = (Scorer.from_pretrained("{QWEN}", **half) for _ in range(2))
args = PPOConfig(per_device_train_batch_size=2, gradient_accumulation_steps=10, response_length=100,
                 local_rollout_forward_batch_size=8)
PPOTrainer(args, tokenizer, policy, None, reward, data, value).train()
""".replace("\nfrom trl", "\nimport torch\nfrom trl")


def trainer(kind, config="", extra=""):
    return f"from trl import *\n{kind}Trainer('{SMALL}', score, {kind}Config({config}), {extra})"


def test_rloo_has_its_own_defaults_and_no_fused_loss():
    reading = read(trainer("RLOO", "use_liger_kernel=True"))
    job = reading.job
    assert (job.trainer.algorithm, job.rollout.samples, job.trainer.reference) == ("rloo", 2, True)
    assert not job.trainer.fused_head and not reading.unmodelled
    assert job_of(f"trl rloo --model_name_or_path {SMALL} --use_liger_kernel").id == job.id
    assert job_of(f"model_name_or_path: {SMALL}\nuse_vllm: false", source="rloo.yaml").trainer.reference
    assert "PPO's loop" in read(trainer("RLOO"), trl_version="0.19.0").unmodelled[0]


def test_subclasses_are_grpo_as_far_as_they_make_its_passes():
    assert job_of(trainer("GMPO")) == job_of(trainer("GRPO"))
    assert "not modelled" in read(trainer("PAPO")).unmodelled[0]
    own = "from trl import GRPOTrainer\nclass Mine(GRPOTrainer):\n  def {}(self): pass\nMine('" + SMALL + "')"
    assert not read(own.format("log")).unmodelled
    assert "compute_loss" in read(own.format("compute_loss")).unmodelled[0]


def test_ppo_holds_four_models():
    reading = read(PPO)
    job = reading.job
    assert (job.trainer.batch_size, job.rollout.samples, job.lengths.max_response) == (20, 1, 100)
    assert job.trainer.epochs == 4
    assert job.trainer.reference and not job.trainer.gradient_checkpointing
    assert job.trainer.critic.model.name == job.residents[0].model.name == QWEN
    assert not reading.unmodelled and not reading.refusals
    flags = f"--sft_model_path {SMALL} --reward_model_path {QWEN} --dtype bfloat16 --response_length 100"
    batch = "--per_device_train_batch_size 2 --gradient_accumulation_steps 10"
    assert job_of(f"python ppo.py {flags} {batch} --local_rollout_forward_batch_size 8") == job


def test_ppo_s_terms_by_hand():
    job = job_of(PPO)
    # 20 sequences are three chunks of 8.
    assert joint.scores(job, 1)[0][1] == 24 * 100 * 151936 * 4 / MIB
    role, batch = actor_of(job, job.trainer), Batch(1224, 200, 10)
    # 25 hidden states of 896, and keys and values of 2 heads of 64 in 24 layers.
    assert joint.outputs(job, role, batch)[0][1] == 1224 * (25 * 896 + 24 * 256) * 2 / MIB
    head = joint.JointLogits(None).size_bytes(job, job.trainer, role, batch, training=True, entropy=False)
    assert head == 12 * 1424 * 151936 + 1224 * 25 * 896 * 4
    moments = timeline(job).moments
    first = next(each.terms for each in moments if each.stage is Stage.ACTOR_UPDATE)
    assert [name for name, _, _ in first].count("saved_activations") == 2
    assert Stage.OLD_LOGPROB not in {each.stage for each in moments}


def test_ppo_is_planned_in_its_own_options():
    reading = read(PPO)
    changes = {"trainer.logprob_micro_batch": 4, "lengths.max_response": 50}
    overrides = overrides_for(reading, changes)
    assert sorted(overrides) == ["local_rollout_forward_batch_size=4", "response_length=50"]
    assert job_with(reading, overrides).rollout.requests == 4
    assert overrides_for(reading, {"rollout.engine": "vllm"}) is None


def test_the_old_ppo_trainer_is_refused():
    with pytest.raises(InputError, match=r"line 3: the PPOTrainer of TRL 0\.11"):
        read(
            "from trl import *\nm = AutoModelForCausalLMWithValueHead.from_pretrained('x')\nPPOTrainer(c, m)"
        )


@pytest.mark.parametrize(
    "text", [PPO, trainer("RLOO", "num_iterations=2"), trainer("GRPO", extra="tools=[search]")]
)
def test_a_saved_forecast_reads_back(text):
    saved = predict(text=text, gpu="H100")
    assert predict(text=json.dumps(saved.to_dict())).job == saved.job


def test_a_later_turn_prefills_the_whole_completion():
    def rollout(extra):
        moments = timeline(job_of(trainer("GRPO", "max_completion_length=256", extra))).moments
        return {name: mib for each in moments if each.stage is Stage.ROLLOUT for name, mib, _ in each.terms}

    plain, tools = rollout(""), rollout("tools=[search]")
    assert tools["kv_cache"] / plain["kv_cache"] == pytest.approx((512 + 2 * 256) / (512 + 256))
    assert tools["prefill_activations"] / plain["prefill_activations"] == pytest.approx(768 / 512)
    assert read(trainer("GRPO", extra="rollout_func=mine")).unmodelled


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "recipes" / "accelerate").mkdir(parents=True)
    (tmp_path / "setup.py").write_text('needs = ["trl[vllm]==0.18.0"]')
    for stage in (2, 3):
        text = f"distributed_type: DEEPSPEED\nnum_processes: 4\ndeepspeed_config:\n  zero_stage: {stage}\n"
        (tmp_path / "recipes" / "accelerate" / f"z{stage}.yaml").write_text(text)
    (tmp_path / "recipes" / "a.yaml").write_text(f"model_name_or_path: {SMALL}\nnum_generations: 4\n")
    return tmp_path


def test_a_recipe_finds_its_accelerate_file(repository):
    recipe = repository / "recipes" / "a.yaml"
    alone = read(source=recipe)
    assert alone.job.gpus == 1
    assert job_of(source=recipe, trl_version=None).versions.trl == "0.18.0"
    assert "one GPU is assumed" in said(alone) and "z2.yaml" in said(alone)
    command = "accelerate launch --config_file recipes/accelerate/z3.yaml --num_processes=2 \\\n  grpo.py"
    other = "accelerate launch --num_processes 8 grpo.py --config other/a.yaml"
    (repository / "README.md").write_text(f"Run:\n```\n{command} --config recipes/a.yaml\n{other}\n```\n")
    found = read(source=recipe)
    assert (found.job.gpus, found.job.trainer.strategy) == (2, "zero3")
    assert "README.md, line 3" in said(found)
    assert read(None, "accelerate_config=zero2", source=recipe).job.trainer.strategy == "zero2"
    assert read(recipe.read_text()).job.gpus == 1


def test_measure_launches_no_other_trainer_as_grpo(tmp_path, cli):
    (tmp_path / "t.py").write_text(trainer("RLOO"))
    result = cli("measure", tmp_path / "t.py", "--gpu", "H100", "--dry-run", "--output", tmp_path / "runs")
    assert result.code == 2 and "give your own command" in result.err


def test_images_from_tools_fill_the_completion():
    def vision_mib(tool, *overrides):
        text = f"def look(): return {tool}\n" + trainer("GRPO", "max_completion_length=256", "tools=[look]")
        job = job_of(text, *overrides, model="Qwen/Qwen2.5-VL-3B-Instruct")
        assert predict(text=json.dumps(job.to_dict())).job == job
        return tower_pass(job, job.trainer, actor_of(job, job.trainer), Batch(768, 256, 1)).inputs

    images = "[{'type': 'image'}]"
    assert vision_mib(images) / vision_mib("'text'") == pytest.approx(768 / 512)
    assert vision_mib(images, "tool_images=false") == vision_mib("'text'")
