"""What a method may see, as JSON in the study's layout, for estimators in any language."""

from typing import Any

from vrambench.bench.benchmark import Benchmark
from vrambench.dataset.model import Configuration
from vrambench.spec import Run


def export_inputs(benchmark: Benchmark) -> list[dict[str, Any]]:
    """One object for each task: its sources with their measurements, and its targets with settings alone."""
    by_id = benchmark.dataset.by_id
    return [
        {
            "task_id": task.task_id,
            "track": task.track,
            "source": [_source(by_id[key]) for key in task.sources],
            "targets": [
                {
                    "query_id": question.query_id,
                    "matched_source_configuration_id": question.matched_source,
                    "settings": _settings(by_id[question.target]),
                    "job": by_id[question.target].job.to_dict(),
                }
                for question in task.queries
            ],
        }
        for task in benchmark.tasks
    ]


def _settings(configuration: Configuration) -> dict[str, str]:
    return {"configuration_id": configuration.id, "case_id": configuration.case_id} | configuration.settings


def _source(source: Configuration) -> dict[str, Any]:
    # Text, as in the published outcomes.csv, so that one reader serves every track.
    measurements = source.published or {
        "configuration_id": source.id,
        "observed_state": source.state.value,
        "eligible_processes": str(source.eligible_runs),
        "max_completed_run_peak_mib": "" if source.peak_mib is None else str(source.peak_mib),
        "recorded_attempts": str(source.recorded_attempts),
    }
    return {
        "settings": _settings(source),
        "measurements": measurements,
        "job": source.job.to_dict(),
        "runs": [_run(run) for run in source.runs],
    }


def _run(run: Run) -> dict[str, Any]:
    names = ("run_id", "seed", "state", "observed_peak_mib", "stage_peaks_mib", "failure_kind")
    return {name: getattr(run, name) for name in (*names, "terminal_stage", "elapsed_seconds")}
