from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vrambench.bench.predictions import Submission, read_predictions, write_predictions
from vrambench.bench.predictor import Prediction
from vrambench.bench.scoring.answers import match
from vrambench.bench.scoring.labels import label_scores
from vrambench.bench.scoring.peaks import peak_scores
from vrambench.bench.scoring.resampling import confidence_intervals, paired_differences
from vrambench.spec import PREDICTABLE, Stage, State


def answered(every, track, predict):
    benchmark = every.narrowed(track)
    made = (predict(each.query_id, every.dataset.by_id[each.target]) for _, each in benchmark.questions())
    return match(Submission("test", tuple(made)), benchmark)


def short_by_100(query_id, target):
    peak_mib = (target.peak_mib or 50_000) - 100
    stages = {stage: peak - 100 for stage, peak in target.stage_peaks_mib.items()}
    chance = 0.1 if target.completed else 0.9
    interval = (peak_mib, peak_mib + (100 if target.job.gpus == 2 else 99))
    return Prediction(query_id, target.state, peak_mib, interval, chance, stages, target.failing_stage)


def test_peak_scores_of_a_known_error(every):
    answers = answered(every, "gpu_count_transfer", short_by_100)
    scores = peak_scores(answers)
    on_two = sum(each.target.completed and each.target.job.gpus == 2 for each in answers)
    for block in (scores, *scores["per_stage"].values()):
        errors = (block["mean_absolute_error_mib"], block["bias_mib"], block["worst_underestimate_mib"])
        assert (block["peaks"], errors) == (32, (100, -100, 100))
    assert (len(scores["per_stage"]), scores["interval_coverage"]) == (5, on_two / 32)
    assert scores["brier_score"] == pytest.approx(0.01)
    assert (scores["failing_stages"], scores["failing_stage_accuracy"]) == (4, 1)


def test_stages_are_compared_as_each_panel_recorded_them(every):
    def predict(query_id, target):
        prediction = short_by_100(query_id, target)
        old = {Stage.OLD_LOGPROB: target.stage_peaks_mib.get(Stage.REFERENCE_LOGPROB, 0) + 7}
        return replace(prediction, stage_peaks_mib=prediction.stage_peaks_mib | old)

    a100 = peak_scores(answered(every, "family_holdout", predict))["per_stage"]
    assert a100["reference_logprob"]["bias_mib"] == 7 and "old_logprob" not in a100
    mi250x = peak_scores(answered(every, "hardware_transfer", predict))["per_stage"]
    assert mi250x["reference_logprob"]["bias_mib"] == -100 and "weight_sync" not in mi250x


def test_labels_alone_leave_the_other_scores_unknown(every):
    scores = peak_scores(answered(every, "all", lambda key, target: Prediction(key, target.state)))
    assert not any(scores.values())


@given(st.lists(st.sampled_from(PREDICTABLE), min_size=36, max_size=36))
def test_counts_add_up_and_a_method_equals_itself(every, states):
    remaining = iter(states)
    answers = answered(every, "gpu_count_transfer", lambda key, _: Prediction(key, next(remaining)))
    block = label_scores(answers, every.dataset)
    assert sum(block[f"approved_{state}"] for state in PREDICTABLE) == states.count(State.WITHIN_MARGIN)
    assert block["approved_within_margin"] + block["rejected_within_margin"] == block["target_within_margin"]
    low, high = confidence_intervals(answers)["three_state_accuracy"]
    assert low <= block["three_state_accuracy"] <= high
    assert all(
        each["interval"] == [0, 0] for each in paired_differences(answers, answers)["differences"].values()
    )


def test_asking_about_a_case_again_does_not_narrow_the_interval(every):
    answers = answered(every, "all", lambda key, _: Prediction(key, State.WITHIN_MARGIN))
    assert confidence_intervals(answers * 4) == confidence_intervals(answers)
    one_case = [each for each in answers if each.target.case_id == answers[0].target.case_id]
    assert confidence_intervals(one_case)["three_state_accuracy"] is None


def test_a_paired_comparison(every):
    perfect = answered(every, "all", short_by_100)
    reckless = answered(every, "all", lambda key, _: Prediction(key, State.WITHIN_MARGIN))
    found = paired_differences(perfect, reckless)
    assert (found["only_this_correct"], found["only_other_correct"]) == (151, 0)
    accuracy = found["differences"]["three_state_accuracy"]
    assert accuracy["difference"] == pytest.approx(151 / 400) and accuracy["interval"][0] > 0
    assert "mean_absolute_error_mib" not in found["differences"]


MIB = st.floats(0, 1e6)
PREDICTIONS = st.builds(
    Prediction,
    st.just("query-1"),
    st.sampled_from(PREDICTABLE),
    st.none() | MIB,
    st.none() | st.tuples(MIB, MIB).map(lambda ends: tuple(sorted(ends))),
    st.none() | st.floats(0, 1),
    st.dictionaries(st.sampled_from(Stage), MIB, max_size=2),
    st.none() | st.sampled_from(Stage),
    st.booleans(),
    st.booleans(),
)


@given(st.lists(PREDICTIONS, min_size=1, max_size=3), st.sampled_from(["p.csv", "p.json", "p.jsonl"]))
def test_predictions_survive_every_format(tmp_path, predictions, name):
    write_predictions(tmp_path / name, predictions)
    assert list(read_predictions(tmp_path / name).predictions) == predictions
