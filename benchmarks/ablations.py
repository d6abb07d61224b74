"""What the accuracy figures rest on: each of them again, with one ingredient taken away.

Run as `python -m benchmarks.ablations`; it prints a Markdown table. The product has no switch for any of
this, so the ingredients are patched out here, by the names below. A name that is gone is an error.
"""

import argparse
import random
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pkgutil import resolve_name
from statistics import mean, median
from typing import Any
from unittest.mock import patch

import vrambench
from benchmarks.calibration import score_draw, starting_point
from benchmarks.markdown import table
from vrambench.bench.accuracy import hold_out, summarize
from vrambench.bench.benchmark import open_benchmark
from vrambench.bench.predictor import Prediction, TaskView
from vrambench.bench.rules.timeline import TimelineRule
from vrambench.catalog.workloads import WORKLOADS
from vrambench.memory.constants import PRIORS, Stack
from vrambench.spec import Job, Profile, State

WRAPPING_TERM = "vrambench.memory.trainers.fsdp.fragmentation_mib"  # where it is used
AMPLE_GAPS = "vrambench.memory.step._AMPLE_GAPS"
MI250X_CONSTANTS = ("shards_kept", "cache_kept")
STARTING_VALUES = "vrambench.memory.constants._UNFITTED"
SOLVER_SPREADS = "vrambench.fitting.solve._SPREADS"

_PINNED = 1e-9  # a spread that lets no constant move
_LARGE_PARAMETERS = 5e9


