"""Whole runs: what `predict`, `plan` and `diagnose` take from a log, and a script from its repository."""

import gzip
import json
import os
import pickle
import pprint
import zipfile
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vrambench
from vrambench.config.settings import flatten
from vrambench.errors import InputError, VrambenchError
from vrambench.frameworks.runs import read_run
from vrambench.frameworks.verl.releases import release_of_keys
from vrambench.logs import metrics, wandb
from vrambench.logs.run import scan_log
from vrambench.report.forecast import print_forecast

QWEN = "Qwen/Qwen2.5-3B-Instruct"
DRIVER, WORKER = "\x1b[36m(TaskRunner pid=7)\x1b[0m ", "\x1b[36m(WorkerDict pid=9)\x1b[0m "
SHAPE = {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12}
SHAPE |= {"num_attention_heads": 16, "vocab_size": 32000, "max_position_embeddings": 8192}
CARD = "GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-0)"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


def configuration(path="/scratch/mine", mini_batch=32):
    """As verl 0.4.0 has it."""
    actor = {"ppo_epochs": 1, "shuffle": False, "ppo_mini_batch_size": mini_batch}
    rollout = {"name": "vllm", "do_sample": True, "mode": "sync", "multi_turn": {"enable": False}, "n": 4}
    return {
        "actor_rollout_ref": {
            "hybrid_engine": True,
            "actor": actor | {"ppo_micro_batch_size_per_gpu": 4, "optim": {"betas": [0.9] * 30}},
            "model": {"path": path, "external_lib": None, "use_remove_padding": True},
            "rollout": rollout | {"log_prob_micro_batch_size_per_gpu": 4, "gpu_memory_utilization": 0.5},
        },
        "algorithm": {"adv_estimator": "grpo"},
        "data": {"train_batch_size": 64, "max_prompt_length": 512, "max_response_length": 1024},
        "trainer": {"n_gpus_per_node": 2, "nnodes": 1},
    }


def figures(number, allocated=44.0):
    return {
        "perf/max_memory_allocated_gb": allocated - 1 / number,
        "response_length/mean": 100.0 * number,
        "response_length/max": 900.0,
        "prompt_length/mean": 80.0,
        "timing_s/step": 10.0 * number,
    }


def step_line(number, **changed):
    return f"step:{number} - " + " - ".join(f"{k}:{v}" for k, v in figures(number, **changed).items())


def log(*start_up, end="", allocated=44.0, **changed):
    lines = [DRIVER + line for line in pprint.pformat(configuration(**changed)).split("\n")]
    model = f"Model config after override: LlamaConfig {json.dumps(SHAPE, indent=2)}"
    lines += [WORKER + line for line in (*model.split("\n"), *start_up)]
    return "\n".join([*lines, *(DRIVER + step_line(n, allocated=allocated) for n in (1, 2, 3, 4)), end, ""])


def test_a_log_needs_no_flag(capsys):
    engine = ("Available KV cache memory: 36.50 GiB", "GPU KV cache size: 1,594,000 tokens")
    result = vrambench.predict(text=log(CARD, "Initializing a V1 LLM engine (v0.8.4) with config", *engine))
    job = result.job
    assert (job.device.name, job.gpus, job.model.layers) == ("H100-80GB", 2, 12)
    assert (job.versions.verl, job.versions.vllm, job.lengths.profile.mean_response) == (
        "0.4.0",
        "0.8.4",
        400,
    )
    assert result.to_dict()["measured"] == {
        "max_memory_allocated_gib": 43.75,
        "max_memory_reserved_gib": None,
        "kv_cache_gib": 36.5,
        "kv_cache_tokens": 1_594_000,
    }
    assert any("told from the configuration's keys" in each for each in result.assumptions)
    print_forecast(result)
    assert "in the log" in capsys.readouterr().out


def test_flags_win():
    flags = {"gpu": "A100-40GB", "model": QWEN, "verl_version": "0.6.1", "workload": "gsm8k"}
    result = vrambench.predict(text=log(CARD), **flags)
    job = result.job
    assert (job.device.name, job.model.name, job.versions.verl) == ("A100-40GB", QWEN, "0.6.1")
    assert job.lengths.profile is None and not result.disagreements


@pytest.mark.parametrize(
    ("line", "card"),
    [
        ("|   0  NVIDIA A10G                    On  |   00000000:00:1E.0 Off |", "A10G"),
        ("0, NVIDIA A100-SXM4-40GB, 40960 MiB", "A100-40GB"),
        ("After init, device memory used/total (GB): 17.01/139.72", "H200"),
        ("Free memory on device (21.0/22.07 GiB) on startup.", "A10G"),
    ],
)
def test_the_card(line, card):
    assert vrambench.predict(text=log(line)).job.device.name == card


