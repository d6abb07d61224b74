import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vrambench.catalog.devices import resolve_device
from vrambench.catalog.models import resolve_model
from vrambench.catalog.study import study_job
from vrambench.catalog.workloads import resolve_workload
from vrambench.dataset.load import load_dataset
from vrambench.dataset.run_table import read_run_table
from vrambench.errors import InputError
from vrambench.files.tables import csv_text
from vrambench.spec import Schedule

MODEL = "Qwen/Qwen2.5-3B-Instruct"
ROW = {
    "run_id": "r1",
    "model_id": MODEL,
    "workload": "gsm8k",
    "accelerator": "NVIDIA A100-SXM4-40GB",
    "gpu_count": "2",
    "actor_micro_batch": "8",
    "vllm_gpu_memory_utilization": "0.60",
    "total_training_steps": "1",
    "verl_version": "0.10.0.dev0",
    "vllm_version": "0.18.0",
}


@pytest.fixture
def table(tmp_path):
    def write(**changes):
        row = ROW | changes
        (tmp_path / "runs.csv").write_text(csv_text(row, [row]))
        return tmp_path / "runs.csv"

    return write


@pytest.fixture
def read(table):
    return lambda **changes: read_run_table(table(**changes))[0][1]


def test_what_a_table_lacks_is_the_launchers_and_is_marked(read):
    reading = read(reference_policy="")
    device = resolve_device("A100-40GB")[0]
    assert reading.job == study_job("c2", resolve_model(MODEL)[0], device, 2, resolve_workload("gsm8k"))
    assert {"trainer.reference", "trainer.lora_rank", "trainer.strategy"} <= reading.assumed.keys()
    assert "trainer.micro_batch" not in reading.assumed
    assert "trainer.reference" not in read(reference_policy="True").assumed


OUTCOMES = ["state", "observed_peak_mib", "mean_response_tokens", "panel", "configuration_level", "critic"]


@given(st.dictionaries(st.sampled_from(OUTCOMES), st.sampled_from(["", "decision", "40000", "c5", "full"])))
def test_no_outcome_or_label_reaches_a_job(read, outcomes):
    assert read(**outcomes) == read()


def test_the_tables_capacity_and_limit_win(read):
    job = read(device_capacity_mib="40,000", margin_limit_mib="39000").job
    assert (job.device.capacity_mib, job.limit_mib) == (40000, 39000)
    assert read(accelerator="Future X9", device_capacity_mib="200000").job.device.capacity_mib == 200000


def test_an_unknown_workload_keeps_its_caps(read):
    reading = read(workload="chess", max_prompt_length="300", max_response_length="700")
    assert (reading.job.lengths.workload, reading.job.lengths.profile) == ("chess", None)
    assert reading.job.rollout.max_model_len == 1000
    assert "chess" in reading.assumed["lengths.workload"]


def test_ppo_has_a_fully_trained_critic(read):
    trainer = read(algorithm="PPO.", parameter_offload="True").job.trainer
    assert (trainer.critic.lora_rank, trainer.critic.micro_batch, trainer.critic.param_offload) == (
        0,
        8,
        True,
    )
    assert read(algorithm="REINFORCE++").job.trainer.critic is None
    assert "unknown" in read(algorithm="VAPO").assumed["trainer.algorithm"]


def test_schedule_and_forced_length(read):
    assert read(test_freq="20", save_freq="").job.schedule == Schedule(1, validation=True)
    assert read(val_before_train="False", save_freq="25").job.schedule == Schedule(1, checkpoint=True)
    assert read(forced_response_length="512").job.lengths.forced_response == 512
    assert read(adaptation="full").job.trainer.lora_rank == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gpu_count": "0"}, "gpu_count is '0'"),
        ({"actor_micro_batch": ""}, "actor_micro_batch is blank"),
        ({"vllm_gpu_memory_utilization": "1.5"}, "at most 1"),
        ({"accelerator": "A1000000"}, "unknown GPU"),
        ({"accelerator": ""}, "accelerator is blank"),
        ({"adaptation": "full", "lora_rank": "64"}, "rank 0"),
        ({"margin_limit_mib": "50000"}, "above the capacity"),
        ({"workload": "chess"}, "max_prompt_length is blank"),
    ],
)
def test_a_bad_row_is_named(read, changes, message):
    with pytest.raises(InputError, match=f"runs.csv, line 2: .*{message}"):
        read(**changes)


def test_pandas_stays_out(table):
    code = "import sys; from vrambench.dataset.run_table import read_run_table as r; r(sys.argv[1]); "
    code += "sys.exit('pandas' in sys.modules or 'pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, table()], check=False).returncode == 0


def test_the_panels_give_the_jobs_of_the_release(shared):
    runs = {run.run_id: run for run in load_dataset().runs}
    rows = [row for path in (shared / "rlvrambench/panels").glob("*.csv") for row in read_run_table(path)]
    assert len(rows) == 832
    for run_id, reading in rows:
        # Only the import knows that the decision runs validated and saved: no settings column says so.
        both = runs[run_id].panel == "decision"
        assert runs[run_id].job == reading.job.changed(
            {"schedule.validation": both, "schedule.checkpoint": both}
        )
