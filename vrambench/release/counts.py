"""The counts of a release, computed from its tables and tasks, under the original manifest's names."""

from typing import Any

from vrambench.bench.suite import Suite
from vrambench.bench.tasks import PUBLISHED_TRACKS
from vrambench.dataset.model import BENCHMARK, Dataset
from vrambench.spec import State
from vrambench.study.accounting import count, imported_slots, label_targets
from vrambench.study.importing import imported_designs
from vrambench.study.matrix import expand

CONTRIBUTED = "contributed"  # the panel of runs that were added to the study's
PROSPECTIVE = ("estimation", "host_capacity")
_DECISION = "decision"
_REVIEW_CONTROL = "batch_logging_control"  # the study that the original manifest counts apart


def release_counts(dataset: Dataset, suite: Suite) -> dict[str, Any]:
    """Those that the data is there for."""
    runs = dataset.runs
    return {
        **_benchmark_counts(dataset, suite),
        **_decision_counts(dataset, suite),
        **_prospective_counts(dataset),
        "configurations": len(dataset.configurations),
        "labelled_configurations": len(dataset.labelled),
        "runs": len(runs),
        "contributed_runs": sum(run.panel == CONTRIBUTED for run in runs),
        "stage_peaks": sum(len(run.stage_peaks_mib) + len(run.other_peaks_mib) for run in runs),
        "tasks": len(suite.tasks),
        "queries": sum(len(task.queries) for task in suite.tasks),
    }


def _benchmark_counts(dataset: Dataset, suite: Suite) -> dict[str, int]:
    tasks = [task for task in suite.tasks if task.track in PUBLISHED_TRACKS]
    curated = [each for each in dataset.configurations if each.panel == BENCHMARK]
    principal = [each for each in curated if each.study != _REVIEW_CONTROL]
    control = [each for each in curated if each.study == _REVIEW_CONTROL]
    return {
        "benchmark_tasks": len(tasks),
        "benchmark_queries": sum(len(task.queries) for task in tasks),
        "distinct_benchmark_target_configurations": len({q.target for task in tasks for q in task.queries}),
        "curated_eligible_processes": sum(each.eligible_runs for each in curated),
        "curated_recorded_attempts": sum(each.recorded_attempts for each in curated),
        "principal_processes": sum(each.eligible_runs for each in principal),
        "original_recorded_attempts": sum(each.recorded_attempts for each in principal),
        "review_control_completed_processes": sum(each.eligible_runs for each in control if each.completed),
        "review_control_attempted_processes": sum(each.recorded_attempts for each in control),
    }


def _decision_counts(dataset: Dataset, suite: Suite) -> dict[str, int]:
    if suite.design is None:
        return {}
    candidates = [candidate for case in suite.design.cases for candidate in case.candidates]
    runs = [run for each in dataset.configurations if each.panel == _DECISION for run in each.runs]
    return {
        "decision_cases": len(suite.design.cases),
        "decision_candidates": len(candidates),
        "decision_planned_slots": sum(1 + len(each.evaluation_slots) for each in candidates),
        "decision_recorded_attempts": len(runs),
        "decision_validated_memory_outcomes": sum(run.state is not State.UNRESOLVED for run in runs),
    }


def _prospective_counts(dataset: Dataset) -> dict[str, dict[str, int]]:
    counts = {}
    for name, protocol in imported_designs(dataset, None).items():
        if name in PROSPECTIVE:
            matrix = expand(protocol)
            slots = tuple(imported_slots(protocol, matrix, dataset))
            counts[f"{name}_counts"] = count(matrix, slots, label_targets(name, matrix, slots))
    return counts
