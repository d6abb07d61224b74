"""A link restores the job, has nothing of the user's own, and never makes a job look safer."""

import base64
import json
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vrambench.catalog import registry
from vrambench.frameworks.base import frameworks
from vrambench.web.site import page_files

H100 = {"gpu": "H100-80GB"}
TONES = ["good", "warn", "bad"]


def opened(call, link):
    restored = call("restore", link=link)
    files = {"shared-job.json": restored["text"]}
    return call("forecast", files, worst_case=restored["worst_case"])["forecast"]


def round_trip(call, files, **request):
    link = call("share", files, **request)["link"]
    text = zlib.decompress(base64.urlsafe_b64decode(link[2:] + "==")).decode()
    return call("forecast", files, **request)["forecast"], opened(call, link), text


@pytest.mark.parametrize("framework", [each.name for each in frameworks()])
def test_it_restores_a_job_of_each_framework(framework, call):
    flags = H100 | {"framework": framework, "model": "Qwen/Qwen2.5-3B-Instruct", "host_memory": "900GB"}
    starter = json.loads(page_files()["catalog.json"]())["starters"].get(framework, "")
    before, after, _ = round_trip(
        call, {}, flags=flags, overrides=starter, changes={"lengths.max_response": "768"}
    )
    for key in ("stages", "verdict", "time", "host_mib"):
        assert (before | before["json"])[key] == (after | after["json"])[key]


def test_it_has_no_path_value_or_comment(call, example):
    script = example("train.sh")["train.sh"].replace(
        "python3 -m verl.trainer.main_ppo",
        "# SECRET comment\nexport HF_TOKEN=hf_SECRET VLLM_ATTENTION_BACKEND=SECRET\n"
        "source /home/SECRET/env.sh\n"
        "python3 -m verl.trainer.main_ppo +actor_rollout_ref.rollout.engine_kwargs.vllm.plugin=/SECRET/x "
        "+actor_rollout_ref.model.override_config.token=SECRET actor_rollout_ref.rollout.load_format=/SECRET",
    )
    shape = registry.entries()["Qwen/Qwen2.5-7B"] | {"num_hidden_layers": 20}
    files = {"SECRET.sh": script, "SECRET.json": json.dumps(shape)}
    flags = {"model": "SECRET.json", "gpu": "SECRET", "gpu_memory": "90GB", "verl_version": "0.9.1+SECRET"}
    before, after, text = round_trip(
        call, files, flags=flags, env={"DATA_DIR": "/SECRET"}, allow_unmodelled=True
    )
    assert "secret" not in text.lower()
    assert before["json"]["safe"] and not after["json"]["safe"]
    assert after["json"]["peak_mib"] == before["json"]["peak_mib"]
    assert len(after["json"]["unmodelled"]) == len(before["json"]["unmodelled"]) > 1


def test_a_refusal_that_no_setting_of_the_job_shows_is_kept(call, example):
    before, after, _ = round_trip(
        call,
        example("train.sh"),
        flags=H100,
        overrides="actor_rollout_ref.actor.ppo_micro_batch_size=8 "
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1 "
        "actor_rollout_ref.actor.use_dynamic_bsz=False",
    )
    assert before["verdict"] == after["verdict"] == {"words": "Will not run as written", "tone": "bad"}


def test_a_job_that_crashed_stays_unsafe_though_it_is_forecast_to_fit(call, example):
    log = example("crash.log")["crash.log"].replace(
        "micro_batch_size_per_gpu=32", "micro_batch_size_per_gpu=1"
    )
    before, after, _ = round_trip(call, {"crash.log": log})
    assert before["json"]["state"] == "within_margin"
    assert not after["json"]["safe"]
    again = round_trip(call, {"job.json": json.dumps(after["json"]["job"])})[1]
    assert not again["json"]["safe"]


@settings(max_examples=15)
@given(
    name=st.sampled_from(["train.sh", "too_big.sh", "grpo.yaml", "crash.log"]),
    gpu=st.sampled_from(["H100-80GB", "A100-40GB", "H200"]),
    changes=st.fixed_dictionaries(
        {},
        optional={
            "rollout.utilization": st.sampled_from(["0.2", "0.75", "0.95"]),
            "lengths.max_response": st.sampled_from(["512", "16384"]),
            "trainer.lora_rank": st.sampled_from(["0", "16"]),
            "trainer.batch_size": st.sampled_from(["3", "512"]),
        },
    ),
    worst_case=st.booleans(),
)
def test_it_is_never_safer(call, example, name, gpu, changes, worst_case):
    request = {"flags": {"gpu": gpu}, "changes": changes, "worst_case": worst_case}
    if "error" not in call("forecast", example(name), **request):
        before, after, _ = round_trip(call, example(name), **request)
        assert TONES.index(after["verdict"]["tone"]) >= TONES.index(before["verdict"]["tone"])
        assert after["json"]["peak_mib"] >= before["json"]["peak_mib"]


def packed(data):
    return "1." + base64.urlsafe_b64encode(zlib.compress(data)).decode()


@pytest.mark.parametrize(
    "link",
    ["", "2.abc", "1.", "1.é", packed(b"{}")[:-4], packed(b"[]"), packed(b"{}"), packed(b" " * 10**7)],
    ids=range(8),
)
def test_a_damaged_link_is_refused(link, call):
    assert "link" in call("restore", link=link)["error"]["message"]