def test_a_card_is_inferred_from_the_mfu(tmp_path):
    tokens, length, layers = 1e6, 80 + 300, 12 * (4 * 1024**2 + 3 * 1024 * 4096)
    flops = tokens * (6 * (layers + 2 * 32000 * 1024) + 12 * length * 1024 * 12)
    speed = f"perf/total_num_tokens:{tokens} - timing_s/update_actor:3 - perf/mfu/actor:{flops / 6 / 989e12}"
    (path := tmp_path / "a.log").write_text(log().replace("timing_s/step", f"{speed} - timing_s/step"))
    assert (read_run(path).gpu, read_run(path).gpu_basis) == ("H100-80GB", "inferred")
    path.write_text(path.read_text().replace("_gb:43", "_gb:83"))  # which holds half of a larger card
    assert vrambench.predict(path).job.device.name == "H200"


def test_a_wide_disagreement_is_said_only_of_the_logged_job():
    text = log(CARD, allocated=10)
    assert "9.8 GiB for max_memory_allocated" in vrambench.predict(text=text).disagreements[0]
    assert not vrambench.predict(None, ["actor_rollout_ref.rollout.n=8"], text=text).disagreements


def test_lengths_under_a_lower_cap_are_not_used():
    assert vrambench.predict(None, ["data.max_response_length=4096"], text=log(CARD)).lengths == "caps"


def test_a_job_that_crashed_is_never_safe():
    assert vrambench.predict(text=log(CARD)).safe
    assert not vrambench.predict(text=log(CARD, end=OOM)).safe
    assert not vrambench.plan(text=log(CARD, end=OOM)).fits


def test_a_refusal_that_the_run_got_past_is_dropped():
    text = log(CARD, mini_batch=128)
    assert not vrambench.predict(text=text).refusals
    assert vrambench.predict(text=text.partition("step:1")[0]).refusals


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\0" * 5000 + text.encode() + b"\0\0",
        lambda text: ("Note: [unclosed 'quote\n" + text + ("chatter " * 99 + "\n") * 13_000).encode(),
        lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-16")),
        lambda text: text.replace("'shuffle'", f"'shuf\n{DRIVER}fle'").encode(),
        lambda text: text.replace("1024,\n", f"1024,{DRIVER}a warning\n{WORKER}'other': 1,\n", 2).encode(),
        lambda text: (log(CARD, allocated=70, mini_batch=16) + text).encode(),
    ],
    ids=["NUL", "large", "packed", "split", "mixed", "restarted"],
)
def test_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "run.out").write_bytes(saved(log(CARD)))
    run = read_run(path)
    assert run.settings == {each.key: each.value for each in flatten(configuration(), "")}
    assert run.logged.max_memory_allocated_gib == 43.75 and run.timing["step_s"] == 30


def test_a_log_without_settings_says_so():
    with pytest.raises(InputError, match="metrics, but not its settings"):
        vrambench.predict(text=f"wandb: [x\n{DRIVER}{step_line(1)}\n", gpu="H100")


def test_only_a_whole_configuration_tells_the_release():
    keys = {each.key for each in flatten(configuration(), "")}
    assert release_of_keys(keys | {"actor_rollout_ref.rollout.seed"}) == "0.4.0"  # a fork's own
    assert release_of_keys(keys | {"actor_rollout_ref.rollout.router_config_path"}) == "0.9.1"
    assert release_of_keys(keys - {"actor_rollout_ref.actor.shuffle"}) is None


def test_a_folder_of_weights_and_biases(tmp_path):
    (files := tmp_path / "files").mkdir()
    (files / "config.yaml").write_text(json.dumps({k: {"value": v} for k, v in configuration(QWEN).items()}))
    (files / "wandb-metadata.json").write_text('{"gpu": "NVIDIA H200"}')
    (files / "wandb-summary.json").write_text(json.dumps(figures(2) | {"_step": 2}, indent=1))
    (files / "requirements.txt").write_text("verl==0.4.1\nvllm==0.8.3\n")
    (files / "output.log").write_text(step_line(1) + "\n")
    for path in (tmp_path, files / "output.log"):
        result = vrambench.predict(path)
        assert (result.job.device.name, *dict(result.job.versions.items()).values()) == (
            "H200",
            "0.4.1",
            "0.8.3",
        )
        assert result.measured.max_memory_allocated_gib == 43.5


def test_an_offline_run(tmp_path):
    def varint(number):
        return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)

    def field(number, body):
        return varint(number << 3 | 2) + varint(len(body)) + body

    def items(values):
        return b"".join(
            field(1, field(1, k.encode()) + field(16, json.dumps(v).encode())) for k, v in values.items()
        )

    records = [field(17, field(4, items(configuration(QWEN)))), field(26, field(18, b"NVIDIA H200"))]
    records += [field(2, items(figures(2))), b"\x12\xff"]
    framed = (bytes(4) + len(each).to_bytes(2, "little") + b"\1" + each for each in records)
    (path := tmp_path / "run-a.wandb").write_bytes(b":W&B\xe1\xbe\0" + b"".join(framed))
    result = vrambench.predict(path)
    assert (result.job.device.name, result.measured.max_memory_allocated_gib) == ("H200", 43.5)


