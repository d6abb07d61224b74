"""What holds of every job's time, and what a plan must not get for nothing."""

import math
from dataclasses import replace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import vrambench
from tests.jobs import QWEN_7B, jobs, level
from vrambench.catalog.devices import DEVICES, NAMES, resolve_device, speed_of
from vrambench.catalog.models import resolve_model
from vrambench.files.schema import check
from vrambench.memory.constants import shipped
from vrambench.report.times import starvation, time_sentences
from vrambench.spec import Critic, Device, Job, Lengths, Profile, Reading, Stage, Versions
from vrambench.spec.forecast import duration
from vrambench.spec.job import Resident, RolePool, Rollout
from vrambench.spec.parallel import Megatron
from vrambench.timing import cache_mib_of, step_time
from vrambench.timing.forecast import forecast_reading
from vrambench.timing.lengths import step_lengths


def grpo(model="Qwen/Qwen3-8B", gpus=8, **changes):
    own = {
        "versions": Versions("0.9.1", vllm="0.24.0"),
        "nodes": max(1, gpus // 8),
        "lengths": Lengths(1024, 8192, profile=Profile(200, 2500)),
        "schedule.steps": None,
        "rollout": Rollout(samples=8, utilization=0.8, tensor_parallel=2, max_model_len=9216),
        "trainer.batch_size": 256,
        "trainer.mini_batch_size": 64,
        "trainer.lora_rank": 0,
        "trainer.token_budget": 16384,
        "trainer.logprob_micro_batch": None,
        "trainer.reference_micro_batch": None,
    }
    job = level(model=model, gpus=gpus, gpu="H100-80GB", changes=own)
    return job.changed({path.replace("__", "."): value for path, value in changes.items()})


def seconds(job, cache_mib=40_000):
    return step_time(job, cache_mib=cache_mib).step_s


@given(jobs())
def test_every_job_has_a_time_whose_stages_add_up(job):
    result = forecast_reading(Reading(job))
    time = result.time
    check(result.to_dict()["time"], "time", "the time")
    assert 0 < time.interval_s[0] < time.step_s < time.interval_s[1] < math.inf
    assert sum(time.stages.values()) == pytest.approx(time.step_s)
    assert min(time.stages.values()) > 0
    assert step_time(job, shipped(), cache_mib_of(result)).step_s == step_time(job).step_s == time.step_s


_SAVINGS = [
    ("trainer.param_offload", False, True),
    ("trainer.optimizer_offload", False, True),
    ("trainer.activation_offload", False, True),
    ("trainer.gradient_checkpointing", False, True),
    ("trainer.reshard_after_forward", False, True),
    ("trainer.fused_head", False, True),
    ("trainer.chunked_entropy", False, True),
    ("trainer.micro_batch", 8, 1),
    ("trainer.logprob_micro_batch", 8, 2),
    ("trainer.token_budget", 32768, 8192),
    ("rollout.enforce_eager", False, True),
    ("rollout.sleep", False, True),
    ("rollout.max_num_seqs", 256, 8),
    ("rollout.max_batched_tokens", 8192, 512),
]


@given(jobs())
def test_saving_memory_never_saves_time(job):
    assume(job.trainer)
    job = job.changed({"trainer.activation_offload": False})  # with which checkpointing saves traffic
    for path, roomy, frugal in _SAVINGS:
        assert seconds(job.changed({path: frugal})) >= seconds(job.changed({path: roomy})) * (1 - 1e-9), path
    assert seconds(job, 200) >= seconds(job, 2000) >= seconds(job, math.inf)


@pytest.mark.parametrize(
    "changes",
    [
        *({path: frugal} for path, _, frugal in _SAVINGS[:3]),
        {"trainer.cpu_offload": True},
        {"trainer.token_budget": 9216},
        {"trainer.remove_padding": False},
        {"trainer.sequence_parallel": 2},
        {"trainer.sequence_parallel": 8},
        {"trainer.critic": Critic(token_budget=16384)},
        {"trainer.sleeps": True},
        {"rollout.offloads_optimizer": True},
        {"rollout.enforce_eager": True},
        {"rollout.max_num_seqs": 64},
        {"rollout.tensor_parallel": 8},
        {"rollout.pipeline_parallel": 4},
        {"rollout.sleep_level": 1},
        {"rollout.engine": "transformers"},
        {"device": DEVICES["H20"]},
        {"device": resolve_device("H100 PCIe")[0]},
        {"residents": (Resident("reward", resolve_model(QWEN_7B)[0], micro_batch=4),)},
        {"residents": (Resident("teacher", resolve_model(QWEN_7B)[0], serving=Rollout(pool_gpus=2)),)},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_it_costs_time(changes):
    assert seconds(grpo().changed(changes)) > 1.001 * seconds(grpo())


@pytest.mark.parametrize(
    "changes",
    [
        {"rollout.tensor_parallel": 16},
        {"trainer.sequence_parallel": 16},
        {"trainer.strategy": "megatron", "trainer.megatron": Megatron(tensor=8, pipeline=2)},
        {"trainer.strategy": "megatron", "trainer.megatron": Megatron(expert=8)},
    ],
)
def test_the_same_gpus_are_slower_on_more_nodes(changes):
    job = grpo("Qwen/Qwen3-30B-A3B", 16).changed(changes)
    assert seconds(replace(job, nodes=8)) > 1.02 * seconds(job)


def test_megatron_pays_for_each_way_of_cutting_a_dense_model():
    def with_dims(**dims):
        return grpo(trainer__strategy="megatron", trainer__megatron=Megatron(**dims))

    assert seconds(with_dims()) < seconds(with_dims(tensor=2)) < seconds(with_dims(tensor=8))
    assert seconds(with_dims()) < seconds(with_dims(pipeline=2)) < seconds(with_dims(pipeline=4))
    assert seconds(with_dims()) < seconds(with_dims(cpu_optimizer_share=1))
    assert seconds(with_dims()) < seconds(with_dims().changed({"trainer.sequence_parallel": 4}))


def test_more_gpus_are_faster_and_cost_more():
    times = [step_time(grpo(gpus=gpus, schedule__steps=100)) for gpus in (8, 32, 128, 512)]
    assert times == sorted(times, key=lambda time: -time.step_s) == sorted(times, key=lambda t: t.gpu_hours)
    assert times[0].gpu_hours == pytest.approx(times[0].step_s * 100 * 8 / 3600)
    assert times[0].tokens_per_gpu_s == pytest.approx(2048 * 2700 / 8 / times[0].step_s)
    weights_s = 2 * 7.5e9 / 2 / 3350e9
    assert times[-1].stages[Stage.ROLLOUT] > 8000 * weights_s


def test_pools_count_their_gpus_and_work_beside_the_trainer():
    apart = grpo(rollout__colocated=False, rollout__pool_gpus=8, rollout__overlapped=True)
    time = step_time(apart)
    assert (time.gpus, sum(time.stages.values())) == (16, pytest.approx(time.step_s))
    assert time.stages[Stage.ROLLOUT] < step_time(grpo()).stages[Stage.ROLLOUT] / 2
    together = grpo(trainer__critic=Critic(token_budget=16384))
    alone = together.changed({"trainer.apart": (RolePool(("critic",), 8),)})
    assert step_time(alone, cache_mib=40_000).gpus == 16
    assert seconds(grpo()) < seconds(alone) < seconds(together)


@given(st.integers(1, 40_000), st.floats(0.001, 1.5), st.floats(0, 3), st.integers(1, 10_000))
def test_the_spans_hold_every_token_and_end_with_the_longest(cap, share, spread, count):
    lengths = step_lengths(
        Lengths(10, cap, profile=Profile(10, share * cap, None, spread * share * cap)), count
    )
    assert 1 <= lengths.response <= lengths.longest_response <= cap
    assert sum(span.iterations for span in lengths.spans) == pytest.approx(lengths.longest_response)
    assert sum(span.iterations * span.alive for span in lengths.spans) == pytest.approx(lengths.response)


def test_assumed_lengths_are_named_and_widen_the_interval():
    unknown = grpo(lengths__profile=None)
    known, assumed = forecast_reading(Reading(grpo())), forecast_reading(Reading(unknown))
    caps = forecast_reading(Reading(unknown), worst_case=True).time
    assert (known.time.lengths, assumed.time.lengths, caps.lengths) == ("known", "assumed", "caps")
    assert (
        assumed.time.interval_s[1] / assumed.time.step_s > 1.3 * known.time.interval_s[1] / known.time.step_s
    )
    assert caps.step_s > 3 * assumed.time.step_s
    assert "responses 2,458" in assumed.time.assumptions[0]


def test_what_changes_time_alone_is_no_part_of_the_id():
    job = grpo(trainer__epochs=2, lengths__profile=Profile(200, 2500, usual_response=500))
    assert job.id == grpo().id
    assert step_time(Job.from_dict(job.to_dict())) == step_time(job)
    assert step_time(job).tokens_per_gpu_s * step_time(job).step_s == pytest.approx(2048 * 700 / 8)


def test_a_starved_cache_is_warned_of_with_its_gain():
    result = forecast_reading(Reading(grpo(rollout__utilization=0.22)))
    ample = result.time.ample_cache
    assert result.time.concurrent_sequences < ample.concurrent_sequences == 256
    assert ample.cache_mib == pytest.approx(256 * 2700 * 36 * 2 * 4 * 128 * 2 / 2**20)
    assert ample.step_s == pytest.approx(seconds(result.job, ample.cache_mib + 1))
    assert ample.step_s < ample.doubled_step_s < result.time.step_s
    assert f"about {1 - ample.step_s / result.time.step_s:.0%} shorter" in starvation(result)
    assert starvation(forecast_reading(Reading(grpo()))) is None


def test_each_card_has_its_own_speed():
    assert all(speed_of(resolve_device(name)[0]) for name in NAMES)
    tflops = {
        "H20-141GB": 148,
        "H200": 989,
        "GH200": 989,
        "L20": 119.5,
        "A40": 149.7,
        "NVIDIA H100 PCIe": 756,
    }
    assert {name: speed_of(resolve_device(name)[0]).tflops for name in tflops} == tflops
    assert speed_of(Device("NVIDIA A800-SXM4-80GB", 81920, 81039)).link_gb_s == 200
    assert speed_of(resolve_device("H100", 40960)[0]) is None


def test_a_card_known_by_its_memory_gets_no_time():
    result = vrambench.predict(config="c2", gpu_memory="80GB")
    assert result.time is None is result.to_dict()["time"]
    assert "speed is unknown" in time_sentences(result)[0]


def test_people_see_two_digits(cli):
    assert [duration(each) for each in (0.123, 45.6, 119, 1234, 99_999)] == [
        "0.12 s",
        "46 s",
        "120 s",
        "21 min",
        "28 h",
    ]
    time = cli("predict", "--config", "c1", "--json").json["time"]
    assert f"Time: about {duration(time['step_s'])} a step (90%: " in cli("predict", "--config", "c1").out


def test_a_tables_rows_have_times(cli, tmp_path):
    header = "run_id,model,gpu,gpus,workload,lora_rank,actor_micro_batch,gpu_memory_utilization,param_offload"
    (table := tmp_path / "runs.csv").write_text(f"{header}\na,{QWEN_7B},H100,4,math,64,4,0.5,False\n")
    time = cli("predict", "--table", table, "--json").json["time"]
    assert f" {duration(time['step_s'])}  " in cli("predict", "--table", table).out