@contextmanager
def _with(*patches: AbstractContextManager[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_clear_caches)
        for each in patches:
            stack.enter_context(each)
        _clear_caches()
        yield


def _clear_caches() -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith(("vrambench.memory", "vrambench.fitting")):
            for value in vars(module).values():
                if hasattr(value, "cache_clear"):
                    value.cache_clear()


def drawn_priors(seed: int) -> AbstractContextManager[None]:
    """Each prior moved by a normal draw of its stated spread; none is negative."""
    values = {
        name: max(0.0, random.Random(f"{seed}/{name}").gauss(prior.value, prior.spread))
        for name, prior in PRIORS.items()
    }
    return _with(patch(STARTING_VALUES, Stack(values)))


def half_the_caps() -> AbstractContextManager[None]:
    """What someone who has not seen the study's logged lengths might guess."""
    halved = {
        name: replace(each, profile=Profile(each.max_prompt / 2, each.max_response / 2))
        for name, each in WORKLOADS.items()
    }
    return _with(patch.dict(WORKLOADS, halved))


def without_wrapping() -> AbstractContextManager[None]:
    return _with(patch(WRAPPING_TERM, lambda *_, **__: 0.0))


def without_settling() -> AbstractContextManager[None]:
    """No gaps are ever ample enough for Adam's state to settle in them."""
    return _with(patch(AMPLE_GAPS, 1e12))


def without_mi250x_constants() -> AbstractContextManager[None]:
    """They stay at zero, in the fit and in the interval."""
    pinned = {name: PRIORS[name]._replace(value=0, spread=_PINNED) for name in MI250X_CONSTANTS}
    spreads = resolve_name(SOLVER_SPREADS).copy()
    spreads[[list(PRIORS).index(name) for name in pinned]] = _PINNED
    return _with(patch.dict(PRIORS, pinned), patch(SOLVER_SPREADS, spreads), patch(STARTING_VALUES, Stack()))


class PriorsAlone(TimelineRule):
    """The forecast, shown no run."""

    def predict(self, task: TaskView) -> Iterable[Prediction]:
        return super().predict(replace(task, sources=()))


class UtilizationPlusConstant:
    """The peak is vLLM's share of the card, and the median of what the task's sources took beyond theirs."""

    def predict(self, task: TaskView) -> Iterable[Prediction]:
        beyond = median(each.peak_mib - _share_mib(each.job) for each in task.sources if each.completed)
        for query in task.queries:
            job, peak = query.job, _share_mib(query.job) + beyond
            fits = State.WITHIN_MARGIN if peak <= job.limit_mib else State.ABOVE_MARGIN
            yield Prediction(
                query.query_id, State.MEMORY_FAILURE if peak > job.device.capacity_mib else fits, peak
            )


def _share_mib(job: Job) -> float:
    return job.rollout.utilization * job.device.capacity_mib


def _scores(rule: type) -> tuple[int, float, int]:
    report = vrambench.evaluate(rule)
    overall, error = report["overall"], report["peaks"]["overall"]["mean_absolute_error_mib"]
    return overall["correct_three_state"], error, overall["approved_memory_failure"]


def queries(rule: type = TimelineRule) -> str:
    return "{} right; {:,.0f} MiB; {} failures approved".format(*_scores(rule))


def _range(values: Sequence[float]) -> str:
    return " to ".join(f"{value:,.0f}" for value in sorted({min(values), max(values)}))


def queries_from_drawn_priors(draws: int) -> str:
    scores = []
    for seed in range(draws):
        with drawn_priors(seed):
            scores.append(_scores(TimelineRule))
    right, error, approved = map(_range, zip(*scores, strict=True))
    return f"{right} right; {error} MiB; {approved} failures approved"


def large_left_out(vendor: str) -> str:
    runs = [run for run in vrambench.load_dataset().runs if run.job.device.vendor in ("nvidia", vendor)]
    trials = hold_out(runs, lambda run: run.job.model.parameters > _LARGE_PARAMETERS)
    found = summarize([trial for trial in trials if trial.setting.job.device.vendor == vendor])
    return "{mean_error_mib:,.0f} MiB; {approved_memory_failure} of {failures} failures approved".format(
        **found
    )


def three_runs(draws: int) -> str:
    start, runs = starting_point()
    scores = [score_draw(start, runs, 3, seed) for seed in range(draws)]
    wrong, crashes = sum(each.crashes_called_safe for each in scores), sum(each.crashes for each in scores)
    return f"{mean(each.error_mib for each in scores):,.0f} MiB; {wrong} of {crashes} crashes called safe"


def rows(prior_draws: int, calibration_draws: int) -> Iterator[tuple[str, str, str, str]]:
    """The test, the change, and the result without and with it."""
    test, whole = "The 400 queries", queries()
    yield test, "The priors alone, with no fit", whole, queries(PriorsAlone)
    change = f"Priors drawn from their stated spread, then fitted; {prior_draws} draws"
    yield test, change, whole, queries_from_drawn_priors(prior_draws)
    with half_the_caps():
        yield test, "Lengths at half the caps, in place of the study's logged means", whole, queries()
    yield test, "No model: `gpu_memory_utilization` plus a constant", whole, queries(UtilizationPlusConstant)

    for vendor, gpu, ablation, change in (
        ("nvidia", "A100", without_wrapping, "No fragmentation from FSDP's wrapping"),
        ("amd", "MI250X", without_settling, "Adam's state does not settle in FSDP's gaps"),
    ):
        whole = large_left_out(vendor)
        with ablation():
            yield f"All 7B runs left out, on {gpu}", change, whole, large_left_out(vendor)

    test = f"Calibration on three MI250X runs; {calibration_draws} draws"
    whole, names = three_runs(calibration_draws), " and ".join(f"`{name}`" for name in MI250X_CONSTANTS)
    with without_mi250x_constants():
        yield test, f"Without {names}, written for MI250X", whole, three_runs(calibration_draws)


def blocks(prior_draws: int = 5, calibration_draws: int = 12) -> dict[str, str]:
    """The manual's table, by name."""
    with without_wrapping(), without_settling(), without_mi250x_constants():
        pass  # A name that is gone stops the script now, and not a minute later.
    found = list(rows(prior_draws, calibration_draws))
    for _, change, whole, changed in found:
        if whole == changed:
            sys.exit(f"{change!r} had no effect, so the name that it patches is no longer the one in use.")
    targets = {question.target for _, question in open_benchmark().questions()}
    text = table("Test | Change | As it is | With the change", found)
    return {"ablations": f"{text}\n\nThe 400 queries have {len(targets)} distinct targets."}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--prior-draws", type=int)
    parser.add_argument("--calibration-draws", type=int)
    print(blocks(**vars(parser.parse_args()))["ablations"])