def test_json_lines_beside_their_configuration(tmp_path):
    data = {f"actor/{k}" if k.startswith("perf") else k: v for k, v in figures(2).items()}
    (path := tmp_path / "run.jsonl").write_text(json.dumps({"step": 2, "data": data}) + "\n")
    (tmp_path / "a.json").write_text(json.dumps(configuration(QWEN)))
    assert vrambench.predict(path, gpu="H100").measured.max_memory_allocated_gib == 43.5
    (tmp_path / "b.json").write_text(json.dumps(configuration(QWEN, 16)))
    with pytest.raises(InputError, match="several configurations"):
        vrambench.predict(path, gpu="H100")


def test_a_checkpoint_of_trl(tmp_path):
    class Callback:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "called"),)

    (folder := tmp_path / "checkpoint-2").mkdir()
    history = [{"completions/mean_length": 50.0 * n, "step": n} for n in (1, 2)]
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": history}, indent=2))
    adapter = {"base_model_name_or_path": QWEN, "r": 8, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(adapter))
    with zipfile.ZipFile(folder / "training_args.bin", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps(SimpleNamespace(num_generations=4, hook=Callback()), 2))
    job = vrambench.predict(tmp_path, gpu="H100").job
    assert (job.rollout.samples, job.trainer.lora_rank, job.lengths.profile.mean_response) == (4, 8, 100)
    assert not (tmp_path / "called").exists()
    (tmp_path / "grpo.yaml").write_text(f"model_name_or_path: {QWEN}\nnum_generations: 2\n")
    assert vrambench.predict(folder / "trainer_state.json", gpu="H100").job.rollout.samples == 2


@pytest.mark.parametrize(
    ("files", "versions"),
    [
        ({"requirements.txt": "# verl==0.1\nverl[vllm]==0.5.0\nvllm>=0.7\n"}, ("0.5.0", "0.8.5")),
        (
            {
                "uv.lock": 'name = "verl"\nversion = "0.6.1"\n',
                "requirements.txt": "verl==0.5.0\nvllm==0.10.0",
            },
            ("0.6.1", "0.10.0"),
        ),
        ({"pyproject.toml": '[project]\ndependencies = [\n "verl==0.7.0",\n]\n'}, ("0.7.0", "0.12.0")),
        (
            {
                "verl/verl/version/version": "0.4.1\n",
                "verl/verl/trainer/a.py": "",
                "requirements.txt": "verl==0.6.0",
            },
            ("0.4.1", "0.8.5"),
        ),
        (
            {
                "verl/version/version": "0.5.0.dev",
                "verl/trainer/config/ppo_trainer.yaml": json.dumps(configuration()),
            },
            ("0.4.0", "0.8.5"),
        ),
    ],
)
def test_a_script_takes_the_versions_of_its_repository(tmp_path, files, versions):
    script = f"python -m verl.trainer.main_ppo actor_rollout_ref.model.path={QWEN}"
    for name, text in (files | {".git/HEAD": "", "scripts/train.sh": script}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found = vrambench.predict(tmp_path / "scripts/train.sh", gpu="H100").job.versions
    assert (found.verl, found.vllm) == versions


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 3000))
def test_where_a_log_is_cut_into_pieces_does_not_matter(size):
    data = log(CARD).encode()
    whole, cut = (
        scan_log([data], ""),
        scan_log((data[at : at + size] for at in range(0, len(data), size)), ""),
    )
    assert (cut.steps, cut.model_config, cut.gpu, cut.excerpts) == (
        whole.steps,
        SHAPE,
        whole.gpu,
        whole.excerpts,
    )


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, len(log(CARD))), st.binary(max_size=60))
def test_a_damaged_log_gives_a_forecast_or_a_message(end, noise):
    list(wandb.console_of([wandb.MAGIC + noise], {}))
    try:
        result = vrambench.predict(text=log(CARD)[:end] + noise.decode("latin-1"), gpu="H100", model=QWEN)
    except VrambenchError as error:
        assert str(error)
    else:
        assert result.peak_mib > 0


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.floats(1, 1e5), min_size=1, max_size=60))
def test_a_long_run_is_kept_in_bounded_memory_without_losing_its_maxima(means):
    lines = "".join(f"step:{n} - response_length/mean:{mean} - a:1\n" for n, mean in enumerate(means))
    history = metrics.StepHistory()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "_KEPT_STEPS", 4)
        for step in metrics.steps_in(lines.encode()):
            history.add(step)
    assert len(history.steps) <= 4 and history.count == len(means)
    assert history.lengths()["response_mean_max"] == max(means)


def test_an_error_is_found_among_lines_that_repeat():
    steps = "".join(f"{step_line(n)}\n" for n in range(1, 4000))
    assert (
        scan_log([(steps + "Segmentation fault\n" + "waiting\n" * 2000).encode()], "").diagnosis.kind
        == "segfault"
    )
