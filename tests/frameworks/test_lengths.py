import bz2
import gzip
import json
import lzma
import os
from statistics import fmean

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.needs import need_modules
from vrambench.errors import InputError
from vrambench.frameworks.lengths import StepLengths, parquet, read_lengths
from vrambench.frameworks.lengths.history import from_log

STEPS = (StepLengths(1, 200.5, 512, 100.0, 150), StepLengths(2, 260.0, 1024, 110.0, 140))


def metrics(step):
    return {
        "timing_s/step": 77.0,
        "response_length_non_aborted/mean": 1.0,
        "response_length/mean": step.mean_response,
        "response_length/max": float(step.longest_response),
        "prompt_length/mean": step.mean_prompt,
        "prompt_length/max": float(step.longest_prompt),
    }


def console_line(step, number="{}"):
    values = (f"{key}:{number.format(value)}" for key, value in metrics(step).items())
    return f"\x1b[36m(TaskRunner pid=9)\x1b[0m step:{step.step} - " + " - ".join(values)


CONSOLE = "\n".join(["'max_response_length': 512,", "step:0 - val/acc:0.1", *map(console_line, STEPS)])
STATE = json.dumps({"log_history": [{"step": s.step} | metrics(s) for s in STEPS]})
LOGS = {
    "console": CONSOLE.encode(),
    "numpy numbers": "\n".join(console_line(step, "np.float64({})") for step in STEPS).encode(),
    "windows": CONSOLE.replace("\n", "\r\n").encode("utf-16"),
    "gzip": gzip.compress(CONSOLE.encode()),
    "file logger": "\n".join(json.dumps({"step": s.step, "data": metrics(s)}) for s in STEPS).encode(),
    "a list": json.dumps([{"step": s.step, "data": metrics(s)} for s in STEPS], indent=1).encode(),
    "pasted": f"```json\n{STATE}\n```".encode(),
    "resumed": f"{console_line(StepLengths(2, 9, 9, 9, 9))}\n{CONSOLE}".encode(),
}


@pytest.mark.parametrize("form", LOGS)
def test_verl_logs(form, tmp_path):
    (tmp_path / "log").write_bytes(LOGS[form])
    observed = read_lengths(tmp_path / "log")
    assert (observed.steps, observed.notes) == (STEPS, ())
    assert (observed.mean_prompt, observed.longest_prompt) == (105, 150)


def test_a_real_trainer_state(shared):
    observed = read_lengths(shared / "inputs" / "trainer_state.json")
    means = [step.mean_response for step in observed.steps]
    assert (round(fmean(means[:20])), round(fmean(means[-20:])), round(max(means))) == (232, 408, 1057)
    assert observed.mean_prompt is None
    assert observed.steps[0].longest_response is None


def test_a_checkpoint_of_todays_trl(tmp_path):
    history = [
        {"step": 10, "completions/mean_length": 90.5, "completions/max_length": 255.6},
        {"step": 10, "eval_completions/mean_length": 999},
        {"step": 15, "completions/mean_length": float("nan")},
        {"step": 20, "completions/mean_length": 120, "completions/max_length": None},
        {"step": 20, "train_runtime": 3.0},
    ]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": history}), encoding="utf-8-sig")
    observed = read_lengths(tmp_path)
    assert observed.steps == (StepLengths(10, 90.5, 256), StepLengths(20, 120))
    assert "every 10 steps" in observed.notes[0]


def test_a_trl_console_log():
    observed = from_log([b"{'completions/mean_length': '1.2e+04'}\n{'eval_completions/mean_length': 3}"])
    assert observed.steps == (StepLengths(1, 12000),)
    assert "does not number" in observed.notes[0]


TOKENS = st.integers(0, 10**6)


@given(st.lists(st.tuples(st.floats(0, 10**6), TOKENS, TOKENS, TOKENS), max_size=5), st.integers(1, 300))
def test_logged_steps_are_read_back_wherever_the_log_is_cut(rows, size):
    steps = tuple(StepLengths(number, round(row[0], 3), *row[1:]) for number, row in enumerate(rows, 1))
    text = "\n".join(map(console_line, steps)).encode()
    assert from_log(text[at : at + size] for at in range(0, len(text), size)).steps == steps


