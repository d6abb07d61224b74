import subprocess
import sys

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from vrambench.catalog.devices import resolve_device
from vrambench.catalog.models import resolve_model
from vrambench.catalog.study import study_job
from vrambench.catalog.workloads import resolve_workload
from vrambench.dataset.columns import SETTINGS, classify
from vrambench.dataset.load import load_dataset
from vrambench.dataset.run_table import read_run_table, with_versions
from vrambench.errors import InputError
from vrambench.files.tables import csv_text, read_table
from vrambench.frameworks.fields import explicit
from vrambench.spec import Schedule, Versions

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


@pytest.mark.parametrize(
    "name", ["Max Response Length", "MAXRESPONSELENGTH", "maxResponseLength", "data.max_response_length"]
)
def test_a_setting_is_read_in_any_spelling(read, name):
    assert read(**{name: "9000"}) == read(max_response_length="9000")


@pytest.mark.parametrize(
    ("name", "cell", "path", "value"),
    [
        ("actor_rollout_ref.rollout.n", "8", "rollout.samples", 8),
        ("tensor_model_parallel_size", "2", "rollout.tensor_parallel", 2),
        ("ref.log_prob_micro_batch_size_per_gpu", "2", "trainer.reference_micro_batch", 2),
        ("nnodes", "2", "nodes", 2),
        ("gradient_checkpointing", "no", "trainer.gradient_checkpointing", False),
        ("actor_rollout_ref.model.use_remove_padding", "FALSE", "trainer.remove_padding", False),
        ("max_num_batched_tokens", "32,768", "rollout.max_batched_tokens", 32768),
        ("actor.model_dtype", "bf16", "trainer.master_dtype", "bf16"),
        ("strategy", "fsdp2", "trainer.strategy", "fsdp2"),
        ("ppo_mini_batch_size", "16.0", "trainer.mini_batch_size", 16),
    ],
)
def test_verls_own_options_are_read(read, name, cell, path, value):
    reading = read(**{name: cell})
    assert reading.job == read().job.changed({path: value})
    assert not reading.unmodelled and path not in reading.assumed


@pytest.mark.parametrize(
    "more", [{}, {"algorithm": "PPO"}, {"forced_response_length": "512", "test_freq": "5"}]
)
def test_an_option_at_the_launchers_value_changes_nothing(read, more):
    assert explicit(read(use_fused_kernels="False", **more).job) == explicit(read(**more).job)


def test_without_a_kl_term_there_is_no_reference(read):
    reading = read(use_kl_loss="False")
    assert not reading.job.trainer.reference and "trainer.reference" not in reading.assumed


def test_dynamic_batching_reaches_every_pass(read):
    reading = read(use_dynamic_bsz="True", ppo_max_token_len_per_gpu="30000")
    trainer = reading.job.trainer
    assert (trainer.token_budget, trainer.logprob_token_budget, reading.refusals) == (30000, 30000, ())


@given(st.sampled_from([name for name in SETTINGS if len(name) > 8]), st.data())
def test_a_setting_with_a_letter_wrong_is_refused_by_name(read, setting, data):
    at = data.draw(st.integers(0, len(setting) - 1))
    typo = (setting[:at] + data.draw(st.sampled_from(["", "x", setting[at] * 2])) + setting[at + 1 :]).strip(
        "_"
    )
    assume(not classify((typo,)).settings and "__" not in typo)
    with pytest.raises(InputError, match=f"line 2: the column {typo} is not a setting. Did you mean"):
        read(**{typo: "1"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_response_len": "9000"}, "Did you mean max_response_length"),
        ({"response_length": "270"}, "Did you mean max_response_length"),
        ({"data.max_respnse_length": "9000"}, "Did you mean max_response_length"),
        ({"max_response_length": "1", "max_response_length.1": "9000"}, "max_response_length_1"),
        ({"gpu_memory_utilization": "0.9"}, "'0.60' but gpu_memory_utilization is '0.9'"),
        ({"ppo_micro_batch_size_per_gpu": "32"}, "they are one setting"),
        ({"reference_policy": "True", "use_kl_loss": "False"}, "reference_policy contradicts"),
        ({"n_gpus_per_node": "2", "nnodes": "2"}, "not nodes times gpus_per_node"),
        ({"gradient_checkpointing": "often"}, "must be True or False"),
    ],
)
def test_an_ambiguous_column_is_refused(read, changes, message):
    with pytest.raises(InputError, match=f"runs.csv, line 2: .*{message}"):
        read(**changes)


