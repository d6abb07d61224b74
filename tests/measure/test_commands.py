"""Plain commands, through the real NVML binding."""

import json
import os
import sys

import pytest

from tests.standins.offline import CHECKOUT
from vrambench.files.schema import check
from vrambench.measure.store import gpu_runs, load_run, rebuild_outcome


def test_each_stage_has_its_peak_on_each_device(bench):
    record = bench.record(
        """
with vrambench.stage("load"): hold(1000)
with vrambench.stage("train"): hold(9000, device=1); hold(3000)
vrambench.stage("save"); time.sleep(0.3)
"""
    )
    assert (record["state"], record["failure_kind"]) == ("within_margin", None)
    assert record["observed_peak_mib"] == 9500  # with the 500 MiB that the driver reserves
    assert record["stages"]["load"]["device_peaks_mib"] == [1500, 500]
    assert record["stages"]["train"]["device_peaks_mib"] == [3500, 9500]
    assert record["stages"]["save"]["peak_mib"] == 500
    assert [gpu["uuid"] for gpu in record["devices"]] == [bench.board.uuid(0), bench.board.uuid(1)]
    assert record["environment"]["drivers"] == {"nvidia": "0.0-standin", "cuda": "12.9"}
    assert record["interval_ms"] == 10
    assert record["host_peak_mib"] > 0
    assert record["started_at"] < record["ended_at"]
    assert record["warnings"] == []

    check(bench.stored(), "run", "run.json")
    stored = load_run(bench.output / "attempt-1")
    assert rebuild_outcome(stored.folder) == stored.record.outcome
    assert gpu_runs([stored]) == []
    names = {path.name for path in stored.folder.iterdir()}
    assert names == {"run.json", "trace.csv", "marks.jsonl", "log.txt", "exit.json"}


def test_the_terminal_shows_progress_and_a_table_with_names_as_text(bench):
    script = 'print("hello")\nwith vrambench.stage("[red]x\\x1b[2J"): hold(38413, seconds=1)'
    done = bench.run(script, "--show-log", "--check")
    assert done.returncode == 1
    assert "hello" in done.stderr
    assert "[red]x?[2J  now" in done.stderr
    assert "above the margin: peak 38.00 of 40.00 GiB" in done.stdout
    assert "[red]x?[2J" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr


def test_an_oom_in_the_log_is_a_memory_failure_in_the_marked_stage(bench):
    record = bench.record('with vrambench.stage("actor_update"): hold(40000); sys.exit(OOM)')
    assert (record["state"], record["failure_kind"]) == ("memory_failure", "torch_oom")
    assert (record["terminal_stage"], record["exit_code"]) == ("actor_update", 1)
    assert "CUDA out of memory" in record["evidence"]


def test_only_the_visible_devices_are_sampled_and_the_job_is_pinned_to_them(bench):
    script = 'say("env", os.environ["CUDA_VISIBLE_DEVICES"] + os.environ["CUDA_DEVICE_ORDER"]); hold(9000, 0)'
    record = bench.record(script, CUDA_VISIBLE_DEVICES=bench.board.uuid(1)[:10])
    assert [gpu["index"] for gpu in record["devices"]] == [1]
    assert record["observed_peak_mib"] == 500
    assert bench.heard("env") == "1PCI_BUS_ID"


def test_mig_is_refused_only_on_the_devices_in_use(bench):
    bench.board.set(1, "mig", 1)
    done = bench.run("pass")
    assert done.returncode == 2
    assert "MIG is not supported" in done.stderr
    assert not bench.output.exists()
    assert bench.record("pass", "--gpus", 1)["state"] == "within_margin"


def test_a_steady_neighbour_is_noted_and_one_that_arrives_voids_the_run(bench):
    bench.board.use(3000)
    bench.board.list_process(os.getpid(), 3000)
    record = bench.record("gpu.list_process(os.getpid(), 800, slot=1); time.sleep(1)")
    assert (record["state"], record["already_used_mib"]) == ("within_margin", 3000)
    assert "Another process held 3,000 MiB" in record["warnings"][0]

    bench.board.list_process(0, 0, slot=1)
    script = f"""
gpu.list_process({os.getpid()}, 5000, device=1)
while '"used_mib": 5000' not in open("out/attempt-2/trace.csv").read(): time.sleep(0.05)
"""
    record = bench.record(script)
    assert (record["state"], record["failure_kind"]) == ("unresolved", "other_process")


