import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vrambench
from vrambench.bench.field import rules
from vrambench.bench.field.scores import field_score, match_field
from vrambench.bench.field.tasks import FieldBenchmark, field_inputs, open_field, source_of
from vrambench.bench.leaderboard import Entrant, rank
from vrambench.bench.predictions import Submission
from vrambench.bench.predictor import Prediction
from vrambench.bench.rules import RULES
from vrambench.bench.running import run_rule
from vrambench.bench.tasks import FIELD_TRACKS
from vrambench.dataset.field import ALLOCATED, KV_CACHE, FieldRecord, load_field, records_text
from vrambench.files.locations import bundled
from vrambench.files.schema import check
from vrambench.memory.constants import shipped
from vrambench.spec import State

WITHIN, FAILURE = State.WITHIN_MARGIN, State.MEMORY_FAILURE
SOURCES = ("eric-haibin-lin/verl-data", "tirthankar95/verl_x", "sfffffffffffff/agent_rl", "vllm-project/vllm")
SOURCES += ("llm-d/llm-d-planner", "jianghoucheng/agent_on_policy_distillation")
FEW = tuple(each for each in load_field() if source_of(each) in SOURCES)


def record(name, outcome="ran", **fields):
    fields = {"engine": "vllm", "gpu": "H100", "measured": {ALLOCATED: 10, KV_CACHE: 10}} | fields
    return FieldRecord(name, name[0], "rl", "verl", outcome, **fields)


def submission(benchmark, answers, name="mine"):
    """`answers` has the arguments of a prediction, by record; the others are misses."""
    queries = [query.query_id for task in benchmark.tasks for query in task.queries]
    given = (Prediction(key, *answers.get(benchmark.targets[key].id, (State.UNRESOLVED,))) for key in queries)
    return Submission(name, tuple(given))


def scored(records, track, answers):
    benchmark = FieldBenchmark(tuple(records), track)
    report = field_score(match_field(submission(benchmark, answers), benchmark), benchmark)
    check(report, "field_scores", track)
    return report["per_track"][track]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "records").mkdir()
    (tmp_path / "records/few.jsonl").write_text(records_text(FEW))
    return "--data", tmp_path / "records"


def test_no_source_is_on_both_sides_and_every_record_is_asked_about():
    benchmark = open_field()
    for task in benchmark.tasks:
        (held,) = {source_of(benchmark.targets[query.query_id]) for query in task.queries}
        assert held not in map(source_of, task.sources)
    assert sum(len(task.queries) for task in benchmark.tasks if task.track == "field_outcome") == len(
        load_field()
    )


def test_the_outcome_tracks_targets_are_the_same_however_a_run_ended():
    ended = {
        "outcome": "host_oom",
        "stage": "rollout",
        "steps": 0,
        "lengths": {},
        "measured": {},
        "timing": {},
    }
    ended |= {"moments": {}, "gpu_total_gib": 22.07, "gpu_basis": "printed", "url": "https://example.org/oom"}
    others = tuple(replace(each, flags=(*each.flags, "marginal"), **ended) for each in FEW)
    before, after = (field_inputs(FieldBenchmark(each, "field_outcome")) for each in (FEW, others))
    assert [task["targets"] for task in before] == [task["targets"] for task in after]


def test_no_target_shows_a_figure_or_says_which_record_it_is():
    for task in field_inputs(FieldBenchmark(FEW, "field")):
        for target in task["targets"]:
            assert not target["record"].keys() & {"measured", "moments", "timing", "outcome", "stage", "url"}
        text = json.dumps(task["targets"])
        assert not any(each.id in text for each in FEW)


