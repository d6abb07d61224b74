from dataclasses import is_dataclass, replace
from types import UnionType
from typing import Union, get_args, get_origin, get_type_hints

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.jobs import QWEN_3B, jobs, level
from vrambench.dataset.columns import classify
from vrambench.dataset.job_columns import PATHS, cells_of
from vrambench.dataset.load import load_dataset
from vrambench.dataset.run_table import read_run_table, with_versions
from vrambench.dataset.write import write_run_table
from vrambench.errors import InputError
from vrambench.files.tables import csv_text, snake_case
from vrambench.spec import Critic, Job, Versions

PUBLISHED = {
    "model_id": QWEN_3B,
    "workload": "gsm8k",
    "gpu": "H100",
    "gpus": "4",
    "actor_micro_batch": "8",
    "gpu_memory_utilization": "0.6",
}
AWKWARD = st.sampled_from(["", " a", "none", "-", "unset", "=1+1", "[x]", '"', "a,b;c", "0.10", "a\nb"])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "runs.csv"


@pytest.fixture
def read(path):
    def read(row):
        path.write_text(csv_text(row, [row]))
        return read_run_table(path)[0][1]

    return read


def values_of(kind):
    """Any value of a type, possible or not."""
    if is_dataclass(kind):
        return st.builds(kind, **{name: values_of(each) for name, each in get_type_hints(kind).items()})
    if get_origin(kind) in (Union, UnionType):
        return st.one_of(*map(values_of, get_args(kind)))
    if get_origin(kind) is tuple:
        return st.lists(values_of(get_args(kind)[0]), max_size=2).map(tuple)
    plain = {int: st.integers(0, 2**40), float: st.floats(0, 1e9), str: AWKWARD | st.text(max_size=4)}
    return plain[kind] if kind in plain else st.from_type(kind)


@settings(max_examples=25)
@given(st.lists(jobs() | values_of(Job), min_size=1, max_size=2))
def test_any_job_survives_a_table(path, written):
    write_run_table(written, path)
    readings = [reading for _, reading in read_run_table(path)]
    assert [reading.job for reading in readings] == written
    assert not any(reading.assumed or reading.unmodelled for reading in readings)


def test_each_field_has_a_column_of_its_own():
    header = tuple(map(snake_case, cells_of(level())))
    assert classify(header).fields == {each: (at,) for at, each in enumerate(PATHS)}


def test_measured_runs_survive_a_table(path):
    runs = load_dataset().runs[::40]
    write_run_table(runs, path)
    back = {run.run_id: replace(run, panel="", details={}) for run in load_dataset(path).runs}
    assert back == {run.run_id: replace(run, panel="", details={}) for run in runs}


def test_a_field_changes_a_row_of_the_published_layout(read):
    own = {"job.trainer.critic.lora_rank": "8", "sequence_parallel": "2", "rollout.bucket_mib": "512"}
    reading, plain = read(PUBLISHED | own | {"job.rollout.max_model_len": "unset"}), read(PUBLISHED)
    assert reading.job == plain.job.changed(
        {
            "trainer.critic": Critic(lora_rank=8),
            "trainer.sequence_parallel": 2,
            "rollout.bucket_mib": 512,
            "rollout.max_model_len": None,
        }
    )
    assert "rollout.bucket_mib" in plain.assumed.keys() - reading.assumed.keys()


def test_a_blank_in_a_whole_job_is_named_whatever_the_order_of_columns(read):
    cells = cells_of(level()) | {"job.trainer.batch_size": ""}
    reading = read(dict(reversed(cells.items())))
    assert reading.assumed == {
        "trainer.batch_size": "The table gives no job.trainer.batch_size; 1 is assumed."
    }


def test_a_row_of_another_framework_keeps_its_versions(path):
    job = level(changes={"framework": "trl", "versions": Versions(trl="0.29.0")})
    write_run_table([job], path)
    versions = with_versions(read_run_table(path), Versions(vllm="0.11.0"))[0][1].job.versions
    assert versions == Versions(trl="0.29.0", vllm="0.11.0")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"job.gpus": "two"}, "line 2: job.gpus is 'two'"),
        ({"job.gpus": ""}, "lacks the field 'gpus'"),
        ({"job.trainer.micro_batch": "n/a"}, "job.trainer.micro_batch is blank"),
        ({"job.rollout.dtype": "int4"}, "job.rollout.dtype is 'int4'; it must be one of"),
        ({"job.rollout.graph_sizes": "1 2"}, "it must be JSON"),
        ({"job.trainer": "False"}, "is set, but job.trainer is False"),
        ({"job.trainer.micro_bach": "2"}, "Did you mean job.trainer.micro_batch"),
        ({"actor_micro_batch": "2"}, "actor_micro_batch would be lost"),
    ],
)
def test_a_bad_cell_is_named(read, changes, message):
    with pytest.raises(InputError, match=message):
        read(cells_of(level()) | changes)
