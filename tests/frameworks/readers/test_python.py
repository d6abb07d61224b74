"""Jobs in Python scripts, notebooks and pasted cells."""

import json

import pytest

from tests.frameworks.readers.inputs import QWEN, job_of, read, said
from vrambench.errors import InputError
from vrambench.frameworks.edits import edits_for

RECIPE = f"model_name_or_path: {QWEN}\nnum_generations: 4\nmax_completion_length: 768\n"
HEAD = "import argparse, os, torch\nfrom trl import GRPOConfig, GRPOTrainer, ModelConfig, TrlParser\n"
TRAIN = f"\nGRPOTrainer('{QWEN}', score, args).train()\n"
PLAIN = HEAD + "args = GRPOConfig(\n  num_generations=4,\n  max_completion_length=768)" + TRAIN
PARSED = f"""{HEAD}from trl import get_peft_config, get_quantization_config
args, own = TrlParser((GRPOConfig, ModelConfig)).parse_args_and_config()
args.model_init_kwargs = dict(dtype=own.dtype if own.dtype in ["auto", None] else getattr(torch, own.dtype))
GRPOTrainer(own.model_name_or_path, score, args, peft_config=get_peft_config(own),
            quantization_config=get_quantization_config(own))
"""
ARGPARSED = f"""{HEAD}p = argparse.ArgumentParser()
p.add_argument("--group", type=int, default=2)
p.add_argument("--data", required=True)
own = p.parse_args()
total = 1024
args = GRPOConfig(num_generations=own.group, max_completion_length=total - 256, output_dir=own.data){TRAIN}"""
VERL = {
    "data.train_batch_size": 64,
    "actor_rollout_ref.model.path": QWEN,
    "actor_rollout_ref.rollout.n": 4,
    "actor_rollout_ref.actor.ppo_mini_batch_size": 64,
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu": 2,
}
WORDS = [f"{key}={value}" for key, value in VERL.items()]


def notebook(*cells, outputs=()):
    listed = [{"cell_type": "code", "source": cell.splitlines(True), "outputs": []} for cell in cells]
    listed[-1]["outputs"] = [{"output_type": "stream", "name": "stdout", "text": text} for text in outputs]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "```\nx\n```"}, *listed], "nbformat": 4})


FORMS = {
    "plain": PLAIN,
    "docstring": f'"""Run:\n```\ntrl grpo --num_generations 64\n```\nGRPOConfig(\nbeta=1,\n)\n"""\n{PLAIN}',
    "unpacked": HEAD + "own = {'num_generations': 4}\nown['max_completion_length'] = 3 * 256\n"
    "args = GRPOConfig(**own, run_name=f'{now()}')" + TRAIN,
    "assigned": HEAD + "args = GRPOConfig(num_generations=4)\nargs.max_completion_length = 768" + TRAIN,
    "subclass": HEAD + "@dataclass\nclass Mine(GRPOConfig):\n  num_generations: int = 4\n  model: str = 'x'\n"
    "args = Mine(max_completion_length=768)" + TRAIN,
    "uncalled": HEAD
    + "def train(n=4):\n args = GRPOConfig(num_generations=n, max_completion_length=768)\n "
    + TRAIN.lstrip(),
    "guarded": HEAD + "if not os.getenv('HF_TOKEN'):\n  raise SystemExit\n" + PLAIN,
    "notebook": notebook("!pip install trl", *PLAIN.split("\n", 2)),
    "outputs": notebook(PLAIN, outputs=["Loading shards\n"]),
    "written recipe": notebook("%%writefile a.yaml\n" + RECIPE, "name = 'a'\n!trl grpo --config {name}.yaml"),
    "written script": notebook("%%writefile t.py\n" + ARGPARSED, "!python t.py --group 4 --data d"),
    "written launch": notebook(
        f"%%writefile r.sh\n#!/bin/bash\ntrl grpo --model_name_or_path {QWEN} --num_generations $1 "
        "--max_completion_length 768",
        "!bash r.sh 4",
    ),
    "exported": f"{HEAD}get_ipython().run_cell_magic('capture', '', {'!ls' + chr(10) + PLAIN!r})",
    "fenced": f"My script:\n```python\n{PLAIN}```\nIt's slow.",
    "windows": "\ufeff" + PLAIN.replace("\n", "\r\n"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_job(form):
    assert job_of(FORMS[form]) == job_of(RECIPE)


def test_an_unknown_that_bears_on_memory_names_its_line_and_the_override():
    text = notebook(HEAD, "n = longest(data)", "\nargs = GRPOConfig(max_completion_length=1024 - n)" + TRAIN)
    with pytest.raises(InputError) as error:
        read(text)
    for part in (
        "cell 4, line 2",
        "`longest(data)` (the text, cell 3, line 1)",
        "max_completion_length=VALUE",
    ):
        assert part in str(error.value)
    for override in ("max_completion_length=768", "n=256"):
        assert job_of(text, override, "num_generations=4") == job_of(RECIPE)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("args = GRPOConfig(**load())", r"line 3: the options depend on `load\(\)`"),
        ("args = make_args()", r"depend on `make_args\(\)`"),
        (
            "args = GRPOConfig()\nif big():\n  args.num_generations = 16",
            r"num_generations depends on `big\(\)`",
        ),
        ("args = GRPOConfig(beta=float(os.environ['KL']))", "--env KL=VALUE"),
        ("args = GRPOConfig(model_init_kwargs={'quantization_config': pick()})", "load_in_4bit=VALUE"),
        ("args = GRPOConfig(", "line 3: not valid Python"),
    ],
)
def test_nothing_is_a_silent_default(code, message):
    with pytest.raises(InputError, match=message):
        read(HEAD + code + TRAIN)