def test_peaks_are_scored_by_source_and_a_miss_counts():
    records = [*map(record, ("a1", "a2", "a3", "a4", "b1")), record("c1", flags=("fork",))]
    answers = {
        "a1": (WITHIN, 10.4 * 1024, (9 * 1024, 11 * 1024)),
        "a2": (WITHIN, 9.8 * 1024, (0, 1024)),
        "a3": (FAILURE, 12 * 1024),
        "b1": (WITHIN, 9 * 1024),
    }
    block = scored([*records, record("d1", "memory_failure")], "field_peak", answers)
    assert (block["queries"], block["misses"], block["hits"], block["ran_called_failure"]) == (6, 2, 2, 1)
    assert block["score"] == pytest.approx((2 / 4 + 0 + 0) / 3)
    assert block["median_error_over_sources"] == pytest.approx(0.12)  # of 12%, 10% and 100%
    assert block["stock"]["median_error_over_sources"] == pytest.approx(0.11)
    assert (block["stock"]["queries"], block["stock_modelled"]["queries"]) == (5, 0)
    assert block["median_error_over_sources_answered"] == pytest.approx(0.07)
    assert (block["mean_absolute_error_gib"], block["bias_gib"]) == pytest.approx((0.9, 0.3))
    assert (block["worst_underestimate_gib"], block["interval_coverage"]) == (1, 0.5)


def test_a_cache_must_be_within_half_a_gibibyte():
    records = [record(name, measured={KV_CACHE: 60}) for name in ("a1", "a2")]
    answers = {"a1": (WITHIN, 60.5 * 1024), "a2": (WITHIN, 59.4 * 1024)}
    block = scored([*records, record("a3", flags=("suspect",))], "engine_cache", answers)
    assert (block["queries"], block["score"]) == (2, 0.5)


def test_outcomes_weigh_the_same_and_a_fallback_finds_no_failure():
    records = [*map(record, ("a1", "a2", "a3", "a4")), record("b1", "host_oom")]
    records += [record(name, "memory_failure") for name in ("b2", "b3", "b4")]
    answers = {
        "a1": (WITHIN,),
        "a2": (State.ABOVE_MARGIN,),
        "a3": (FAILURE,),
        "b1": (WITHIN,),
        "b2": (WITHIN,),
    }
    answers |= {"b3": (FAILURE,), "b4": (FAILURE, None, None, None, {}, None, True)}
    block = scored(records, "field_outcome", answers)
    assert block["score"] == (2 / 4 + 1 / 4) / 2 and block["misses"] == 2
    assert (block["approved_memory_failure"], block["approved_host_oom"], block["ran_called_failure"]) == (
        1,
        1,
        1,
    )


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(["a1", "a2", "b1"]), st.floats(9000, 11_000), min_size=1))
def test_withholding_an_answer_never_raises_the_score(peaks):
    records, answers = list(map(record, ("a1", "a2", "b1"))), {k: (WITHIN, v) for k, v in peaks.items()}
    whole = scored(records, "field_peak", answers)["score"]
    answers.popitem()
    assert scored(records, "field_peak", answers)["score"] <= whole


def test_only_honest_entries_are_ranked():
    benchmark = FieldBenchmark((record("a1"), record("b1"), record("c1", "memory_failure")), "field_outcome")
    right = {"a1": (WITHIN,), "b1": (WITHIN,), "c1": (FAILURE,)}
    fitted = tuple(replace(each, saw_targets=True) for each in submission(benchmark, right).predictions)
    entries = [
        Submission("fitted", fitted),
        submission(benchmark, dict.fromkeys(right, (FAILURE,)), "renamed"),
        submission(benchmark, right | {"a1": (FAILURE,)}, "fair"),
    ]
    board = rank([Entrant(each, "file") for each in entries], benchmark)
    check(board, "leaderboard", "the leaderboard")
    assert [(row["method"], row["rank"], row["set_apart"]) for row in board["tracks"]["field_outcome"]] == [
        ("fair", 1, None),
        ("fitted", None, "saw_targets"),
        ("renamed", None, "trivial"),
    ]


