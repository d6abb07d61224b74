import json

import pytest
from hypothesis import given

from tests.jobs import jobs, level
from vrambench.errors import InputError
from vrambench.memory.validate import validate
from vrambench.spec import Critic, Job


@given(jobs())
def test_a_job_survives_json_with_its_id(job):
    again = Job.from_dict(json.loads(json.dumps(job.to_dict())))
    assert (again, again.id) == (job, job.id)


@given(jobs())
def test_the_id_follows_settings_and_not_names(job):
    assert job.changed({"model.name": "/home/me/model"}).id == job.id
    assert job.changed({"lengths.max_prompt": job.lengths.max_prompt + 1}).id != job.id


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"gpus": "two"}, "job.gpus should be"),
        ({"gpu": 2}, "Did you mean gpus"),
        ({"framework": 3}, "framework should be of type str"),
    ],
)
def test_a_damaged_job_names_the_field(edit, message):
    with pytest.raises(InputError, match=message):
        Job.from_dict(level().to_dict() | edit)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"rollout.utilization": 1.5}, "gpu_memory_utilization is 1.5"),
        ({"rollout.utilization": float("nan")}, "gpu_memory_utilization"),
        ({"rollout.tensor_parallel": 4}, "does not divide the number of GPUs, 2"),
        ({"gpus": 3, "rollout.tensor_parallel": 3}, "does not divide the 16 attention heads"),
        ({"trainer.sequence_parallel": 4}, "sequence parallelism 4"),
        ({"trainer.critic": Critic(micro_batch=0)}, "critic's micro-batch is 0"),
        ({"gpus": 0}, "number of GPUs is 0"),
        ({"gpus": 8, "nodes": 3}, "evenly over 3 nodes"),
        ({"gpus": 8, "trainer.shard_group_size": 3}, "shard group size 3"),
        ({"trainer.lora_rank": -1}, "LoRA rank is -1"),
        ({"already_used_mib": 50000}, "already be used"),
        ({"trainer": None, "rollout.colocated": False}, "nothing runs"),
    ],
)
def test_an_impossible_job_is_refused_with_the_reason(changes, reason):
    with pytest.raises(InputError, match=reason):
        validate(level(changes=changes))