def test_a_script_takes_its_flags(tmp_path, cli):
    (tmp_path / "t.py").write_text(ARGPARSED)
    for words in (["--", "--group", "4"], ["--group=4"], ["group=4"], ["--group", "2", "num_generations=4"]):
        result = cli("predict", str(tmp_path / "t.py"), "--gpu", "H100", "--json", *words)
        assert result.json["job"]["rollout"]["samples"] == 4
    assert job_of(ARGPARSED, "total=512").lengths.max_response == 256
    with pytest.raises(InputError, match="no Python script"):
        read(RECIPE, script_flags=["--group", "4"])


def test_a_command_reads_the_script_beside_it(tmp_path):
    (tmp_path / "grpo.py").write_text(PARSED.replace("GRPOTrainer(own", "args.beta = 0.1\nGRPOTrainer(own"))
    (tmp_path / "a.yaml").write_text(RECIPE)
    flags = "--config a.yaml --use_peft --lora_r $RANK --load_in_4bit --dtype bfloat16"
    (tmp_path / "run.sh").write_text(f"accelerate launch --num_processes 2 grpo.py {flags}")
    with pytest.raises(InputError, match="--env RANK=VALUE"):
        read(source=tmp_path / "run.sh")
    same = ("beta=0.1", "use_peft=true", "lora_r=4", "load_in_4bit=true", "dtype=bfloat16", "num_processes=2")
    assert job_of(source=tmp_path / "run.sh", env={"RANK": "4"}) == job_of(RECIPE, *same)


def test_its_own_modules_and_files_are_followed(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "__init__.py").write_text("from .settings import make")
    (tmp_path / "own" / "settings.py").write_text(
        "import trl, yaml\ndef make():\n  with open('a.yaml') as f:\n    c = yaml.safe_load(f)\n"
        "  del c['model_name_or_path']\n  return trl.GRPOConfig(**c)"
    )
    (tmp_path / "a.yaml").write_text(RECIPE)
    (tmp_path / "t.py").write_text(HEAD + "from own import make\nargs = make()" + TRAIN)
    assert job_of(source=tmp_path / "t.py") == job_of(RECIPE)


def test_hydra_s_file_is_the_function_s_argument(tmp_path):
    (tmp_path / "conf.yaml").write_text("rl:\n  num_generations: 2\n  max_completion_length: 768\n")
    main = "@hydra.main(config_path='.', config_name='conf')\ndef main(cfg):\n args = GRPOConfig(**cfg.rl)\n "
    (tmp_path / "t.py").write_text(HEAD + main + TRAIN.lstrip() + "main()")
    assert job_of(source=tmp_path / "t.py", script_flags=["rl.num_generations=4"]) == job_of(RECIPE)