def table(tmp_path, **columns):
    pq.write_table(pa.table(columns), tmp_path / "train.data")
    return tmp_path / "train.data"


def chat(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize(
    "columns",
    [
        {"prompt_length": [2, None, 4]},
        {"input_ids": [[1, 2], [1, 2, 3, 4]]},
        {"input_ids": [[0, 0, 1, 2], [1, 2, 3, 4]], "attention_mask": [[0, 0, 1, 1], [1, 1, 1, 1]]},
        {"prompt_length": ["short", "long"], "prompt_ids": [[1, 2], [1, 2, 3, 4]], "prompt": ["a", "b"]},
    ],
)
def test_counts_in_a_parquet_file(columns, tmp_path):
    observed = read_lengths(table(tmp_path, **columns))
    assert (observed.steps, observed.mean_prompt, observed.longest_prompt) == ((), 3, 4)


def test_an_estimate_is_declared(tmp_path):
    path = table(tmp_path, prompt=[chat("a" * 350), chat("数" * 300)], images=[None, None])
    observed = read_lengths(path, model=str(tmp_path))
    assert (observed.mean_prompt, observed.longest_prompt) == (229, 329)
    assert "estimated" in observed.notes[0]
    assert "images" in observed.notes[1]


def test_the_local_tokenizer_counts_with_its_chat_template(tmp_path, monkeypatch):
    need_modules("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for turn in messages %}{{ turn.role }} {{ turn.content }} {% endfor %}assistant"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(
        tmp_path / "model"
    )
    path = table(tmp_path, prompt=[chat("word " * count) for count in range(1, 100)])
    observed = read_lengths(path, model=str(tmp_path / "model"))
    assert (observed.mean_prompt, observed.longest_prompt) == (pytest.approx(52), 101)

    monkeypatch.setattr(parquet, "SAMPLED_PROMPTS", 40)
    sampled = read_lengths(path, model=str(tmp_path / "model"))
    assert (sampled.mean_prompt, sampled.longest_prompt) == (pytest.approx(52, rel=0.05), 101)
    assert "40 of 99" in sampled.notes[0]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "no response lengths"),
        (b'{"log_history": [{"step": 1, "loss": 2}]}', "no response lengths"),
        (b'{"log_history": 5}', "no response lengths"),
        (b'{"log_history": [\n{"step": 1', "line 2: not valid JSON"),
        (b"PAR1 and then nothing", "not a whole Parquet"),
    ],
)
def test_bad_files_are_refused(content, reason, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=reason):
        read_lengths(tmp_path / "file")


def test_a_table_without_prompts_names_its_columns(tmp_path):
    with pytest.raises(InputError, match="columns are answer"):
        read_lengths(table(tmp_path, answer=["4"]))


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 999)), min_size=1, max_size=12))
def test_a_restart_never_hides_the_longest_record_of_a_step(logged):
    text = "\n".join(console_line(StepLengths(step, mean, 1000, 9, 9)) for step, mean in logged)
    longest = {step: max(mean for other, mean in logged if other == step) for step, _ in logged}
    observed = from_log([text.encode()])
    assert {step.step: step.mean_response for step in observed.steps} == longest
    assert any("repeats" in note for note in observed.notes) or dict(logged) == longest


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("start", [b"", b'{"log_history": ['])
def test_what_unpacks_beyond_the_limit_is_refused(compress, start, tmp_path, monkeypatch):
    monkeypatch.setattr("vrambench.frameworks.lengths.read.MAX_STREAM_BYTES", 1_000_000)
    (tmp_path / "log").write_bytes(compress(start + b"\n" * 2_000_000))
    with pytest.raises(InputError, match="more than 1 MB"):
        read_lengths(tmp_path / "log")


def test_too_many_steps_pipes_and_devices_are_refused(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", "/dev/zero"):
        with pytest.raises(InputError, match="a pipe or a device"):
            read_lengths(path)
    monkeypatch.setattr("vrambench.frameworks.lengths.history.MAX_STEPS", 1)
    with pytest.raises(InputError, match="lines of lengths"):
        from_log([CONSOLE.encode()])


def test_a_step_without_a_number_is_said_to_be_left_out(tmp_path):
    (tmp_path / "state").write_text(STATE.replace("200.5", "null"))
    assert "left out" in read_lengths(tmp_path / "state").notes[0]
