"""Traces and marks."""

import io
import json
import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

import vrambench
from tests.measure.evidence import GPUS, write_run, write_trace
from vrambench.measure.peaks import read_peaks
from vrambench.measure.stages import Marks, read_marks, read_spans
from vrambench.measure.trace import Sample, TraceReader, TraceWriter, downsample, read_trace

LEVEL = st.sampled_from([0, 500, 9000, 40960])
MEMORY = st.lists(st.tuples(LEVEL, LEVEL), min_size=1, max_size=80)


def timed(memory):
    return [(100 + tick / 100, used) for tick, used in enumerate(memory)]


@given(MEMORY)
def test_rows_lose_no_sample(tmp_path, memory):
    write_trace(tmp_path, timed(memory))
    assert [row.used_mib for row in read_trace(tmp_path) for _ in range(row.samples)] == memory


@given(
    MEMORY, st.lists(st.tuples(st.integers(0, 80), st.sampled_from("abc")), unique_by=lambda mark: mark[0])
)
def test_a_stage_peak_is_the_highest_sample_taken_in_it(tmp_path, memory, starts):
    write_trace(tmp_path, timed(memory))
    marks = Marks()
    marks.feed(json.dumps({"time_s": 99.995 + tick / 100, "stage": name}) for tick, name in sorted(starts))
    expected, stage = {}, "initializing"
    for tick, used in enumerate(memory):
        stage = dict(starts).get(tick, stage)
        expected[stage] = max(expected.get(stage, 0), *used)
    stages = read_peaks(tmp_path, marks).stages(marks)
    assert {name: part.peak_mib for name, part in stages.items() if part.peak_mib is not None} == expected


@given(MEMORY, st.integers(1, 30))
def test_downsampling_keeps_every_peak(memory, points):
    samples = [Sample(time_s, time_s, 1, 0, used) for time_s, used in timed(memory)]
    merged = downsample(samples, points)
    assert len(merged) <= points
    assert sum(row.samples for row in merged) == len(samples)
    for row in merged:
        inside = [sample.used_mib for sample in samples if row.time_s <= sample.time_s <= row.until_s]
        assert row.used_mib == tuple(map(max, zip(*inside, strict=True)))


@given(
    st.lists(st.binary(max_size=30) | st.sampled_from([b"# 5", b'# {"event": "start"}', b"1,nan,1,1,1,1\n"]))
)
def test_no_line_breaks_a_reader(lines):
    reader, marks = TraceReader(), Marks()
    assert list(reader.feed(lines)) == []
    assert not reader.whole
    marks.feed(lines)
    assert marks.damaged == len(lines)


def test_writing_and_reading_take_no_memory_for_length(tmp_path):
    tracemalloc.start()
    write_trace(tmp_path, ((tick / 100, (tick, 1)) for tick in range(20_000)))
    (whole,) = read_trace(tmp_path, points=1)
    most_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (whole.samples, whole.used_mib) == (20_000, (19_999, 1))
    assert most_bytes < 200_000


def test_a_clock_that_is_set_back_damages_nothing():
    stream, reader = io.StringIO(), TraceReader()
    writer = TraceWriter(stream, GPUS, 10)
    for time_s in (100.0, 100.1, 50.0):
        writer.add(time_s, [1, 1], 0)
    writer.close()
    assert sum(row.samples for row in reader.feed(io.BytesIO(stream.getvalue().encode()))) == 3
    assert reader.whole


def test_spans_cover_the_trace(tmp_path):
    assert read_spans(write_run(tmp_path)) == [
        ("initializing", 100.0, 100.1),
        ("rollout", 100.1, 100.3),
        ("actor_update", 100.3, 100.4),
    ]


def test_blocks_nest_and_only_rank_0_of_a_measurement_is_heard(tmp_path, monkeypatch):
    (tmp_path / "marks.jsonl").touch()
    vrambench.stage("outer")
    monkeypatch.setenv("VRAMBENCH_MARKS", str(tmp_path / "marks.jsonl"))
    with vrambench.stage("a"), vrambench.stage("b"):
        pass
    monkeypatch.setenv("RANK", "1")
    vrambench.stage("unheard")
    assert [stage for _, stage in read_marks(tmp_path).stages] == ["initializing", "a", "b", "a", "outer"]
