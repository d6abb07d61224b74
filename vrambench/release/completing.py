"""The study's published tables, with what they lack taken from the bundled release.

Those tables hold the benchmark. The later panels, the replay's design and the harder tracks are only bundled.
"""

from dataclasses import replace
from pathlib import Path

from vrambench.bench.benchmark import configurations_of, open_suite
from vrambench.bench.importing import import_published
from vrambench.bench.suite import Suite
from vrambench.bench.tasks import PUBLISHED_TRACKS
from vrambench.dataset.model import BENCHMARK, Configuration, Dataset
from vrambench.dataset.published import joined
from vrambench.dataset.write import dataset_files
from vrambench.release.describe import About, Contents, describe_import, task_files


def import_completed(source: Path, folder: Path, about: About) -> None:
    """Write the release of a published folder. Its `release.json` says what was taken."""
    imported = import_published(source, folder)
    dataset, suite, taken = completed(imported.dataset, imported.suite)
    for name, data in (dataset_files(dataset) | task_files(suite)).items():
        (folder / name).write_bytes(data)
    describe_import(folder, Contents(dataset, suite, replace(about, from_bundled=tuple(taken))))


def completed(dataset: Dataset, suite: Suite) -> tuple[Dataset, Suite, list[str]]:
    """Both, and what was added in words. Nothing is replaced, and another study's tables get nothing."""
    bundled, bundled_suite = open_suite(None)
    if not dataset.by_id.keys() & bundled.by_id.keys():
        return dataset, suite, []
    whole, taken = _with_runs(dataset, bundled)
    labelled = {each.id for each in whole.labelled}
    # A harder track is one set of queries, whichever panels a download has.
    harder = [task for task in bundled_suite.tasks if task.track not in PUBLISHED_TRACKS]
    unusable = {task.track for task in harder if not configurations_of([task]) <= labelled}
    harder = [task for task in harder if task.track not in unusable]
    if tracks := sorted({task.track for task in harder if task not in suite.tasks}):
        taken.append(f"the tracks {', '.join(tracks)}")
    if bundled_suite.design and not suite.design:
        taken.append("the decision design, which replay needs")
    if bundled_suite.figures and not suite.figures:
        taken.append("the scores that the study published for its estimators")
    tasks = [task for task in suite.tasks if task.track not in tracks]
    tasks += [task for task in harder if task.track in tracks]
    design, figures = suite.design or bundled_suite.design, suite.figures or bundled_suite.figures
    return whole, Suite(tuple(sorted(tasks, key=lambda task: task.task_id)), design, figures), taken


def _with_runs(dataset: Dataset, bundled: Dataset) -> tuple[Dataset, list[str]]:
    def lacks_only_runs(own: Configuration) -> bool:
        ours = bundled.by_id.get(own.id)
        return ours is not None and bool(ours.runs) and replace(ours, runs=()) == own

    bare = {each.id for each in dataset.configurations if lacks_only_runs(each)}
    own = tuple(bundled.by_id[each.id] if each.id in bare else each for each in dataset.configurations)
    run_ids = {run.run_id for run in dataset.runs}
    later = (
        each for each in bundled.configurations if each.panel != BENCHMARK and each.id not in dataset.by_id
    )
    absent = Dataset(tuple(each for each in later if run_ids.isdisjoint(run.run_id for run in each.runs)))
    taken = [f"the runs behind {len(bare):,} configurations, whose published outcomes agree"] * bool(bare)
    if panels := sorted({each.panel for each in absent.configurations}):
        counts = f"{len(absent.configurations):,} configurations ({len(absent.runs):,} runs)"
        taken.append(f"{counts} of the panels {', '.join(panels)}")
    return joined([Dataset(own), absent]), taken