@pytest.mark.parametrize(("pid", "mib"), [(2**22 + 5, None), (1, 9000)])
def test_the_ids_that_a_container_gives_the_job_are_not_taken_for_strangers(bench, pid, mib):
    record = bench.record(f"gpu.list_process({pid}, {mib}); time.sleep(1)")
    assert (record["state"], record["warnings"]) == ("within_margin", [])


def test_a_card_with_unified_memory_is_named_and_the_others_still_serve(bench):
    bench.board.set(0, "total", 0)
    done = bench.run("pass")
    assert done.returncode == 2
    assert "shares its memory with the host" in done.stderr
    assert "Install" not in done.stderr
    assert bench.record("pass", CUDA_VISIBLE_DEVICES="1")["state"] == "within_margin"
    predict = [sys.executable, "-m", "vrambench", "predict", str(CHECKOUT / "examples/train.sh")]
    assert "shares its memory" in bench.finish(bench.spawn(predict, CUDA_VISIBLE_DEVICES="0")).stderr


def test_amds_variables_do_not_reach_a_job_on_nvidia(bench):
    bench.record('say("seen", os.environ.get("ROCR_VISIBLE_DEVICES"))', ROCR_VISIBLE_DEVICES="0,1")
    assert bench.heard("seen") == "None"


def test_no_token_is_stored(bench):
    secrets = {"HF_TOKEN": "hf_" + "k" * 34, "VLLM_API_KEY": "sk-topsecret1", "WANDB_API_KEY": "0badc0ffee12"}
    command = [*bench.command("print(dict(os.environ), sys.argv)", "--json"), "--api-key", "argument-secret"]
    done = bench.finish(bench.spawn(command, **secrets, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True"))
    stored = "".join(path.read_text() for path in (bench.output / "attempt-1").iterdir())
    assert not [secret for secret in [*secrets.values(), "argument-secret"] if secret in stored]
    variables = json.loads(done.stdout)["environment"]["variables"]
    assert variables["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"
    assert not variables.keys() & secrets.keys()


def test_a_rerun_is_a_new_attempt(bench):
    first = bench.record("hold(100)")
    before = {path: path.read_bytes() for path in (bench.output / "attempt-1").iterdir()}
    second = bench.record("hold(100)")
    assert (first["attempt"], second["attempt"]) == (1, 2)
    assert first["run_id"] != second["run_id"]
    assert first["request_id"] == second["request_id"]
    assert {path: path.read_bytes() for path in before} == before


def test_seeds_run_in_turn_and_resume_where_they_stopped(bench):
    script = """
seed = os.environ["VRAMBENCH_SEED"]
open("ran", "a").write(seed + " ")
sys.exit(seed == "152" and not os.path.exists("mended"))
"""
    runs = bench.record(script, "--seed", 151, 152)["runs"]
    assert [run["state"] for run in runs] == ["within_margin", "unresolved"]
    (bench.folder / "mended").touch()
    runs = bench.record(script, "--seed", "151,152", "--seed", 153, 151)["runs"]
    assert [(run["seed"], run["attempt"], run["fresh"]) for run in runs] == [
        (151, 1, False),
        (152, 2, True),
        (153, 1, True),
    ]
    assert bench.heard("ran") == "151 152 152 153 "


def test_without_a_gpu_it_says_what_is_missing(bench):
    done = bench.run("pass", NVML_STANDIN_STATE="/nonexistent")
    assert done.returncode == 2
    assert "no GPU was found" in done.stderr
    assert "--device cpu" in done.stderr


def test_on_the_cpu_host_memory_of_the_whole_tree_is_sampled(bench):
    child = "x = bytearray(b'1') * (200 << 20); import time; time.sleep(1)"
    record = bench.record(f'subprocess.run([sys.executable, "-c", "{child}"])', "--device", "cpu")
    assert record["rehearsal"] is True
    assert 200 < record["observed_peak_mib"] < 300


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--", "no-such-program"), "no such command"),
        (("--",), "no command follows"),
        (("--interval", "0", "--", "true"), "--interval is 0"),
        (("--interval", "nan", "--", "true"), "--interval is nan"),
        (("--seed", "one", "--", "true"), "--seed"),
        (("--config", "c2", "--", "true"), "--config describes a job"),
        (("--output", "/dev/null", "--", "true"), "cannot hold runs"),
        (("--slurm", "mem=1G", "--", "true"), "--executor slurm"),
    ],
)
def test_bad_input_is_one_message_and_leaves_nothing(cli, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    result = cli("measure", "--device", "cpu", *arguments)
    assert result.code == 2
    assert words in result.err
    assert not list(tmp_path.iterdir())
