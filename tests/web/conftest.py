import base64
import hashlib
import json
from pathlib import Path

import pytest

from vrambench.web.benchmark import measured_runs
from vrambench.web.calls import Answerer

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def request_of(want, files, **more):
    """The first of `files`, which are text or bytes by name, is the source."""
    contents = {name: each.encode() if isinstance(each, str) else each for name, each in files.items()}
    listed = [
        {
            "name": name,
            "key": hashlib.sha256(data).hexdigest(),
            "size": len(data),
            "data": base64.b64encode(data).decode(),
        }
        for name, data in contents.items()
    ]
    return {"want": want, "files": listed, "source": next(iter(files), None)} | more


@pytest.fixture(scope="session")
def make_request():
    return request_of


@pytest.fixture(scope="session")
def example():
    return lambda name: {name: (EXAMPLES / name).read_text()}


@pytest.fixture
def answerer(tmp_path_factory):
    return Answerer(str(tmp_path_factory.mktemp("uploads")), measured_runs)


@pytest.fixture
def call(answerer):
    """The page's call, in this process: `call("forecast", {"train.sh": text}, flags={...})`."""
    return lambda want, files={}, **more: json.loads(
        answerer.call(json.dumps(request_of(want, files, **more)))
    )


@pytest.fixture(scope="session")
def healthy_log():
    """Made up, in the form of verl's."""
    command = (
        "+ python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo data.train_batch_size=64 "
        "actor_rollout_ref.model.path=Qwen/Qwen2.5-1.5B-Instruct data.max_response_length=1024 "
        "actor_rollout_ref.actor.ppo_mini_batch_size=64 actor_rollout_ref.rollout.name=vllm "
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4 actor_rollout_ref.rollout.n=4 "
        "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=4 trainer.n_gpus_per_node=2\n"
    )
    step = (
        "(TaskRunner pid=7) step:{} - perf/max_memory_allocated_gb:19.5 - perf/max_memory_reserved_gb:23.25"
        " - prompt_length/mean:100.0 - prompt_length/max:200.0"
        " - response_length/mean:300.0 - response_length/max:900.0 - timing_s/step:31.0\n"
    )
    return command + "".join(map(step.format, range(1, 4)))
