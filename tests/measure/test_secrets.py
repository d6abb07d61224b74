"""What stored commands and logs leave out, and what they keep."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vrambench.measure.secrets import HIDDEN, LogFilter, hide_in_command, script_variables

VALUE = "opensesame-77"
LOG = """\
step:1 - training/global_step:1 - response_length/mean:212.5 - perf/ms_per_token:0.123456789
{'prompt_key': 'question', 'reward_fn_key': 'data_source', 'eos_token': '<|im_end|>', 'hub_token': None}
  File "/home/me/venv/lib/verl/workers/actor.py", line 3, in update_actor
Missing key: lm_head.weight of Qwen/Qwen2.5-7B, in task-0123456789abcdefghijklmn
torch.OutOfMemoryError: CUDA out of memory. Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True
"""


@given(
    st.from_regex(r"[A-Z]{2,9}_[A-Z]{2,4}Q", fullmatch=True),
    st.text("qxzQXZ0189-+/ \"'\\é", min_size=8, max_size=40).map("zq{}zq".format),
    st.sampled_from([str, repr, json.dumps]),
)
def test_any_variable_s_value_is_hidden_whatever_its_name(name, value, spelling):
    assert "zq" not in LogFilter({name: value}, ["train"])(f"saw {spelling(value)} here\n")


def test_a_short_value_is_hidden_beside_its_name():
    clean = LogFilter({"PIN": "4711", "VLLM_USE_V1": "1"}, ["train"])
    assert clean("PIN=4711 {'PIN': '4711'} VLLM_USE_V1=1 4711 MiB") == (
        f"PIN={HIDDEN} {{'PIN': '{HIDDEN}'}} VLLM_USE_V1=1 4711 MiB"
    )


def test_what_a_diagnosis_needs_stays():
    variables = {"MODE": "training", "KIND": "response", "MODEL": "Qwen/Qwen2.5-7B", "HOME": "/home/me"}
    variables |= {"VIRTUAL_ENV": "/home/me/venv", "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    command = ["model.path=Qwen/Qwen2.5-7B", "data.prompt_key=question", "--eos_token", "<|im_end|>"]
    assert LogFilter(variables, command)(LOG) == LOG
    assert hide_in_command(command, variables) == tuple(command)


@pytest.mark.parametrize(
    "words",
    [
        ["--wandb-key", VALUE],
        [f"--hf_auth={VALUE}"],
        [f"+reward.kwargs.openai_key='{VALUE}'"],
        [f"+reward.kwargs={{url:x,apiKey:{VALUE}}}"],
        [json.dumps({"hub_token": VALUE})],
        [f"+ray_kwargs.ray_init.runtime_env.env_vars.JUDGE={VALUE}"],
        [f"+ray_kwargs.ray_init.runtime_env.env_vars={{JUDGE:{VALUE}}}"],
        ["env", f"JUDGE={VALUE}", "python"],
        ["bash", "-c", f"JUDGE={VALUE} python train.py"],
        ["bash", "-c", f"python train.py --password {VALUE}"],
        [f"url=https://judge.example/v1?key={VALUE}&n=1"],
    ],
)
def test_a_secret_option_is_hidden_in_the_command_and_the_log(words):
    assert VALUE not in " ".join(hide_in_command(words, {})) + LogFilter({}, words)(f"using {VALUE}.")


def test_a_token_is_known_by_its_form():
    token = "0123456789abcdef" * 2
    assert hide_in_command([f"judge={token}", "--token", "abc"], {"JUDGE": token}) == (
        f"judge={HIDDEN}",
        "--token",
        HIDDEN,
    )
    assert LogFilter({}, [])(f"as sk-{token}, https://{token}@host") == f"as {HIDDEN}, https://{HIDDEN}@host"


def test_a_script_that_is_run_as_a_command_gives_its_exports(tmp_path):
    (script := tmp_path / "train.sh").write_text(f'export A=1 JUDGE="{VALUE}" B=$A\nwandb_key=abcdefghi\n')
    assert script_variables(["bash", str(script)]) == {"A": "1", "JUDGE": VALUE, "wandb_key": "abcdefghi"}


def test_a_traced_export_is_hidden_from_then_on():
    clean = LogFilter({}, ["bash", "train.sh"])
    assert VALUE not in clean(f"+ export JUDGE={VALUE}\n+ JUDGE={VALUE}\n") + clean(f"using {VALUE}\n")
