"""Usable settings found against the budget, in attempts and in GPU time, on any panel and for any rule."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from vrambench.bench.replay.cases import ReplayCase
from vrambench.bench.replay.policies import SourceRuns
from vrambench.bench.replay.rules import RULES, Policy, Walk, walk
from vrambench.bench.replay.scores import BUDGET, GPU_SECONDS, case_scores, summarise
from vrambench.bench.rules import load_plugin
from vrambench.bench.scoring.labels import ratio
from vrambench.dataset.model import Dataset
from vrambench.errors import InputError, VrambenchError
from vrambench.files.locations import bundled
from vrambench.files.schema import read_json

POOLED = "pooled"
BUILT_IN = {name: f"{rule.__module__}:{rule.__name__}" for name, rule in RULES.items()} | {
    "bisection": "vrambench.bench.replay.policies:Bisection",
    "tune": "vrambench.bench.replay.policies:Tune",
}

_ENTRY_POINTS = "vrambench.policies"
_BUDGETS = (0, 1, 2, 3, 4, 6)
FILE = "replay.json"  # in baselines/, since the larger panels take a while


def load_rules(names: Iterable[str]) -> dict[str, Callable[[], Policy]]:
    """Built-in rules, installed ones, and those given as `package.module:Class`."""
    return {name: load_plugin(name, BUILT_IN, _ENTRY_POINTS, "next_screen") for name in names}


def replay_panels(
    panels: Mapping[str, Sequence[ReplayCase]],
    dataset: Dataset,
    rules: Mapping[str, Callable[[], Policy]],
    budgets: Sequence[int] = (),
) -> dict[str, Any]:
    """Each rule at each budget: on each panel, pooled if there are several, and case by case.

    The last of the usual budgets lets a rule screen every candidate, and so shows where it stops by itself.
    """
    most = max(len(case.candidates) for cases in panels.values() for case in cases)
    budgets = sorted(set(budgets or (*(budget for budget in _BUDGETS if budget < most), most)))

    @cache
    def without(model: str) -> SourceRuns:
        return SourceRuns([run for run in dataset.runs if run.job.model.name != model])

    summary: list[dict[str, Any]] = []
    per_case = []
    for name, rule in rules.items():
        for budget in budgets:
            head = {"rule": name, BUDGET: budget}
            rows = {
                panel: [
                    {"panel": panel} | head | case_scores(case, _walk(name, rule, case, budget, without))
                    for case in cases
                ]
                for panel, cases in panels.items()
            }
            every = [row for own in rows.values() for row in own]
            rows |= {POOLED: every} if len(rows) > 1 else {}
            summary += [{"panel": panel} | head | _summed(own) for panel, own in rows.items()]
            per_case += every
    summary.sort(key=lambda row: [*panels, POOLED].index(row["panel"]))
    return {"format_version": 1, "summary": summary, "per_case": per_case, "references": []}


def _walk(
    name: str, make: Callable[[], Policy], case: ReplayCase, budget: int, without: Callable[[str], SourceRuns]
) -> Walk:
    try:
        rule = make()
        if prepare := getattr(rule, "prepare", None):
            prepare(without(case.candidates[0].option.job.model.name))
        return walk(case, rule, budget)
    except VrambenchError as error:
        raise InputError(f"{name}, on {case.case_id}: {error}") from error
    except Exception as error:
        if name in BUILT_IN:
            raise
        raise InputError(f"{name} failed on {case.case_id}: {type(error).__name__}: {error}") from error


def _summed(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    total = summarise(rows)
    total |= {name: sum(row[name] for row in rows) for name in ("memory_failure_targets", *GPU_SECONDS)}
    return total | {
        "within_margin_recall": ratio(total["approved_within_margin"], total["within_margin_targets"]),
        "gpu_time_share": ratio(total["spent_gpu_seconds"], total["screen_all_gpu_seconds"]),
    }


def budget_rows() -> list[dict[str, Any]]:
    """The `summary` of `vrambench replay --panel all`: a row for each panel, rule and budget.

    `panel` is `six_level`, `7b`, `mi250x` or `pooled`. `within_margin_recall` is the share of usable settings
    found, for `budget_target_attempts_per_case` or for `gpu_time_share`.
    """
    rows: list[dict[str, Any]] = read_json(bundled("baselines", FILE))["summary"]
    return rows


def brief(report: dict[str, Any]) -> dict[str, Any]:
    """A report as it is stored: without its thousands of single cases."""
    return report | {"per_case": []}
