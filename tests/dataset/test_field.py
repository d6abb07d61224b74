import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vrambench.dataset.field import ALLOCATED, KV_CACHE, RESERVED, FieldRecord, load_field, records_text
from vrambench.dataset.field_jobs import device_of, job_of, why_no_job
from vrambench.errors import InputError
from vrambench.files.locations import bundled

BY_ID = {record.id: record for record in load_field()}
LORA = BY_ID["qwen25-72b-instruct-8xh100-grpo-a01"]
SERVER = next(r for r in load_field() if r.model == "Qwen/Qwen3-14B" and r.versions.get("vllm") == "0.18.0")
LINE = records_text([LORA])


def test_every_bundled_record_fits_the_schema():
    assert load_field(bundled("releases", "field")) == load_field()
    assert all(bool(job_of(record)) != bool(why_no_job(record)) for record in load_field())


def test_the_published_figures_carry_over_with_their_credit_and_no_remark(shared):
    names = {"torch_allocated_peak_gib": ALLOCATED, "torch_reserved_peak_gib": RESERVED, KV_CACHE: KV_CACHE}
    lines = [line for path in (shared / "field").glob("*.jsonl") for line in path.read_text().splitlines()]
    assert len(lines) == 519
    for theirs in map(json.loads, lines):
        ours, measured = BY_ID[theirs["id"]], theirs.get("measured", {})
        assert (ours.url, ours.source, ours.outcome) == (theirs["url"], theirs["group"], theirs["outcome"])
        assert ("model_read" in ours.flags) == (theirs["extraction"] == "model-read")
        assert [ours.measured.get(new) for new in names.values()] == [measured.get(old) for old in names]
        assert measured.get("timing", {}).items() <= ours.timing.items()
        assert theirs.get("remark", "no remark") not in records_text([ours])


def test_a_run_becomes_a_job_with_its_own_versions_card_and_lengths():
    job = job_of(LORA)
    assert (job.versions.verl, job.versions.vllm, job.device.name) == ("0.4.1", "0.8.5", "H100-80GB")
    assert (job.gpus, job.trainer.lora_rank, job.trainer.micro_batch) == (8, 32, 8)
    assert (job.rollout.tensor_parallel, job.rollout.utilization, job.schedule.steps) == (8, 0.4, 117)
    assert (job.lengths.profile.mean_response, job.lengths.profile.longest_prompt) == (288.072, 404)


def test_a_start_up_only_generates_with_the_servers_defaults_for_its_card():
    job = job_of(SERVER)
    assert job.trainer is None and not job.rollout.sleep and job.versions.vllm == "0.18.0"
    assert (job.rollout.max_num_seqs, job.rollout.max_batched_tokens) == (1024, 8192)
    rollout = job_of(replace(SERVER, gpu="A100-80GB")).rollout
    assert (rollout.max_num_seqs, rollout.max_batched_tokens) == (256, 2048)


def test_a_model_is_built_from_its_printed_dimensions():
    printed = {"model_type": "qwen2", "hidden_size": 896, "intermediate_size": 4864, "vocab_size": 151936}
    printed |= {"num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2}
    record = replace(LORA, model="ours", model_config=printed | {"tie_word_embeddings": True})
    assert (job_of(record).model.name, job_of(record).model.parameters) == ("ours", 494_032_768)


def test_the_printed_total_wins_over_the_cards_name():
    assert device_of(replace(LORA, gpu_total_gib=79.19)).usable_mib == 81091
    assert device_of(replace(LORA, gpu="A100", gpu_total_gib=79.14)).capacity_mib > 80_000


@pytest.mark.parametrize(
    ("record", "why"),
    [
        (replace(LORA, trainer="ours"), "the trainer ours"),
        (replace(LORA, engine="ours"), "the engine ours"),
        (replace(LORA, framework="ours"), "the framework ours"),
        (replace(LORA, gpu=None), "the card"),
        (replace(LORA, model="someone/unheard-of"), "not bundled"),
        (replace(LORA, settings=LORA.settings | {"critic.model.path": "someone/unheard-of"}), "critic"),
        (replace(SERVER, settings={"cpu_offload_gb": 8}), "cpu_offload_gb"),
        (replace(SERVER, settings={"max_num_seqs": "many"}), "cannot be read"),
    ],
)
def test_what_cannot_be_forecast_says_why(record, why):
    assert job_of(record) is None and why in why_no_job(record)


def test_the_manuals_record_is_valid_and_has_a_job():
    manual = (Path(__file__).parents[2] / "docs/data.md").read_text(encoding="utf-8")
    record = FieldRecord.from_dict(json.loads(re.search(r"```json\n(.*?)```", manual, re.DOTALL)[1]))
    assert job_of(record).trainer.batch_size == 256


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    line = LINE.strip().replace('"gpus":8', '"gpus":8.0')
    (tmp_path / "mine.jsonl").write_bytes(f"\r\n {line} \r\n\r\n".encode(encoding))
    assert records_text(load_field(tmp_path)) == LINE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LINE + LINE[:50], "line 2: not valid JSON"),
        (LINE + LINE, "an id of its own"),
        (LINE.replace('"format_version":1', '"format_version":2'), "Upgrade"),
        (LINE.replace(ALLOCATED, "peak"), "line 1 is not a valid field_record file: measured"),
        (LINE.replace("81.874", "NaN"), "NaN is not a number"),
        (LINE.replace('"url"', '"home"'), "home"),
        ("[]", "line 1"),
        ("\n", "no field records"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "mine.jsonl").write_text(text)
    with pytest.raises(InputError, match=message):
        load_field(tmp_path / "mine.jsonl")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.dictionaries(
        st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map(".".join),
        st.integers() | st.booleans() | st.text(max_size=3) | st.lists(st.integers(), max_size=2),
    )
)
def test_settings_survive_their_grouping_by_section(given):
    record = replace(SERVER, settings=given)
    assert FieldRecord.from_dict(json.loads(records_text([record]))) == record
