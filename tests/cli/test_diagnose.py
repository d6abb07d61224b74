from pathlib import Path

import pytest

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "crash.log"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
SCRIPT = """python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \\
    actor_rollout_ref.model.path=Qwen/Qwen2.5-0.5B-Instruct trainer.n_gpus_per_node=2 \\
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4 \\
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=4
"""


@pytest.fixture(autouse=True)
def no_gpu_and_no_hub(monkeypatch):
    monkeypatch.setattr("vrambench.catalog.devices.visible_cards", list)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def write(path, text):
    path.write_text(text)
    return path


def test_the_logs_own_settings_and_gpu_give_a_plan(cli):
    answer = cli("diagnose", EXAMPLE, "--json").json
    assert (answer["outcome"], answer["kind"], answer["stage"]) == (
        "memory_failure",
        "torch_oom",
        "actor_update",
    )
    assert answer["plan"]["forecast"]["job"]["device"]["name"] == "H100-80GB"
    assert answer["plan"]["options"][0]["state"] == "within_margin"


def test_flags_and_overrides_win_over_the_log(cli):
    answer = cli("diagnose", EXAMPLE, "data.max_response_length=256", "--gpu", "H200", "--json").json
    job = answer["plan"]["forecast"]["job"]
    assert (job["device"]["name"], job["lengths"]["max_response"]) == ("H200", 256)


def test_a_script_wins_over_the_log_and_is_not_said_to_fit(cli, tmp_path):
    plan = cli("diagnose", EXAMPLE, write(tmp_path / "train.sh", SCRIPT), "--json").json["plan"]
    assert plan["forecast"]["job"]["model"]["name"] == "Qwen/Qwen2.5-0.5B-Instruct"
    assert not plan["fits"]


def test_a_crash_in_an_unknown_stage_is_not_said_to_fit(cli, tmp_path):
    files = write(tmp_path / "log", OOM), write(tmp_path / "train.sh", SCRIPT)
    assert not cli("diagnose", *files, "--gpu", "H100", "--json").json["plan"]["fits"]


def test_the_plan_leaves_room_for_another_process(cli, tmp_path):
    frame = '  File "/verl/workers/fsdp_workers.py", line 9, in _build_model_optimizer'
    held = "GPU 0 has a total capacity of 79.18 GiB of which 1.18 GiB is free. Process 5 has 70.00 GiB memory"
    log = write(tmp_path / "log", f"{frame}\n{OOM} {held} in use. This process has 8.00 GiB memory in use.")
    arguments = "diagnose", log, write(tmp_path / "train.sh", SCRIPT), "--json"
    answer = cli(*arguments).json
    assert answer["other_processes"] == {"held_mib": 71680, "pids": [5], "owner": "outside"}
    assert answer["plan"]["forecast"]["job"]["already_used_mib"] == 71680
    assert not cli(*arguments, "--already-used", "0").json["plan"]["forecast"]["job"].get("already_used_mib")


def test_unmodelled_parts_withhold_the_plan_unless_allowed(cli):
    arguments = "diagnose", EXAMPLE, "actor_rollout_ref.rollout.name=trtllm", "--json"
    assert not cli(*arguments).json["plan"]["options"]
    assert cli(*arguments, "--allow-unmodelled").json["plan"]["options"]


def test_a_refusal_is_cleared_with_the_logs_own_settings(cli, tmp_path):
    command = "+ " + SCRIPT.replace("\\\n", "").strip() + " actor_rollout_ref.actor.ppo_mini_batch_size=2048"
    raised = "ValueError: train_batch_size (1024) must be >= actor.ppo_mini_batch_size (2048)"
    answer = cli("diagnose", write(tmp_path / "log", f"{command}\n{raised}"), "--gpu", "H100", "--json").json
    assert answer["kind"] == "mini_batch_above_batch"
    assert "ppo_mini_batch_size=" in " ".join(answer["plan"]["options"][0]["overrides"])


def test_an_unlisted_card_is_sized_from_the_message(cli, tmp_path):
    log = write(tmp_path / "log", f"{OOM} GPU 0 has a total capacity of 15.57 GiB")
    plan = cli("diagnose", log, write(tmp_path / "train.sh", SCRIPT), "--json").json["plan"]
    assert plan["forecast"]["job"]["device"]["usable_mib"] == 15944


@pytest.mark.parametrize(
    ("arguments", "note"),
    [
        ([], "launch script"),
        (["train.sh"], "--gpu"),
        (["train.sh", "--gpu", "H1000"], "H100"),
        (["no.sh"], "no such"),
    ],
)
def test_the_diagnosis_stands_without_a_plan(cli, tmp_path, monkeypatch, arguments, note):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "train.sh", SCRIPT)
    result = cli("diagnose", write(tmp_path / "log", OOM), *arguments, "--json")
    assert (result.code, result.json["kind"], result.json["plan"]) == (0, "torch_oom", None)
    assert note in result.json["notes"][-1]


def test_the_terminal_shows_the_line_as_text(cli, tmp_path):
    shown = cli("diagnose", EXAMPLE).out
    assert shown.startswith("Out of GPU memory, in actor_update, after step 2 (torch_oom).")
    assert "ppo_micro_batch_size_per_gpu=" in shown
    odd = cli(
        "diagnose", write(tmp_path / "log", "KeyError: [bold]x[/bold] \x1b]0;title\x07" + " y" * 50)
    ).out
    assert "[bold]x[/bold] ?]0;title?" in odd


def test_a_missing_log_is_bad_input(cli, tmp_path):
    result = cli("diagnose", tmp_path / "absent.log")
    assert (result.code, result.out) == (2, "")
    assert "absent.log: no such file" in result.err
