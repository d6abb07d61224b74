"""One job, however it was saved or pasted."""

import json
import pprint
from contextlib import suppress

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.frameworks.readers.inputs import ACTOR, EXAMPLES, FIXED, QWEN, ROLLOUT, job_of, read, said, script
from vrambench.config.hydra_syntax import format_value, parse_value
from vrambench.errors import InputError, VrambenchError
from vrambench.frameworks.fields import explicit
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.memory.forecast import forecast

SCRIPT, LINE = script(*FIXED), " ".join(FIXED)
FLAT = {key: parse_value(value) for key, _, value in (item.partition("=") for item in FIXED)}


def nested(flat):
    document = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        place = document
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value
    return document


def numbered(text, pattern):
    return "\n".join(pattern.format(number, line) for number, line in enumerate(text.splitlines(), 7))


def dump(flat, prefix="\x1b[36m(TaskRunner pid=71)\x1b[0m "):
    lines = [prefix + line for line in pprint.pformat(nested(flat)).splitlines()]
    lines.insert(3, "(WorkerDict pid=9) {'other': 'worker'} [repeated 3x across cluster]" if prefix else "")
    return "INFO worker.py -- Started a local Ray instance.\n" + "\n".join(lines) + "\nTraceback:\n"


FORMS = {
    "fenced": f"It's failing:\n\n```sh\npip install verl\n```\nand\n```bash\n{SCRIPT}```\nThanks",
    "in prose": f"Hi, it doesn't start (again). I ran:\n\n{SCRIPT}\nWhat's wrong? It (the job\n",
    "fence and log": f"```\nTraceback (most recent call last):\n```\n\n```\n{SCRIPT}```\n",
    "closing fence alone": f"{SCRIPT}```\n",
    "numbered": numbered(SCRIPT, "{} {}"),
    "cat -n": numbered(SCRIPT, "{:6}\t{}"),
    "grep -n": numbered(SCRIPT, "{}:{}"),
    "prompt": f"(verl) me@node1:~/verl$ {SCRIPT}",
    "under a heading": f"Script:\n{SCRIPT}",
    "no-break spaces": SCRIPT.replace("  ", "\u00a0\u00a0"),
    "crlf": SCRIPT.replace("\n", "\r\n"),
    "fragment": SCRIPT.partition("\n")[2],
    "bare lines": "\n".join(FIXED),
    "test first": f'[ "$A" = b ] && echo b\n[[ -z $A ]] && echo a\n{SCRIPT}',
    "set -x": f"+ export A=1\n+ python3 -m verl.trainer.main_ppo {LINE}\nIt's 5 o'clock (really\n",
    "ray": f"ray job submit --address=x -- python3 -m recipe.dapo.main_dapo {LINE}",
    "hydra's line": f"step:1\nError executing job with overrides: {list(FIXED)}\nTraceback (most recent",
    "overrides.yaml": yaml.safe_dump(list(FIXED)),
    "ray's dump": dump(FLAT | {"critic.clip": float("inf"), "data.files": ["a" * 60, "b" * 60]}),
    "plain dump": dump(FLAT, ""),
    "yaml": yaml.safe_dump(nested(FLAT)),
    "flat yaml": yaml.safe_dump(FLAT),
    "json": json.dumps(nested(FLAT), indent=1),
    "json with a comment": "// mine\n{ // too\n" + json.dumps(FLAT)[1:-1] + ",\n}",
    "json without braces": json.dumps(FLAT, indent=1)[1:-1],
    "wandb": yaml.safe_dump({key: {"value": value} for key, value in nested(FLAT).items()}),
    "job file": "name: mine\nrun: |\n" + "".join(f"  {line}\n" for line in SCRIPT.splitlines()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_job(form):
    assert job_of(FORMS[form]) == job_of(SCRIPT)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("example", ["train.sh", "grpo.yaml"])
def test_encodings(tmp_path, encoding, example):
    (tmp_path / "saved").write_text((EXAMPLES / example).read_text(), encoding, newline="\r\n")
    assert job_of(source=tmp_path / "saved") == job_of(source=EXAMPLES / example)


def test_an_override_carries_over_to_what_a_dump_has_resolved():
    text = dump(FLAT | {ROLLOUT + "response_length": 768, ROLLOUT + "log_prob_use_dynamic_bsz": False})
    assert job_of(text, "data.max_response_length=99").lengths.max_response == 99


def test_a_dump_that_is_cut_off_says_so():
    reading = read("\n".join(dump(FLAT).splitlines()[:8]), model=QWEN)
    assert reading.job.trainer.micro_batch == 4
    assert "cut off" in reading.unmodelled[0]


def test_lines_keep_their_numbers():
    with pytest.raises(InputError, match=r"line 5: .*rollout.n is 'many'"):
        read(f"Text\n\n```\npython -m verl.trainer.main_ppo \\\n {ROLLOUT}n=many\n```", model=QWEN)
    with pytest.raises(InputError, match="line 3: beta is 'x', but must be a number"):
        read("# mine\nnum_generations: 4\nbeta: x\n", model=QWEN)


def aliases(levels, pattern):
    rows = [f"a{n}: &a{n} " + pattern.replace("X", f"*a{n - 1}") for n in range(1, levels)]
    return "\n".join(["a0: &a0 {x: 1}", *rows])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(aliases(30, "[X, X, X, X]"), "aliases are expanded", id="aliases"),
        pytest.param(aliases(30, "{<<: [X, X, X]}"), "aliases are expanded", id="merges"),
        pytest.param(aliases(90, "[X]"), "levels deep", id="deep aliases"),
        pytest.param("a: &a [*a]", "aliases are expanded", id="cycle"),
        pytest.param("a: " + "[" * 100_000, "levels deep|nesting depth", id="deep yaml"),
        pytest.param('{"a":' * 100_000, "levels deep", id="deep json"),
        pytest.param('{"a":' * 100 + "1" + "}" * 100, "levels deep", id="less deep json"),
        pytest.param("#" * 10_000_001, "larger than 10 MB", id="large"),
        pytest.param("{'actor_rollout_ref': '" + '\\"' * 500_000, "holds no settings", id="open string"),
        (" \n", "is empty"),
        ("hello world\n", "no verl or .*TRL.* settings"),
        ('{"num_generations": 4,\n "beta": ', "line 2: not valid JSON"),
        ("num_generations: 4\n\tbeta: [", "line 2: not valid YAML"),
        ('{"hidden_size": 8, "model_type": "llama"}', "--model"),
        ('{"log_history": []}', "--lengths"),
        (script(*FIXED, "worker.actor.global_batch_size=8"), "a fork of verl"),
        (f"N=8\nit (is\n{script(*FIXED, ROLLOUT + 'n=${N:-1}')}", "not valid bash"),
        ("bash examples/other.sh\n", "Give that script"),
        ("torchrun -m verl.trainer.sft_trainer data.train_batch_size=8", "not modelled"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_yaml_builds_no_object(tmp_path):
    made = tmp_path / "made"
    assert (
        job_of(f"num_generations: 4\nx: !!python/object/apply:os.mkdir [{made}]", model=QWEN).rollout.samples
        == 4
    )
    assert not made.exists()


@settings(max_examples=300)
@given(st.sampled_from([*FORMS.values(), (EXAMPLES / "grpo.yaml").read_text()]), st.data())
def test_damaged_input_is_read_or_refused_but_never_crashes(text, data):
    start = data.draw(st.integers(0, len(text)))
    junk = data.draw(
        st.sampled_from(["", "'", "{", "[1]", "-", "\n", "null", "${", ": ", "0", "é", "*a", "9" * 30])
    )
    with suppress(VrambenchError):
        damaged = text[:start] + junk + text[start + data.draw(st.integers(0, 12)) :]
        assert job_of(damaged, f"critic.model.path={QWEN}", model=QWEN).gpus >= 1


def test_the_examples_end_as_they_say():
    readings = [read(source=EXAMPLES / name) for name in ("train.sh", "too_big.sh", "grpo.yaml")]
    assert [forecast(reading.job).safe for reading in readings] == [True, False, True]
    assert not any(reading.unmodelled or "would stop" in said(reading) for reading in readings)


@pytest.mark.parametrize("example", ["train.sh", "grpo.yaml"])
def test_a_stored_forecast_gives_its_job_back(example):
    job = job_of(source=EXAMPLES / example, workload="math", margin="1GB", vllm_version="0.23.0")
    text = json.dumps(forecast(job).to_dict())
    assert explicit(read_job(JobRequest(text=text)).job) == explicit(job)
    assert job_of(text, gpu="H200", gpus=4).device.name == "H200"


def test_a_published_command(shared):
    job = job_of(source=shared / "inputs/rloo_long_context.sh")
    trainer = job.trainer
    assert (job.gpus, job.lengths.max_prompt, job.rollout.max_batched_tokens) == (4, 33792, 41984)
    assert (trainer.algorithm, trainer.sequence_parallel, trainer.micro_batch) == ("rloo", 4, 2)
    assert not trainer.reference


def test_a_flat_run_configuration_clean_and_pasted(shared):
    job = job_of(source=shared / "inputs/lora_grpo_run_config.json")
    assert job == job_of(source=shared / "inputs/lora_grpo_run_config.pasted.txt")
    assert (job.framework, job.model.name, job.rollout.utilization) == ("trl", "Qwen/Qwen3-4B", 0.6)
    trainer = job.trainer
    assert (trainer.lora_rank, trainer.micro_batch, trainer.batch_size) == (32, 8, 16)
    assert (trainer.optimizer, job.rollout.max_num_seqs) == ("adamw_8bit", 256)


def test_public_reports_read_as_overrides(shared):
    for report in map(json.loads, (shared / "inputs/reports.jsonl").read_text().splitlines()):
        overrides = [f"{key}={format_value(value)}" for key, value in report["settings"].items()]
        reading = read(None, *overrides, model=report["model_id"], gpus=report["gpu_count"])
        assert (reading.job.framework, reading.job.gpus) == (report["framework"], report["gpu_count"])
        if report["id"] == "verl-tuning-3b-lora-b62":
            assert reading.job.trainer.micro_batch == 62
            assert reading.spelling["trainer.micro_batch"] == ACTOR + "ppo_micro_batch_size"
