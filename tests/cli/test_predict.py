import csv
import json
import os
import subprocess
import sys

import pytest

import vrambench
from vrambench.cli.main import COMMANDS

C2 = (
    "--model",
    "Qwen/Qwen2.5-3B-Instruct",
    "--gpu",
    "A100-40GB",
    "--gpus",
    "2",
    "--config",
    "c2",
    "--workload",
    "gsm8k",
)


def test_the_first_forecast(cli):
    result = cli("predict", *C2, "--json").json
    assert (result["state"], result["limiting_stage"], result["evidence"]) == (
        "within_margin",
        "weight_sync",
        "measured",
    )
    assert result["interval_mib"][0] < 33108 < result["interval_mib"][1]
    assert result.keys() >= {
        "peak_mib",
        "failure_probability",
        "stages",
        "host_mib",
        "assumptions",
        "unmodelled",
        "job",
    }
    shown = cli("predict", *C2).out
    assert "Fits" in shown and f"{result['peak_mib'] / 1024:.1f} GiB" in shown and "KV cache" in shown


def test_python_gives_the_same_as_the_command(cli):
    override = "actor_rollout_ref.rollout.gpu_memory_utilization"
    ours = vrambench.predict(None, {override: 0.5}, config="c2", gpus=4)
    assert (
        ours.to_dict().items()
        <= cli("predict", "--config", "c2", "--gpus", 4, f"{override}=0.5", "--json").json.items()
    )
    assert vrambench.predict(ours.job).peak_mib == ours.peak_mib
    with pytest.raises(vrambench.VrambenchError, match="complete as it is"):
        vrambench.predict(ours.job, gpus=2)


def test_a_job_that_does_not_fit_is_exit_0_and_says_why(cli):
    result = cli("predict", "--config", "c5")
    assert result.code == 0 and "Does not fit" in result.out and "vLLM refuses to start" in result.out


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["c2"], 0),
        (["c5"], 1),
        (["c3", "--model", "microsoft/Phi-4-mini-instruct"], 1),
        (["c3", "--worst-case"], 1),
        (["c2", "--host-memory", "32GB"], 1),
        (["c2", "--already-used", "8GB"], 1),
    ],
)
def test_check_passes_only_what_fits_safely(cli, arguments, code):
    assert cli("predict", "--check", "--config", *arguments).code == code


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["actor_rollout_ref.rollout.gpu_memory_utilization=1.5"], "1.5"),
        (["actor_rollout_ref.rollout.tensor_model_parallel_size=3"], "does not divide"),
        (["--gpu", "A100-41G0"], "A100"),
        (["--lengths", "absent.json"], "no such file"),
        (["--profile", "absent"], "no profile"),
        (["--table", "runs.csv"], "--table"),
    ],
)
def test_a_mistake_is_exit_2_with_its_reason(cli, arguments, message):
    result = cli("predict", "--config", "c2", *arguments, "--json")
    assert (result.code, result.out) == (2, "") and message in result.err


def test_what_is_not_modelled_qualifies_the_verdict(cli):
    arguments = ("predict", "--config", "c1", "actor_rollout_ref.rollout.agent.default_agent_loop=my_agent")
    result = cli(*arguments, "--json").json
    assert result["unmodelled"] and result["evidence"] == "extrapolated"
    assert not result["safe"] and "agent_loop" in result["unsafe_because"][0]
    assert cli(*arguments, "--check").code == 1 and "Fits" not in cli(*arguments).out
    allowed = cli(*arguments, "--check", "--allow-unmodelled")
    assert allowed.code == 0 and "as far as it is modelled" in allowed.out


def test_a_setting_that_verl_refuses_is_shown_with_the_verdict(cli):
    lines = cli(
        "predict", "--config", "c2", "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=5"
    ).out.splitlines()
    assert "do not divide" in lines[2]


def test_a_table_gives_a_line_for_each_row_and_reads_no_outcome(cli, shared, tmp_path):
    source = shared / "rlvrambench/panels/adaptation.csv"
    rows = list(csv.DictReader(source.open()))
    lines = cli("predict", "--table", source, "--json").out
    assert [json.loads(line)["run_id"] for line in lines.splitlines()] == [row["run_id"] for row in rows]
    with (tmp_path / "blind.csv").open("w") as stream:
        writer = csv.DictWriter(stream, rows[0])
        writer.writeheader()
        writer.writerows(
            row | {"state": "", "observed_peak_mib": "1", "mean_response_tokens": "9"} for row in rows
        )
    assert cli("predict", "--table", tmp_path / "blind.csv", "--json").out == lines
    assert cli("predict", "--table", source).out.count("\n") == len(rows) + 3


def test_a_table_without_versions_gets_them_from_the_flags_or_says_which(cli, shared):
    arguments = ("predict", "--table", shared / "rlvrambench/benchmark/configurations.csv", "--json")
    chosen = json.loads(cli(*arguments).out.splitlines()[0])
    assert any(f"vLLM {chosen['job']['versions']['vllm']}" in each for each in chosen["assumptions"])
    named = json.loads(
        cli(*arguments, "--verl-version", "0.9.0", "--vllm-version", "0.18.0").out.splitlines()[0]
    )
    assert named["job"]["versions"] == {"verl": "0.9.0", "vllm": "0.18.0"}


def test_an_impossible_row_stops_a_table_before_any_output(cli, shared, tmp_path):
    lines = (shared / "rlvrambench/panels/near_boundary.csv").read_text().splitlines()
    (tmp_path / "bad.csv").write_text("\n".join([*lines[:3], lines[1].replace(",0.70,", ",1.70,")]))
    result = cli("predict", "--table", tmp_path / "bad.csv", "--json")
    assert (result.code, result.out) == (2, "") and "1.7" in result.err


def test_a_plan_can_be_pasted(cli):
    first = cli("plan", "--config", "c5", "--json").json["options"][0]
    again = cli("predict", "--config", "c5", *first["overrides"], "--json").json
    assert (again["state"], again["peak_mib"]) == (first["state"], first["peak_mib"])
    shown = cli("plan", "--config", "c5", "--min-gpus").out
    assert first["overrides"][0] in shown and "The fewest GPUs" in shown and "H200" in shown


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_an_ascii_terminal_still_gets_the_answer(flags):
    model = "/mod\u00e8les/Qwen2.5-3B-Instruct"
    command = [sys.executable, "-m", "vrambench", "predict", "--config", "c2", "--model", model, *flags]
    out = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, text=True)
    assert model in " ".join(json.loads(out)["assumptions"]) if flags else "Fits" in out


def test_predict_imports_nothing_heavy():
    code = "import sys, vrambench.cli.main as m; m.main(['predict', '--config', 'c2']); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"numpy", "pandas", "pyarrow", "hydra", "jsonschema", "huggingface_hub", "torch"} & set(loaded)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(cli, command):
    result = cli(command, "--help")
    assert result.code == 0 and "Usage" in result.out


def test_a_misspelt_command_gets_a_suggestion(cli):
    result = cli("predcit")
    assert result.code == 2 and "Did you mean predict" in result.err
