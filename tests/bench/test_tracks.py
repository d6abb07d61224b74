import json
from collections import Counter
from dataclasses import fields, replace
from hashlib import sha256

from vrambench.bench.benchmark import export_inputs
from vrambench.bench.predictor import Query
from vrambench.bench.replay.panels import PANELS, panel_cases
from vrambench.bench.tasks import HARDER_TRACKS
from vrambench.dataset.load import load_dataset
from vrambench.files.locations import bundled
from vrambench.spec import Schedule


def sides(every, track):
    by_id = every.dataset.by_id
    for task in every.narrowed(track).tasks:
        yield [by_id[key].job for key in task.sources], [by_id[each.target].job for each in task.queries]


def test_the_default_is_the_400_published_queries(every):
    published = every.narrowed("all")
    assert (len(published.tasks), len(list(published.questions()))) == (52, 400)
    sizes = Counter(task.track for task, _ in every.questions())
    assert [sizes[track] for track in HARDER_TRACKS] == [90, 93, 113, 16, 453]


def test_tasks_panels_and_ids_are_those_of_the_first_release():
    """The digests are of edbfa65. Predictions and scores that people have stored depend on all three."""

    def digest(parts, between):
        return sha256(between.join(parts).encode()).hexdigest()[:16]

    files = sorted(bundled("tasks").glob("*.json"))
    assert digest((path.read_text(encoding="utf-8") for path in files), "") == "4774f75e61b68a6f"
    dataset = load_dataset()
    first = (each for each in dataset.configurations if each.panel != "mi250x_7b")
    assert digest((f"{each.id}:{each.job.id}" for each in first), " ") == "27714eb2a4cd296b"
    panels = {
        name: [
            f"{case.case_id} {each.option.candidate_id}"
            for case in panel_cases(name, dataset)
            for each in case.candidates
        ]
        for name in PANELS
    }
    assert {name: digest(lines, "\n") for name, lines in panels.items()} == {
        "six_level": "af46cb45489fd095",
        "7b": "f3596884dbc3061a",
        "mi250x": "7b4bf893df88e2e6",
    }


def test_no_setting_is_on_both_sides_of_a_task(every):
    for sources, targets in sides(every, "every"):
        assert not set(sources) & set(targets)
    for track in HARDER_TRACKS:
        for pair in sides(every, track):
            # Not even when the run is only longer or shorter.
            sources, targets = ({replace(job, schedule=Schedule()) for job in side} for side in pair)
            assert not sources & targets


def test_each_track_crosses_the_line_that_it_names(every):
    crossed = {
        "size_transfer": lambda job: job.model.parameters > 4e9,
        "hardware_transfer": lambda job: job.device.vendor == "amd",
        "adaptation_transfer": lambda job: job.trainer.lora_rank == 0 or job.trainer.critic is not None,
        "zero_shot": lambda job: True,
    }
    for track, is_target in crossed.items():
        for sources, targets in sides(every, track):
            assert all(map(is_target, targets)) and not any(map(is_target, sources))
    for sources, targets in sides(every, "family_holdout"):
        assert (len(sources), len(targets)) == (60, 30)
        assert not {job.model.model_type for job in sources} & {job.model.model_type for job in targets}


def test_a_method_never_sees_a_targets_outcome(every):
    assert [field.name for field in fields(Query)] == ["query_id", "job", "matched_source"]
    for task in every.tasks:
        view = every.view(task)
        assert not {run.configuration_id for run in view.runs} & {each.target for each in task.queries}
        assert all(q.matched_source.id in task.sources for q in view.queries if task.sources)
    targets = json.dumps([task["targets"] for task in export_inputs(every)])
    for word in ("within_margin", "above_margin", "failure", "observed", "peak_mib", '"state"', "mean_"):
        assert word not in targets
