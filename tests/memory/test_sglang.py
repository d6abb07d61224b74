"""SGLang's terms by hand, how each release of verl drives it, and its pool against public start-ups."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vrambench
from benchmarks.sglang_pool import TOLERANCE, errors
from tests.tuning.machine import a_run, store
from vrambench.errors import InputError
from vrambench.frameworks.overrides import job_with, overrides_for
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.memory.constants import Stack
from vrambench.memory.engines import ENGINES
from vrambench.memory.forecast import forecast
from vrambench.memory.host import host_mib
from vrambench.memory.terms import EXACT, MIB, amounts_mib
from vrambench.memory.timeline import timeline
from vrambench.spec import Job, Stage, State

R = "actor_rollout_ref.rollout."
K = f"+{R}engine_kwargs.sglang."
LORA = "actor_rollout_ref.model.lora_rank=32"
VOCABULARY, POSITIONS, LAYERS, TOKEN_BYTES = 152064, 32768, 28, 28 * 2 * 4 * 128 * 2
WEIGHTS_MIB = 7_615_616_512 * 2 / MIB + 100


def read(*overrides, verl="0.9.1", **named):
    plain = f"{R}name=sglang", f"{R}tensor_model_parallel_size=1", "algorithm.adv_estimator=grpo"
    named = {"model": "Qwen/Qwen2.5-7B-Instruct", "gpu": "H100", "gpus": 8} | named
    return read_job(JobRequest(overrides=(*plain, *overrides), verl_version=verl, **named))


def engine(*overrides, beside=10_000, **named):
    return ENGINES["sglang"].memory(read(*overrides, **named).job, [("weights", beside, EXACT)])


def mib(terms):
    return amounts_mib(terms, Stack().factors)


def test_the_pool_is_a_share_of_free_memory_less_the_weights():
    room = 0.5 * (read().job.device.capacity_mib - 10_000 + 500) - WEIGHTS_MIB
    found = engine()
    assert found.cache.room_mib == pytest.approx(room)
    assert found.cache.room_tokens == int(room * MIB / TOKEN_BYTES)
    assert mib(found.awake)["kv_cache"] == pytest.approx(room + 257 * (POSITIONS + 4) * 4 / MIB)
    assert found.must_be_free_mib is None


@given(st.integers(0, 20_000), st.integers(5, 9))
def test_what_is_resident_costs_the_pool_its_share(resident, tenths):
    job = BASE.changed({"rollout.utilization": tenths / 10})
    full, less = (ENGINES["sglang"].memory(job, [("weights", each, EXACT)]).cache for each in (0, resident))
    assert full.room_mib - less.room_mib == pytest.approx(resident * tenths / 10, abs=1e-6)


BASE = read().job


def test_a_fitted_context_moves_the_pool_with_it():
    awake = ENGINES["sglang"].memory(BASE, [("contexts", 1, "contexts")]).awake
    larger = amounts_mib(awake, Stack({"contexts": 2500}).factors)
    assert mib(awake)["kv_cache"] - larger["kv_cache"] == pytest.approx(500)


def test_a_cap_on_tokens_and_an_fp8_cache():
    capped = engine(f"{K}max_total_tokens=100000").cache
    assert (capped.room_tokens, capped.room_mib) == (100_000, pytest.approx(100_000 * TOKEN_BYTES / MIB))
    assert engine(f"{K}kv_cache_dtype=fp8_e4m3").cache.room_tokens // 2 == engine().cache.room_tokens


def test_aiter_lowers_the_share():
    before, after = (engine(gpu="MI300X", verl=verl).cache.budget_mib for verl in ("0.8.0", "0.9.0"))
    assert after == pytest.approx(0.85 * before)


def test_some_weights_are_whole_on_each_gpu():
    def beyond_a_share(model):
        weights = mib(engine(f"{R}tensor_model_parallel_size=8", model=model).awake)["engine_weights"]
        return (weights - 100) * MIB / 2 - read(model=model).job.model.parameters / 8

    assert beyond_a_share("Qwen/Qwen2.5-3B-Instruct") == pytest.approx(36 * 2 * 2048 * 128 * (1 - 2 / 8))
    whole = 27 * 2048 * (512 + 64) + 26 * 64 * 2048
    again = 27 * 512 * 16 * (128 + 128)
    assert beyond_a_share("deepseek-ai/DeepSeek-V2-Lite") == pytest.approx(whole * 7 / 8 + again / 8)


def test_a_draft_layer_comes_on_top_of_the_share():
    mtp = "actor_rollout_ref.model.mtp."
    given = f"{mtp}enable=True", f"{mtp}enable_rollout=True"
    plain, found = engine(verl="0.9.0"), engine(*given, verl="0.9.0")
    before, after = mib(plain.awake), mib(found.awake)
    assert found.cache == plain.cache
    assert after["kv_cache"] - before["kv_cache"] == pytest.approx(plain.cache.room_mib / LAYERS)
    layer = BASE.model.layer_parameters + 2 * 3584**2
    assert after["engine_weights"] - before["engine_weights"] == pytest.approx(layer * 2 / MIB)
    graphs = 51 * (LAYERS + 4) * (0.5 + 0.2 * 3584 / 4096) + 256 * (8 * VOCABULARY + POSITIONS) * 4 / MIB
    assert after["cuda_graphs"] == pytest.approx(graphs)
    assert not any("enable_rollout" in part for part in read(*given).unmodelled)
    assert any("topk" in part for part in read(*given, f"{mtp}speculative_eagle_topk=4").unmodelled)
    job = read(*given, f"{mtp}speculative_num_draft_tokens=6").job
    assert read_job(JobRequest(text=json.dumps(job.to_dict()))).job.rollout.draft_tokens == 6


def test_old_releases_lower_the_share_for_a_vision_model():
    model = {"model": "Qwen/Qwen2.5-VL-7B-Instruct"}
    budgets = [engine(verl=verl, **model).cache.budget_mib for verl in ("0.3.0", "0.5.0", "0.6.0")]
    assert budgets == pytest.approx([share * engine().cache.budget_mib for share in (0.95, 0.9, 1)])


def test_graphs_by_hand():
    each, indices = LAYERS * (0.5 + 0.2 * 3584 / 4096), POSITIONS * 4
    decode = 36 * each + 256 * (VOCABULARY * 4 + indices) / MIB
    prefill = 58 * 8 + 8192 * 2 * (3 * 18944 + 4 * 3584) / MIB
    assert mib(engine(verl="0.9.0").asleep)["cuda_graphs"] == pytest.approx(decode)
    assert mib(engine().asleep)["cuda_graphs"] == pytest.approx(decode + prefill)
    assert mib(engine(f"{R}enforce_eager=True").asleep)["cuda_graphs"] == pytest.approx(prefill)
    # 1, 2, 4 and the multiples of 8 up to 160 add up to 1,687, and verl 0.5 cannot turn them off.
    old = 23 * each + (1687 * VOCABULARY * 4 + 160 * indices) / MIB
    assert mib(engine(f"{R}enforce_eager=True", verl="0.5.0").asleep)["cuda_graphs"] == pytest.approx(old)


def test_before_verl_06_the_request_table_has_thousands_of_rows():
    found = engine(f"{R}max_num_seqs=64", verl="0.5.0")
    table = mib(found.awake)["kv_cache"] - found.cache.room_mib
    assert table == pytest.approx(4097 * (POSITIONS + 4) * 4 / MIB)


def test_the_saver_frees_the_weights_unless_they_are_an_adapters_base():
    assert mib(engine().asleep).keys() == {"cuda_graphs", "engine_workspace"}
    slots = 8 * BASE.model.lora_parameters(32) * 2 / MIB
    assert mib(engine(LORA).asleep)["engine_weights"] == pytest.approx(WEIGHTS_MIB + slots)
    assert "engine_weights" not in mib(engine(LORA, "actor_rollout_ref.model.lora.merge=True").asleep)
    assert not read(LORA).unmodelled and "only from 0.8" in read(LORA, verl="0.7.1").unmodelled[0]


@pytest.mark.parametrize(
    ("verl", "pool_awake", "bucket"), [("0.5.0", True, 1024), ("0.6.0", False, 1024), ("0.9.1", False, 4096)]
)
def test_the_order_of_waking(verl, pool_awake, bucket):
    moments = [mib(each.terms) for each in timeline(read(verl=verl).job).moments]
    sending = [each for each in moments if "sync_bucket" in each]
    assert {("kv_cache" in each, each["sync_bucket"]) for each in sending} == {(pool_awake, bucket)}


def test_verl_09_keeps_a_copy_of_the_weights_on_the_host():
    on_two = {"gpus": 2, "model": "Qwen/Qwen2.5-1.5B-Instruct"}
    half = "actor_rollout_ref.actor.fsdp_config.model_dtype=bf16"
    assert host_mib(read(half, **on_two).job) > host_mib(read(half, verl="0.8.0", **on_two).job)


def test_recurrent_states_take_their_share_of_the_pool():
    hybrid = {"model": "Qwen/Qwen3.5-9B"}
    found = engine(**hybrid)
    pool = found.cache.budget_mib - mib(found.awake)["engine_weights"]
    state = 24 * (8192 * 3 * 2 + 32 * 128 * 128 * 4) / MIB
    assert found.cache.room_mib == pytest.approx(pool - int(pool * 0.9 / 1.9 / state) * state)
    assert engine(f"{K}disable_radix_cache=True", **hybrid).cache.room_mib == pytest.approx(
        pool - 256 * state
    )


def test_windows_hold_fewer_tokens_from_058():
    model = {"model": "openai/gpt-oss-20b", "gpu": "H200"}
    for version, layers in (("0.5.6", 24), ("0.5.8", 12 + 0.8 * 12)):
        cache = engine(sglang_version=version, **model).cache
        assert cache.room_tokens == int(cache.room_mib * MIB / (layers * 2 * 8 * 64 * 2))


def test_data_parallel_attention_splits_the_experts_and_the_requests():
    given = f"{R}data_parallel_size=4", f"{R}expert_parallel_size=4", f"{K}enable_dp_attention=True"
    reading = read(*given, model="Qwen/Qwen3-30B-A3B")
    shape, found = reading.job.model, engine(*given, model="Qwen/Qwen3-30B-A3B")
    awake, held = mib(found.awake), shape.parameters - shape.expert_parameters * 3 / 4
    assert awake["engine_weights"] == pytest.approx(held * 2 / MIB + 100)
    assert awake["kv_cache"] - found.cache.room_mib == pytest.approx(65 * (shape.max_positions + 4) * 4 / MIB)
    again = read_job(JobRequest(text=json.dumps(reading.job.to_dict())))
    assert again.job.rollout == reading.job.rollout and not reading.unmodelled + again.unmodelled


def test_runs_calibrate_it_and_leave_vllm_alone(cli, tmp_path):
    def ask(job):
        (tmp_path / "job.json").write_text(json.dumps(job.to_dict()))
        return cli("predict", tmp_path / "job.json", "--json").json

    other = read(f"{R}name=vllm").job
    before = ask(BASE), ask(other)
    for share in (0.4, 0.5, 0.6):
        run = a_run(BASE.changed({"rollout.utilization": share}), 1500)
        peak = round(run.observed_peak_mib)
        store(tmp_path / "runs" / str(share), run.job, run.state, observed_peak_mib=peak, run_id=str(share))
    assert cli("calibrate", tmp_path / "runs", "--json").json["added"] == 3
    assert 750 < ask(BASE)["peak_mib"] - before[0]["peak_mib"] <= 1500  # three runs weigh against the priors
    assert ask(other)["peak_mib"] == before[1]["peak_mib"]


def test_a_share_below_the_weights_stops_it_and_a_high_one_fails_later():
    low, high = (forecast(read(f"{R}gpu_memory_utilization={share}").job) for share in (0.15, 0.9))
    assert (low.state, low.limiting_stage) == (State.MEMORY_FAILURE, Stage.INITIALIZING)
    assert "SGLang refuses to start" in low.unsafe_because[0] and "free at launch" in low.unsafe_because[0]
    assert high.state is State.MEMORY_FAILURE and all(check.passed for check in high.checks)


def test_the_interval_says_that_nothing_measures_it():
    result, other = forecast(BASE), forecast(read(f"{R}name=vllm").job)
    assert any("no run with SGLang" in note for note in result.evidence_notes)
    assert result.interval_mib[1] - result.peak_mib > max(1450, other.interval_mib[1] - other.peak_mib)


def test_only_an_sglang_job_has_its_version(monkeypatch):
    asked = {"0.4.1": "0.4.6.post5", "0.6.1": "0.5.5", "0.9.0": "0.5.8", "0.9.1": "0.5.12"}
    for verl, version in asked.items():
        assert read(verl=verl).job.versions.items() == [("verl", verl), ("sglang", version)]
    assert read(f"{R}name=vllm", sglang_version="0.5.6").job == read(f"{R}name=vllm").job
    monkeypatch.setattr("vrambench.frameworks.request.installed_version", {"sglang": "0.5.9"}.get)
    assert read().job.versions.of("sglang") == "0.5.9"
    named = vrambench.predict(text=json.dumps(BASE.to_dict()), sglang_version="v0.5.6")
    assert named.job.versions.of("sglang") == "0.5.6"
    with pytest.raises(InputError, match="--sglang-version is 'new'"):
        read(sglang_version="new")


@pytest.mark.parametrize(
    "override",
    [
        f"{K}speculative_algorithm=EAGLE",
        f"{K}enable_torch_compile=True",
        f"{K}enable_memory_saver=False",
        f"{K}attention_backend=torch_native",
        f"{K}context_length=131072",
        f"{R}data_parallel_size=2",
    ],
)
def test_what_could_take_more_is_named(override):
    (sentence,) = read(override).unmodelled
    assert sentence.startswith(override.lstrip("+").partition("=")[0])


@pytest.mark.parametrize(
    "override",
    [
        f"{K}log_level=info",
        f"{K}enable_dp_attention=False",
        f"{R}max_num_batched_tokens=65536",
        f"+{R}engine_kwargs.vllm.gpu_memory_utilization=0.9",
        f"+{R}engine_kwargs.vllm.quantization=fp8",
        f"+{R}engine_kwargs.vllm.cpu_offload_gb=4",
    ],
)
def test_what_never_reaches_its_memory_leaves_the_job_alone(override):
    assert read(override).job == BASE


def test_its_own_argument_wins_where_verl_passes_it_on():
    given = f"{K}mem_fraction_static=0.7"
    assert [read(given, verl=verl).job.rollout.utilization for verl in ("0.6.1", "0.7.0")] == [0.5, 0.7]


@pytest.mark.parametrize("verl", ["0.3.0", "0.4.1", "0.5.0", "0.6.0", "0.6.1", "0.7.0", "0.9.1"])
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_saved_job_is_read_back(verl, mode):
    given = (
        f"{R}mode={mode}",
        f"{R}enforce_eager=True",
        f"{K}chunked_prefill_size=-1",
        f"{K}cuda_graph_bs=[1,8]",
    )
    job = read(*given, f"{K}disable_piecewise_cuda_graph=True", verl=verl).job
    assert Job.from_dict(job.to_dict()) == job
    again = read_job(JobRequest(text=json.dumps(job.to_dict()))).job
    assert (again.rollout, again.versions) == (job.rollout, job.versions)


def test_each_lever_is_written_as_overrides_that_give_it():
    reading = read()
    levers = {lever.name: lever.steps[0] for lever in ENGINES["sglang"].levers(BASE) if lever.steps}
    for changes in levers.values():
        assert job_with(reading, overrides_for(reading, changes)) == BASE.changed(changes)
    assert overrides_for(reading, levers["prefill graphs"]) == [f"{K}disable_piecewise_cuda_graph=True"]
    assert overrides_for(read(verl="0.5.0"), levers["prefill chunk"]) is None
    assert "context length" not in levers


def test_the_pool_agrees_with_nine_in_ten_public_start_ups():
    found = errors(card_alone=False).values()
    assert len(found) >= 60 and sum(abs(error) <= TOLERANCE for error in found) >= 0.9 * len(found)
