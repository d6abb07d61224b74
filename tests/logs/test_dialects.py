"""The steps of EasyR1, OpenRLHF and slime, and the arguments that OpenRLHF prints."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import vrambench
from vrambench.frameworks.lengths.history import StepLengths, from_log
from vrambench.frameworks.openrlhf.printed import read_log
from vrambench.logs.run import scan_log

METRICS = {
    "actor": {"entropy_loss": 0.5},
    "prompt_length": {"clip_ratio": 0.0, "max": 210.0, "mean": 100.25, "min": 40.0},
    "response_length": {"clip_ratio": 0.02, "max": 900.0, "mean": 300.5, "min": 12.0},
    "val_response_length": {"clip_ratio": 0.5, "max": 999.0, "mean": 777.0, "min": 1.0},
}
CONSOLE = "".join(
    f"\x1b[36m(Runner pid=7)\x1b[0m {line}\n" for line in ["Step 3", *yaml.dump(METRICS).split("\n")]
)
OPENRLHF = (
    "(PPOTrainer pid=3) Global step 3: {'reward': 0.1, 'response_length': 300.5, 'total_length': 400.75}\n"
)
SLIME = """\
(RolloutManager pid=1) perf 2: {'rollout/response_len/mean': 300.5, 'rollout/response_len/max': 900}
(MegatronTrainRayActor pid=2) rollout 2: {'rollout/response_lengths': 300.5, 'rollout/total_lengths': 400.75}
"""
LOGS = {
    CONSOLE: StepLengths(3, 300.5, 900, 100.25, 210),
    json.dumps({"step": 3, **METRICS}): StepLengths(3, 300.5, 900, 100.25, 210),
    OPENRLHF: StepLengths(3, 300.5, None, 100.25),
    SLIME: StepLengths(3, 300.5, 900, 100.25),
    SLIME.replace("mean': 300.5", "mean': 200.0"): StepLengths(3, 300.5, None, 100.25),  # tools' tokens
}


@given(st.sampled_from(list(LOGS)), st.integers(1, 400), st.sampled_from(["\n", "\r\n"]))
def test_a_step_is_read_once_however_the_log_is_cut(log, size, ending):
    text = (log + "\nlater\n").replace("\n", ending).encode()
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    assert from_log(pieces).steps == (LOGS[log],)
    run = scan_log(pieces, "log")
    assert (run.step_count, run.lengths["response_mean"]) == (1, 300.5)


FLAT = "Namespace(ref_num_nodes=1, pretrain={!r}, vllm_num_engines=2, micro_train_batch_size=3)"
NESTED = (
    "namespace(ref=namespace(num_nodes=1), actor=namespace(model_name_or_path={!r}), "
    "vllm=namespace(num_engines=2), ds=namespace(adam_offload=False), train=namespace(micro_batch_size=3))"
)


@pytest.mark.parametrize("printed", [FLAT, NESTED])
def test_openrlhfs_log_is_a_job(printed, tmp_path):
    log = tmp_path / "train.log"
    log.write_text(f"Started a local Ray instance.\n{printed.format('Qwen/Qwen2.5-1.5B')}\n{OPENRLHF}")
    job = vrambench.predict(log, gpu="H100").job
    assert (job.framework, job.model.name, job.trainer.micro_batch) == ("openrlhf", "Qwen/Qwen2.5-1.5B", 3)
    assert job.lengths.profile.mean_response == 300.5


@given(st.text("abc=(),'[]{}*1. ", max_size=20))
def test_a_damaged_line_is_no_crash(damage):
    source = read_log(f"Namespace(ref_num_nodes={damage})", "log")
    assert source is None or source.framework == "openrlhf"
