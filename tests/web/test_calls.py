"""The page's call gives the command line's answers, and the commands that it shows do too."""

import gzip
import io
import json
import shlex
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vrambench.frameworks.base import frameworks
from vrambench.web.calls.request import MAX_FILE_BYTES
from vrambench.web.site import page_files

H100 = {"gpu": "H100-80GB"}
CATALOG = json.loads(page_files()["catalog.json"]())


@pytest.fixture
def shown(cli, tmp_path, monkeypatch):
    """The JSON of a command that the page shows, run beside the files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def run(command, files):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        result = cli(*shlex.split(command.replace("\\\n", " "))[1:], "--json")
        assert result.code == 0, result.err
        return result.json

    return run


@pytest.mark.parametrize("offered", CATALOG["examples"], ids=lambda each: each["title"])
def test_an_example_has_the_command_lines_forecast_and_plan(offered, call, shown):
    files = {offered["name"]: offered["text"]} if offered["name"] else {}
    for want in ("forecast", "plan"):
        answer = call(want, files, flags=offered["flags"])[want]
        assert answer["json"] == shown(answer["command"], files)


@pytest.mark.parametrize("framework", [each.name for each in frameworks()])
def test_every_control_of_a_framework_sets_its_field_or_says_why_not(framework, call, shown):
    flags = CATALOG["from_model"] | {"framework": framework}
    call = partial(call, overrides=CATALOG["starters"].get(framework, ""))
    controls = call("forecast", flags=flags)["forecast"]["controls"]
    assert {"gpus", "lengths.max_response"} <= {each["path"] for each in controls}
    moved = 0
    for control in controls:
        own = control["value"]
        others = [value for value in control["values"] if value != own] or [not own]
        value = next(
            (each for each in others if each > own and "mini_batch" not in control["path"]), others[0]
        )
        answer = call("forecast", flags=flags, changes={control["path"]: json.dumps(value).strip('"')})
        if "error" in answer:
            assert "bug" not in answer["error"]["message"]
            continue
        assert {each["path"]: each["value"] for each in answer["forecast"]["controls"]}[
            control["path"]
        ] == value
        moved, last = moved + 1, answer["forecast"]
    assert moved > 0.75 * len(controls)
    assert last["json"] == shown(last["command"], {})


def test_a_context_of_the_two_caps_follows_them(call, example):
    answer = call("forecast", example("train.sh"), flags=H100, changes={"lengths.max_response": "8192"})
    assert answer["forecast"]["json"]["job"]["rollout"]["max_model_len"] == 1024 + 8192


def test_a_change_that_the_framework_refuses_is_shown_as_refused(call, example):
    answer = call("forecast", example("train.sh"), flags=H100, changes={"trainer.token_budget": "1024"})
    assert answer["forecast"]["verdict"] == {"words": "Will not run as written", "tone": "bad"}


def test_a_count_and_a_setting_that_depend_on_each_other_move_together(call, example):
    for changes in (
        {"gpus": "1", "rollout.tensor_parallel": "1"},
        {"gpus": "16", "rollout.tensor_parallel": "4"},
    ):
        job = call("forecast", example("too_big.sh"), flags=H100, changes=changes)["forecast"]["json"]["job"]
        assert [str(job["gpus"]), str(job["rollout"]["tensor_parallel"])] == list(changes.values())
    changes = {"gpus": "2", "trainer.batch_size": "8"}
    job = call("forecast", example("grpo.yaml"), flags=H100, changes=changes)["forecast"]["json"]["job"]
    assert (job["gpus"], job["trainer"]["batch_size"]) == (2, 8)
    assert "gpus" in call("forecast", example("train.sh"), flags=H100 | {"gpus": "1"})["error"]["missing"]


def test_the_count_wins_over_a_plans_overrides(call, example):
    overrides = "trainer.n_gpus_per_node=8 trainer.nnodes=2 actor_rollout_ref.rollout.n=4"
    answer = call("forecast", example("train.sh"), flags=H100, overrides=overrides, changes={"gpus": "4"})
    job = answer["forecast"]["json"]["job"]
    assert (job["gpus"], job["rollout"]["samples"]) == (4, 4)


@pytest.mark.parametrize("goal", ["changes", "time", "cost", "lengths.max_response"])
def test_an_applied_option_is_the_job_that_it_promised(goal, call, example, shown):
    files, flags = example("grpo.yaml"), {"gpu": "RTX 4090", "gpus": "1"}
    moved = {"changes": {"rollout.utilization": "0.9"}, "price": "0.5", "steps": "200"}
    plan = call("plan", files, flags=flags, goal=goal, **moved)["plan"]
    assert plan["json"] == shown(plan["command"], files)
    options = [option for section in plan["sections"] for option in section["options"]]
    assert options
    for option in options:
        apply = option["apply"]
        applied = call("forecast", files, flags=flags | apply["flags"], overrides=apply["overrides"])
        assert applied["forecast"]["json"]["safe"]
        assert applied["forecast"]["facts"][0]["figure"] == option["figures"]["Peak, GiB"]
        assert option["figures"]["GPUs"] in applied["forecast"]["job"]


def test_a_cell_of_the_map_is_the_answer_that_choosing_it_gives(call, example):
    files, axes = example("train.sh"), ["gpus", "rollout.utilization"]
    rows = [call("map", files, flags=H100, axes=axes, row=row)["map"] for row in (0, 2)]
    assert rows[0]["across"]["labels"] == ["1", "2", "4", "8", "16", "32"]
    cells = [cell for row in rows for cell in row["cells"]]
    assert [cell["changes"] for cell in cells if cell["present"]] == [
        dict(zip(axes, ("8", "0.6"), strict=True))
    ]
    assert {"good", "bad", "none"} <= {cell["verdict"]["tone"] for cell in cells}
    for cell in cells:
        answer = call("forecast", files, flags=H100, changes=cell["changes"])
        if cell["verdict"]["tone"] == "none":
            assert answer["error"]["message"] == cell["verdict"]["words"]
        else:
            assert answer["forecast"]["verdict"]["words"] == cell["verdict"]["words"]
            assert answer["forecast"]["json"]["safe"] == (cell["verdict"]["tone"] == "good")
        assert bool(cell["time"]) == (cell["verdict"]["tone"] in ("good", "warn"))


def test_the_cost_is_the_gpus_hours_at_their_price(call, example):
    forecast = call("forecast", example("train.sh"), flags=H100, price="$2.50", steps="300")["forecast"]
    dollars = 300 * forecast["json"]["time"]["step_s"] / 3600 * 8 * 2.5
    figure = next(fact["figure"] for fact in forecast["facts"] if fact["title"] == "Cost of 300 steps")
    assert float(figure.strip("$").replace(",", "")) == pytest.approx(dollars, rel=0.05)


def test_a_crash_has_the_diagnosis_and_plan_of_diagnose(call, example, shown):
    files = example("crash.log")
    expected = shown("vrambench diagnose crash.log", files)
    diagnosis = call("forecast", files)["diagnosis"]
    assert all(diagnosis[key] == expected[key] for key in ("outcome", "kind", "stage", "evidence", "advice"))
    assert call("plan", files)["plan"]["json"]["options"] == expected["plan"]["options"]


def test_a_few_lines_of_a_crash_are_diagnosed_and_the_script_is_asked_for(call, example, shown):
    line = (
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. "
        "GPU 0 has a total capacity of 79.15 GiB of which 1.00 GiB is free.\n"
    )
    answer = call("forecast", {"pasted.txt": line})
    assert (answer["diagnosis"]["outcome"], answer["error"]["missing"]) == ("memory_failure", ["script"])
    both = call("forecast", {"pasted.txt": line} | example("train.sh"), script="train.sh")["forecast"]
    assert both["json"]["job"]["device"]["name"].endswith("80GB")
    assert not both["json"]["safe"]
    same = shown(both["command"], {"pasted.txt": line} | example("train.sh"))["plan"]["forecast"]
    assert same["stages"] == both["json"]["stages"]


def test_lengths_come_from_a_dropped_table(call, example):
    stream = io.BytesIO()
    pq.write_table(pa.table({"prompt_length": [10, 30], "response_length": [100, 300]}), stream)
    files = example("train.sh") | {"lengths.parquet": stream.getvalue()}
    lengths = call("forecast", files, lengths="lengths.parquet")["forecast"]["json"]["job"]["lengths"]
    assert lengths["profile"]["mean_prompt"] == 20


def test_a_healthy_log_is_never_given_a_card_and_then_stands_beside_its_forecast(call, healthy_log):
    files = {"run.log.gz": gzip.compress(healthy_log.encode("utf-16"))}
    assert call("forecast", files)["error"]["missing"] == ["gpu"]
    rows = call("forecast", files, flags=H100)["forecast"]["measured"]
    assert [(row[0], row[2]) for row in rows[::2]] == [
        ("max_memory_allocated, GiB", "19.5"),
        ("A step", "31 s"),
    ]
    assert not call("forecast", files, flags=H100, changes={"gpus": "4"})["forecast"]["measured"]


def test_a_script_without_a_card_gets_the_last_one_and_says_so(call, example):
    forecast = call("forecast", example("train.sh"), card="H200")["forecast"]
    assert forecast["card_assumed"] and "--gpu H200" in forecast["command"]
    assert {"MODEL_PATH", "OFFLOAD"} <= set(forecast["variables"])


def test_what_is_missing_is_named(call):
    files = {"a.sh": "python -m verl.trainer.main_ppo actor_rollout_ref.model.path=$(cat $WHICH) a.b=1"}
    assert "model" in call("forecast", files)["error"]["missing"]
    files = {"a.sh": "python -m verl.trainer.main_ppo actor_rollout_ref.model.path=$MODEL"}
    assert call("forecast", files)["error"]["variables"] == ["MODEL"]
    assert "forecast" in call("forecast", files, env={"MODEL": "Qwen/Qwen2.5-7B"})


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("just some words", H100),
        ("#!/bin/bash\nif then fi (", H100),
        ("#!/bin/bash\n" + "# padding\n" * 110_000, H100),
        ("model_name_or_path: Qwen/Qwen2.5-7B\nnum_generations: many", H100),
        ("model_name_or_path: Qwen/Qwen2.5-7B\nnum_generations: 8", {"gpu": "H1000"}),
        ("model_name_or_path: Qwen/Qwen2.5-7B\nnum_generations: 8", H100 | {"gpus": "0"}),
    ],
    ids=["prose", "syntax", "size", "value", "card", "count"],
)
def test_bad_input_has_the_command_lines_message(text, flags, call, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job").write_text(text)
    message = call("forecast", {"job": text}, flags=flags)["error"]["message"]
    assert cli("predict", "job", *(f"--{name}={value}" for name, value in flags.items())).err == (
        f"error: {message}\n"
    )


def test_a_file_is_sent_once_and_asked_for_again_if_it_is_gone(answerer, make_request, example):
    whole = make_request("forecast", example("train.sh"), flags=H100)
    short = whole | {"files": [whole["files"][0] | {"data": None}]}
    assert json.loads(answerer.call(json.dumps(short))) == {"resend": True}
    assert answerer.call(json.dumps(whole)) == answerer.call(json.dumps(short))
    huge = short | {"files": [short["files"][0] | {"key": "other", "size": MAX_FILE_BYTES + 1}]}
    assert "train.sh is larger than 40 MB" in answerer.call(json.dumps(huge))


def test_files_are_told_apart(call, example, healthy_log):
    files = {
        "run.sh": "# train.sh\n. $ROOT/conf/env.sh\npython -m verl.trainer.main_ppo --config-name big",
        "env.sh": "N=8".encode("utf-16"),
        "big.yaml": "trainer: {nnodes: 2}",
        "config.json": '{"model_type": "llama", "hidden_size": 8}',
        "out.txt": healthy_log,
    } | example("train.sh")
    found = call("roles", files)["files"]
    assert [each["role"] for each in found] == ["job", "companion", "companion", "model", "log", "job"]
    assert found[1]["text"] == "N=8"


def test_the_studys_own_runs_are_near_its_jobs(call):
    runs = call("near", flags={"config": "c2"})["runs"]
    job = call("forecast", flags={"config": "c2"})["forecast"]["json"]["job"]
    nearest = next(run for run in runs if run["source"] == "RLVRAMBench")
    assert (nearest["model"], nearest["gpus"]) == (job["model"]["name"], job["gpus"])
    assert nearest["settings"]["rollout.utilization"] == job["rollout"]["utilization"]


WORDS = st.sampled_from(
    ["", "0", "1", "-1", "0.5", "nan", "inf", "1e400", "true", "999999999", "'", "a=b", "٣"]
)
PATHS = st.sampled_from(["gpus", "rollout.utilization", "lengths.max_response", "trainer.micro_batch", "x"])


@settings(max_examples=60)
@given(
    st.fixed_dictionaries(
        {"want": st.sampled_from(["forecast", "share", "restore", "roles", "assumptions"])},
        optional={
            "changes": st.dictionaries(PATHS, WORDS, max_size=2),
            "flags": st.dictionaries(st.sampled_from(["gpus", "margin", "model", "run"]), WORDS, max_size=1),
            **dict.fromkeys(("overrides", "price", "steps", "link"), WORDS),
        },
    )
)
def test_no_request_finds_a_bug(call, example, request_fields):
    answer = call(files=example("grpo.yaml"), **request_fields)
    assert "bug" not in answer.get("error", {}).get("message", "")


@pytest.mark.parametrize(
    "text", ["", "[]", "{", '{"want": "all"}', '{"want": "plan", "files": 3}', "[" * 9999]
)
def test_a_malformed_request_is_an_error(text, answerer):
    assert "the request" in json.loads(answerer.call(text))["error"]["message"]
