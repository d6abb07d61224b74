"""How well the forecast does on runs that its constants were not fitted to."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vrambench.bench.scoring.labels import average
from vrambench.dataset.model import Dataset
from vrambench.fitting.equations import Repeats, settings_of, stage_peaks_mib
from vrambench.fitting.fit import fit_constants
from vrambench.memory.forecast import forecast
from vrambench.spec import PREDICTABLE, Forecast, Job, Run, Schedule, Stage, State

_LARGE_PARAMETERS = 5e9
_SCORED_STAGES = (Stage.ROLLOUT, Stage.ACTOR_UPDATE, Stage.WEIGHT_SYNC)


@dataclass(frozen=True, slots=True)
class Trial:
    """A setting, and its forecast from constants that saw none of its runs."""

    setting: Repeats
    forecast: Forecast

    @property
    def truth(self) -> State:
        """The worst outcome of the setting's runs."""
        return max((run.state for run in self.setting.runs), key=PREDICTABLE.index)


def hold_out(runs: Sequence[Run], held: Callable[[Run], bool]) -> list[Trial]:
    """Forecast the held runs from the rest, less any run of the same settings, however many steps it ran."""
    targets = [run for run in runs if held(run)]
    barred = {_settings(run.job) for run in targets}
    constants = fit_constants(run for run in runs if not held(run) and _settings(run.job) not in barred)
    return [Trial(setting, forecast(setting.job, constants)) for setting in settings_of(targets)]


def _settings(job: Job) -> Job:
    return replace(job, schedule=Schedule())


def _each_left_out(runs: Sequence[Run], key: Callable[[Run], str], among: Iterable[Run]) -> list[Trial]:
    scored = {run.run_id for run in among}
    trials = []
    for value in sorted({key(run) for run in runs if run.run_id in scored}):
        found = hold_out(runs, lambda run, value=value: key(run) == value)  # type: ignore[misc]
        trials += [trial for trial in found if trial.setting.runs[0].run_id in scored]
    return trials


def _is_large(run: Run) -> bool:
    return run.job.model.parameters > _LARGE_PARAMETERS


def held_out_trials(dataset: Dataset) -> dict[str, list[Trial]]:
    """Each A100 panel and each MI250X model, left out in turn; and all the 7B runs, scored on each GPU.

    A model that is left out is left out on both GPUs.
    """
    a100 = [run for run in dataset.runs if run.job.device.vendor == "nvidia"]
    amd = [run for run in dataset.runs if run.job.device.vendor == "amd"]
    large = hold_out(dataset.runs, _is_large)
    return {
        "a100_panels": _each_left_out(a100, lambda run: run.panel, a100),
        "7b": [trial for trial in large if trial.setting.job.device.vendor == "nvidia"],
        "7b_mi250x": [trial for trial in large if trial.setting.job.device.vendor == "amd"],
        "mi250x_models": _each_left_out(dataset.runs, lambda run: run.job.model.name, amd),
    }


def summarize(trials: Sequence[Trial]) -> dict[str, Any]:
    """Labels count settings. Peaks count those whose every run completed, against their highest."""
    approved = [trial for trial in trials if trial.forecast.state is State.WITHIN_MARGIN]
    usable = [trial for trial in trials if trial.truth is State.WITHIN_MARGIN]
    peaks = [
        (trial.forecast, trial.setting.peak_mib)
        for trial in trials
        if trial.setting.peak_mib is not None and not trial.setting.failed
    ]
    died = [
        trial.forecast.limiting_stage is run.terminal_stage
        for trial in trials
        for run in trial.setting.runs
        if run.state is State.MEMORY_FAILURE and run.terminal_stage
    ]
    return {
        "settings": len(trials),
        "labels_right": average(trial.forecast.state is trial.truth for trial in trials),
        "failures": sum(trial.truth is State.MEMORY_FAILURE for trial in trials),
        "approved_memory_failure": sum(trial.truth is State.MEMORY_FAILURE for trial in approved),
        "approved_above_margin": sum(trial.truth is State.ABOVE_MARGIN for trial in approved),
        "usable_approved": average(trial.forecast.state is State.WITHIN_MARGIN for trial in usable),
        "peaks": len(peaks),
        "mean_error_mib": average(abs(result.peak_mib - peak) for result, peak in peaks),
        "worst_underestimate_mib": max((peak - result.peak_mib for result, peak in peaks), default=None),
        "interval_coverage": average(
            result.interval_mib[0] <= peak <= result.interval_mib[1] for result, peak in peaks
        ),
        "stage_errors": {stage.value: _stage_error(trials, stage) for stage in _SCORED_STAGES},
        "terminal_stage_right": average(died),
    }


def _stage_error(trials: Sequence[Trial], stage: Stage) -> float | None:
    measured = ((trial, stage_peaks_mib(trial.setting).get((stage,))) for trial in trials)
    return average(abs(trial.forecast.stages[stage].peak_mib / peak - 1) for trial, peak in measured if peak)