LOADED = f"""{HEAD}from peft import *
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
half = torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16
small = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=half)
model = AutoModelForCausalLM.from_pretrained("{QWEN}", dtype=half, quantization_config=small).to("cuda")
# prepare
model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "up_proj"]))
GRPOTrainer(model, score, GRPOConfig(model_init_kwargs=dict(dtype="float32"))).train()
"""


def test_a_loaded_model_is_followed_to_its_loader():
    trainer = job_of(LOADED).trainer
    assert (trainer.base_format, trainer.master_dtype) == ("4bit_nested", "bf16")
    assert (trainer.lora_rank, trainer.lora_targets) == (8, ("q_proj", "up_proj"))
    assert job_of(LOADED, gpu="T4").trainer.master_dtype == "fp16"
    assert job_of(LOADED, "lora_r=32").trainer.lora_rank == 32
    prepared = LOADED.replace("# prepare", "model = prepare_model_for_kbit_training(model)")
    assert job_of(prepared).trainer.master_dtype == "fp32"


def test_what_else_the_script_does_is_said():
    assert "does not reach the trainer" in said(read(PLAIN + "LoraConfig()"))
    assert read(PLAIN + TRAIN).unmodelled[0].startswith("jobs=2")
    judge = "judge = AutoModelForCausalLM.from_pretrained('a/judge')\n"
    assert read(HEAD + judge + PLAIN).unmodelled[0].startswith("other_model=a/judge")
    assert not read(PLAIN + judge).unmodelled


def test_a_notebook_s_pins_are_its_versions():
    text = notebook("%pip install -q 'trl[vllm]==0.22.2'", PLAIN)
    assert job_of(text, trl_version=None).versions.trl == "0.22.2"


def test_a_notebook_s_outputs_are_its_log():
    text = notebook(
        PLAIN, outputs=["torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"]
    )
    reading = read(text, "num_generations=2")
    assert reading.run.diagnosis.outcome == "memory_failure" and reading.job.rollout.samples == 2


@pytest.mark.parametrize(
    "text",
    [
        f"import mine\nOPTIONS = {VERL}\nmine.start(OPTIONS)",
        f"words = {WORDS}",
        f"import subprocess, sys\nsubprocess.run([sys.executable, '-m', 'verl.trainer.main_ppo'] + {WORDS})",
        "import os\nos.system(f'python -m verl.trainer.main_ppo "
        f"trainer.project_name={{f()}} {' '.join(WORDS)}')",
        f"from hydra import compose\nc = compose('ppo_trainer', {WORDS[1:]})\nc.data.train_batch_size = 64",
        "from omegaconf import OmegaConf\n"
        f"c = OmegaConf.merge(OmegaConf.from_dotlist({WORDS[1:]}), {{'data': {{'train_batch_size': 64}}}})",
    ],
)
def test_verl_s_options_in_python(text):
    assert job_of(text) == job_of("python -m verl.trainer.main_ppo " + " ".join(WORDS))


def test_an_option_of_verl_that_may_be_added_is_unknown():
    text = f"import os\nwords = {WORDS}\nif big():\n  words.append('actor_rollout_ref.rollout.n=16')"
    with pytest.raises(InputError, match=r"rollout\.n depends on `big\(\)`"):
        read(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('"""trl grpo --num_generations 4"""\nimport os', "builds no RL trainer"),
        (
            "from trl import SFTTrainer\nSFTTrainer(args={'per_device_train_batch_size': 1, 'bf16': 1})",
            "supervised",
        ),
        ("from nemo_rl.algorithms.grpo import GRPOConfig\nGRPOConfig()", "NeMo-RL"),
        (notebook("import trl\ntrl.SFTTrainer()", outputs=["Loading"]), "supervised"),
        (notebook(PLAIN)[:-30], "not valid JSON"),
    ],
)
def test_what_is_no_job_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_overrides_become_lines_to_change():
    overrides = ["num_generations=2", "use_vllm=True", "num_processes=2"]
    assert edits_for(read(PLAIN), overrides) == [
        "the text, line 4: num_generations=2",
        "the text, line 3: add use_vllm=True to GRPOConfig",
        "start it with accelerate launch --num_processes 2",
    ]
    flagged = read(PARSED, script_flags=["--model_name_or_path", QWEN])
    assert edits_for(flagged, ["lora_r=8"]) == ["give the script --lora_r 8"]
    assert edits_for(read(RECIPE), overrides) == []