def test_two_columns_for_one_setting_may_agree_or_be_blank(read):
    assert read(gpu_memory_utilization="60%", gpus="", max_response_len="") == read()
    assert read(gpu_count="", gpus="2") == read(gpu_count="", n_gpus_per_node="2") == read()


@pytest.mark.parametrize(
    "name", ["offload_ratio", "reward_model.enable", "seq_len", "batch_size", "tp", "dtype"]
)
def test_an_unknown_setting_about_memory_is_never_safe(cli, table, name):
    path = table(**{name: "4"})
    result = cli("predict", "--table", path, "--json", "--check")
    assert result.code == 1 and name.replace(".", "_") in result.json["unmodelled"][0]
    with pytest.raises(InputError, match="needs its whole job"):
        load_dataset(table(state="within_margin", **{name: "4"}))


def test_any_other_column_is_named_and_changes_nothing(read):
    others = ("owner", "actor_rollout_ref.actor.optim.lr", "response_length/mean", "note_batch", "kl_loss")
    reading = read(**dict.fromkeys(others, "1"))
    assert (reading.job, reading.unmodelled) == (read().job, ())
    assert "owner" in reading.assumed["columns"] and "note_batch" in reading.assumed["columns"]


def test_the_longest_response_is_an_outcome_and_is_named_where_it_could_pass_for_the_cap(read):
    assert "max_response_tokens" in read(max_response_tokens="900").assumed["columns"]
    assert read(max_response_length="2048", max_response_tokens="900") == read(max_response_length="2048")


def test_measured_runs_that_differ_in_an_option_are_not_pooled(tmp_path):
    rows = [
        ROW | {"run_id": name, "state": "within_margin", "remove_padding": name} for name in ("yes", "no")
    ]
    (tmp_path / "runs.csv").write_text(csv_text(rows[0], rows))
    assert len(load_dataset(tmp_path / "runs.csv").configurations) == 2


def test_every_column_of_the_studys_tables_is_known(shared):
    for path in (
        *shared.glob("rlvrambench/panels/*.csv"),
        shared / "rlvrambench/benchmark/configurations.csv",
    ):
        kinds = classify(read_table(path, SETTINGS).columns)
        assert not (kinds.options or kinds.near_misses or kinds.unmodelled or kinds.unread), path.name


@pytest.mark.parametrize("more", [{}, {"strategy": "fsdp2"}])
def test_a_row_at_which_verl_stops_is_not_safe(cli, table, more):
    result = cli("predict", "--table", table(actor_micro_batch="3", **more), "--json", "--check")
    assert result.code == 1 and result.json["refusals"]
    assert cli("predict", "--table", table(**more), "--check").code == 0


def test_no_row_that_ran_is_refused(shared):
    paths = (*shared.glob("rlvrambench/panels/*.csv"), shared / "rlvrambench-more/mi250x_7b.csv")
    rows = with_versions((row for path in paths for row in read_run_table(path)), Versions())
    assert {sentence for _, reading in rows for sentence in reading.refusals} == set()


def test_hundreds_of_doubtful_columns_are_refused(read):
    with pytest.raises(InputError, match=r"runs\.csv: more than 256 columns"):
        read(**{f"offload_layer_{number}": "1" for number in range(300)})
