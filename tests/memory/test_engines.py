"""Each rollout engine against figures worked out by hand. toy.py has the job's sizes."""

import pytest

from tests.memory.toy import KI, MI, TRL, by_name, moments, toy
from vrambench.memory.engines import ENGINES
from vrambench.spec import Profile, Stage

BUDGET, WEIGHTS = 0.5 * 20000, 248 * 2
PER_TOKEN = (3 * 4 + 4) * 2 / KI  # MiB: three MLP tensors and four of the stream, in bf16
PROFILED = 8 * KI * PER_TOKEN
LOGITS = 64 * 4 / KI  # MiB for one sequence, in fp32
GRAPHS = (3 + 128 // 8) * 8  # batches of 1, 2, 4 and 8 to 128, in each of 8 layers
OUTSIDE = 255  # what grows outside PyTorch from vLLM 0.18; before, 135 under V1 and 50 under V0
SAMPLING = 8 * 2 + 3.7 * 1024 * LOGITS  # the hidden states, and the logits of 1,024 sequences
ESTIMATE = 0.57 * GRAPHS
ROOM = BUDGET - WEIGHTS - PROFILED - OUTSIDE
LATENT = {"model.kv_lora_rank": 96, "model.rope_head_dim": 32, "model.value_head_dim": 64}
GENERATE = TRL | {"rollout.engine": "transformers"}


def engine(*changes, beside=0, **trainer):
    job = toy(*changes, **trainer)
    return ENGINES[job.rollout.engine].memory(job, [("weights", beside, "")])


def test_vllm_fills_its_budget_with_the_cache():
    memory, graphs = engine(), GRAPHS * (1 + 1024 / 4096)
    assert by_name(memory.awake) == {
        "engine_weights": WEIGHTS,
        "kv_cache": ROOM,
        "cuda_graphs": graphs,
        "engine_workspace": 1 + OUTSIDE,
    }
    assert by_name(memory.asleep) == {"cuda_graphs": graphs, "engine_workspace": 2}
    assert by_name(memory.weights) == {"engine_weights": WEIGHTS}
    assert by_name(memory.warm_up) == {"sampler": 64 * LOGITS, "allocator_cache": 64 * LOGITS}
    assert (memory.must_be_free_mib, memory.cache.room_mib) == (BUDGET, ROOM)


# One sequence of 4 Ki tokens: keys and values, 8 layers, the GPU's heads, 128 elements, bf16.
@pytest.mark.parametrize(
    ("changes", "bytes_per_token"),
    [
        ({}, 2 * 8 * 4 * 128 * 2),
        ({"rollout.tensor_parallel": 2}, 2 * 8 * 2 * 128 * 2),
        ({"rollout.tensor_parallel": 4}, 2 * 8 * 1 * 128 * 2),
        ({"rollout.tensor_parallel": 8, "gpus": 8}, 2 * 8 * 1 * 128 * 2),  # heads are replicated
        ({"rollout.kv_cache_dtype": "fp8"}, 2 * 8 * 4 * 128),
        ({"rollout.dtype": "fp32"}, 2 * 8 * 4 * 128 * 4),
        ({"rollout.max_model_len": 4 * KI - 15}, 2 * 8 * 4 * 128 * 2),  # in blocks of 16
        ({"rollout.max_model_len": 4 * KI - 16}, 2 * 8 * 4 * 128 * 2 * 255 / 256),
        ({"model.delta_layers": 6}, 2 * 2 * 4 * 128 * 2),
        (LATENT, 8 * (96 + 32) * 2),
        (LATENT | {"rollout.tensor_parallel": 4}, 8 * (96 + 32) * 2),
    ],
)
def test_the_kv_cache_of_one_sequence(changes, bytes_per_token):
    assert engine(changes).cache.needed_mib == 4 * KI * bytes_per_token / MI


@pytest.mark.parametrize(
    ("changes", "room"),
    [
        ({"rollout.tensor_parallel": 2}, BUDGET - WEIGHTS / 2 - 8 * (3 * 4 / 2 + 4) * 2 - OUTSIDE - 1900),
        ({"rollout.max_num_seqs": 1024}, BUDGET - WEIGHTS - SAMPLING - OUTSIDE),
        ({"rollout.kv_cache_bytes": 1 << 30}, 1024),
        ({"trainer.lora_rank": 64}, ROOM - 11 * 2),
        ({"trainer.lora_rank": 64, "trainer.lora_merge": True}, ROOM),
        (TRL | {"trainer.lora_rank": 64}, ROOM),
        *(({"model.model_type": "qwen2", "versions.vllm": vllm}, ROOM) for vllm in ("0.20.2", "0.25.0")),
        *(({"model.model_type": "qwen2", "versions.vllm": v}, ROOM - ESTIMATE) for v in ("0.21.0", "0.24.0")),
        ({"versions.vllm": "0.33.0"}, ROOM),
        ({"versions.vllm": "0.34.0"}, ROOM - ESTIMATE),
        (TRL | {"versions.vllm": "0.34.0"}, ROOM),
    ],
)
def test_the_room_for_the_cache(changes, room):
    assert engine(changes).cache.room_mib == pytest.approx(room)


@pytest.mark.parametrize(
    ("vllm", "beside", "room"),
    [
        ("0.6.3", 2500, 0.5 * (20500 - 2500 - WEIGHTS - PROFILED) - 50),
        ("0.7.0", 2500, ROOM + OUTSIDE - 50),
        ("0.8.0", 2500, ROOM + OUTSIDE - 135 - (2500 - 500)),  # the driver's 500 are outside torch's total
        ("0.9.1", 2500, ROOM + OUTSIDE - 135),
        ("0.34.0", 12000, 20500 - 12000 - WEIGHTS - 512 - PROFILED - OUTSIDE - ESTIMATE),
    ],
)
def test_what_is_beside_the_engine_shrinks_its_cache_in_some_versions(vllm, beside, room):
    assert engine({"versions.vllm": vllm}, beside=beside).cache.room_mib == pytest.approx(room)


@pytest.mark.parametrize(
    ("changes", "cache"),
    [
        ({"rollout.max_num_seqs": 1024}, BUDGET - WEIGHTS - SAMPLING - OUTSIDE),
        ({"versions.vllm": "0.34.0"}, ROOM - GRAPHS * 1.25),
        ({"rollout.kv_cache_bytes": 1 << 30}, 1024),
        ({"rollout.utilization": 0.01}, 64),  # what it would have needed
    ],
)
def test_the_cache_that_is_allocated(changes, cache):
    assert by_name(engine(changes).awake)["kv_cache"] == pytest.approx(cache)


@pytest.mark.parametrize(
    ("model_type", "vllm", "head"),
    [("llama", "0.24.0", 64), ("qwen2", "0.25.1", 0), ("qwen2", "0.26.0", 64), ("other", "0.18.0", 64)],
)
def test_a_tied_model_may_allocate_a_head_first(model_type, vllm, head):
    tied = {"model.tied_embeddings": True, "model.model_type": model_type, "versions.vllm": vllm}
    awake = by_name(engine(tied, {"rollout.tensor_parallel": 2}).awake)
    assert (awake["engine_weights"], awake.get("discarded_head", 0)) == (184 * 2 / 2, head * 2 / 2)
    assert awake["engine_workspace"] == 2 + OUTSIDE + 1900  # with the communicators


@pytest.mark.parametrize(
    ("changes", "running", "prefilled", "sampler"),
    [
        ({}, 8, 8 * 256 / 2, 0),
        ({"rollout.samples": 1}, 4, 4 * 256, 0),
        ({"rollout.samples": 8}, 32, 32 * 256 / 2, 0),
        ({"trainer.batch_size": 1024}, 64, 8192, 0),
        (
            {"trainer.batch_size": 1024, "rollout.max_num_seqs": 1024},
            512,
            8192,
            3.5 * 512 * LOGITS - PROFILED,
        ),
        ({"trainer": None}, 64, 8192, 0),
    ],
)
def test_what_generating_adds(changes, running, prefilled, sampler):
    terms = by_name(engine(changes).generating)
    assert (terms["prefill_activations"], terms.get("sampler", 0)) == (prefilled * PER_TOKEN, sampler)
    assert terms["allocator_cache"] == running * LOGITS * min(1, running / 256)


def test_an_engine_on_two_gpus_serves_both_and_validation_asks_once():
    memory, per_token = engine({"rollout.tensor_parallel": 2}), (3 * 4 / 2 + 4) * 2 / KI
    assert by_name(memory.generating)["prefill_activations"] == 16 * 256 / 2 * per_token
    assert by_name(memory.validating)["prefill_activations"] == 8 * 256 / 2 * per_token


@pytest.mark.parametrize(
    ("trainer", "stream"),
    [({"strategy": "ddp"}, 4), ({"strategy": "ddp", "master_dtype": "bf16"}, 2), ({"strategy": "zero2"}, 2)],
)
def test_transformers_prefills_its_whole_batch(trainer, stream):
    memory = engine(GENERATE, **trainer)
    assert not memory.awake and not memory.cache
    assert by_name(memory.generating) == {
        "kv_cache": 8 * KI * (2 * 8 * 4 * 128) * stream / MI,
        "prefill_activations": 8 * 256 * (3 * 4 * 2 + 4 * stream) / KI,
        "sampler": 8 * LOGITS,
    }


@pytest.mark.parametrize(("mean", "prompt"), [(64, 128), (200, 256)])
def test_transformers_alone_pads_prompts_to_twice_their_mean(mean, prompt):
    job = toy(GENERATE, {"trainer": None, "lengths.profile": Profile(mean, 100)})
    assert moments(job, Stage.ROLLOUT) == [
        pytest.approx(
            {
                "weights": WEIGHTS,
                "kv_cache": 64 * (prompt + 768) * (2 * 8 * 4 * 128) * 2 / MI,
                "prefill_activations": 64 * prompt * PER_TOKEN,
                "sampler": 64 * LOGITS,
            }
        )
    ]


def test_transformers_generates_on_the_whole_gathered_model():
    (found,) = moments(toy(GENERATE, strategy="zero3"), Stage.ROLLOUT)
    assert (found["weights"], found["gathered_weights"], found["optimizer_state"]) == (124, 248 * 2, 248 * 3)


@pytest.mark.parametrize(("stage", "gradients"), [("zero2", 0), ("zero3", 248 * 2 / 4 + 1e9 / MI)])
def test_zero3_keeps_its_gradients_and_bucket_beside_the_engine(stage, gradients):
    for found in moments(toy(TRL, strategy=stage), Stage.ROLLOUT):
        assert found.get("gradients", 0) == pytest.approx(gradients)


@pytest.mark.parametrize(
    ("changes", "contexts"),
    [({}, 1), (TRL, 2 / 3), ({"trainer": None}, 2 / 3), ({"versions.verl": "0.7.0"}, 2 / 3)],
)
def test_the_floor(changes, contexts):
    found = moments(toy(changes, {"already_used_mib": 700}), Stage.ROLLOUT, without=())[0]
    assert (found["driver"], found["other_processes"], found["contexts"]) == (500, 700, round(contexts, 6))