@pytest.mark.parametrize("rule", sorted(RULES.keys() - {"timeline", "shipped"}))
def test_a_rules_answers_do_not_depend_on_its_targets_figures(rule):
    held = SOURCES[0]
    doubled = tuple(
        replace(each, measured={k: 2 * v for k, v in each.measured.items()})
        if source_of(each) == held
        else each
        for each in FEW
    )
    benchmarks = [FieldBenchmark(records, "field_peak") for records in (FEW, doubled)]
    own = {key for key, each in benchmarks[0].targets.items() if source_of(each) == held}
    first, second = ([p for p in run_rule(rule, each) if p.query_id in own] for each in benchmarks)
    assert first == second and not all(each.fallback for each in first)


def test_the_timeline_is_fitted_to_the_tasks_sources_and_not_from_the_shipped_constants(monkeypatch):
    calls, start = [], replace(shipped(), name="the study alone")
    monkeypatch.setattr(rules, "_of_the_study", lambda: start)
    monkeypatch.setattr(rules, "_fitted", rules._fitted.__wrapped__)
    monkeypatch.setattr(rules, "fit_to_field", lambda *given: calls.append(given) or start)
    task = next(task for task in FieldBenchmark(FEW, "engine_cache").tasks if "llm-d" in task.task_id)
    predictions = list(rules.FieldTimelineRule().predict(task))
    assert calls and all(records == task.sources and constants is start for records, constants in calls)
    assert [each.fallback for each in predictions] == [query.job is None for query in task.queries]
    assert all(
        each.fallback or each.interval_mib[0] < each.peak_mib < each.interval_mib[1] for each in predictions
    )


def test_from_inputs_to_a_score_in_another_language(cli, data, tmp_path):
    track = ("--track", "engine_cache", *data)
    targets = [target for task in cli("inputs", *track).json for target in task["targets"]]
    rows = [f"{each['query_id']},{58.11 * 1024 if each['job'] else ''}" for each in targets]
    (file := tmp_path / "mine.csv").write_text("\n".join(["Query ID,predicted_kv_cache_mib", *rows]))
    block = cli("evaluate", file, *track, "--json").json["per_track"]["engine_cache"]
    assert block["misses"] == sum(each["job"] is None for each in targets) and block["hits"] >= 7
    assert (
        "stock, card known" in cli("evaluate", file, *track, "--against", file, "--output-dir", tmp_path).out
    )
    assert "https://" in (tmp_path / "queries.csv").read_text()
    assert "--track" in cli("evaluate", file).err and "--margin" in cli("inputs", *track, "--margin", 0).err
    file.write_text("\n".join(["query_id,predicted_peak_mib", *rows[1:]]))
    assert "1 missing" in cli("evaluate", file, *track).err


def test_lightgbm_answers_every_query_of_every_track(cli, data, tmp_path):
    file = tmp_path / "trees.jsonl"
    assert cli("baseline", "--rule", "lightgbm", "--track", "field", *data, "-o", file).code == 0
    report = vrambench.evaluate(file, track="field_peak", data=data[1])
    assert report["overall"]["answered"] == report["overall"]["queries"] > 20


def test_the_leaderboard_has_the_field_tracks(cli):
    for track, rows in cli("leaderboard", "--track", "field", "--json").json["tracks"].items():
        apart = {row["method"]: row["set_apart"] for row in rows}
        assert track in FIELD_TRACKS and apart.keys() == RULES.keys()
        assert (apart["shipped"], apart["always_reject"], apart["timeline"]) == (
            "saw_targets",
            "trivial",
            None,
        )
    assert "field_peak" in cli("leaderboard").out


def test_a_release_without_records_keeps_its_leaderboard(cli):
    old = ("--data", bundled("releases", "rlvrambench"))
    assert cli("leaderboard", *old, "--json").json["tracks"].keys().isdisjoint(FIELD_TRACKS)
    assert "no field records" in cli("inputs", "--track", "field", *old).err


def test_a_release_carries_the_records(cli, tmp_path):
    import pyarrow.parquet as pq

    assert cli("release", "export", "--output", tmp_path).code == 0
    assert open_field(tmp_path).records == load_field()
    assert pq.read_table(tmp_path / "field/records.parquet").num_rows == len(load_field())
    assert "field/records.parquet" in (tmp_path / "README.md").read_text()
    assert cli("release", "verify", tmp_path).code == 0
