"""The forecast's accuracy, always with constants fitted without the rows being scored.

Run as `python -m benchmarks.accuracy [--json]`. It reads the bundled release, leaderboard and replay.
"""

import json
import sys
from typing import Any

import vrambench
from benchmarks.markdown import table
from vrambench.bench.accuracy import held_out_trials, summarize
from vrambench.bench.rules.timeline import TimelineRule
from vrambench.files.locations import bundled

# Each test in words, and the best result that the study published for it.
_TESTS = {
    "400_queries": ("The 400 queries, fitted on each task's sources", "91.5%"),
    "family_folds": ("Three model families, each left out", "83 of 90; 888 to 2,331 MiB"),
    "a100_panels": ("Each A100 panel left out, with the same settings elsewhere", "1,534 MiB on one panel"),
    "7b": ("All 7B runs left out, scored on A100", "3,722 MiB; 9 failures approved"),
    "7b_mi250x": ("All 7B runs left out, scored on MI250X", ""),
    "mi250x_models": ("MI250X, each model left out on both GPUs, 7B included", ""),
}
_TRACKS = ("size_transfer", "adaptation_transfer", "hardware_transfer", "zero_shot")
_RULES = ("tune", "bisection", "source_copy", "headroom_guard", "direct_screen")
_PANELS = {"six_level": "the six-level grids", "7b": "7B", "mi250x": "MI250X"}
_BUDGET = 3


def figures() -> dict[str, dict[str, Any]]:
    """Each test's results."""
    results = {}
    for name, track in (("400_queries", "all"), ("family_folds", "family_holdout")):
        report = vrambench.evaluate(TimelineRule, track=track)
        overall, peaks = report["overall"], report["peaks"]["overall"]
        kept = ("queries", "correct_three_state", "approved_memory_failure", "approved_above_margin")
        results[name] = {key: overall[key] for key in kept} | {
            "settings": overall["queries"],
            "labels_right": overall["three_state_accuracy"],
            "failures": overall["target_memory_failure"],
            "mean_error_mib": peaks["mean_absolute_error_mib"],
            "worst_underestimate_mib": peaks["worst_underestimate_mib"],
            "interval_coverage": peaks["interval_coverage"],
        }
    trials = held_out_trials(vrambench.load_dataset())
    results |= {name: summarize(each) for name, each in trials.items()}
    # The 7B runs on MI250X are among mi250x_models too.
    pooled = summarize([trial for name, each in trials.items() if name != "7b_mi250x" for trial in each])
    return results | {"pooled": {key: pooled[key] for key in ("peaks", "interval_coverage")}}


def _accuracy(found: dict[str, dict[str, Any]]) -> str:
    rows = (
        (
            *_TESTS[name],
            f"{each['labels_right'] * each['settings']:.0f} of {each['settings']}",
            f"{each['approved_memory_failure']} of {each['failures']}",
            each["approved_above_margin"],
            f"{each['mean_error_mib']:,.0f}",
            f"{each['worst_underestimate_mib']:,.0f}",
            f"{each['interval_coverage']:.1%}",
        )
        for name in _TESTS
        for each in [found[name]]
    )
    header = (
        "Test | Best published | Labels right | Failures approved | Above-margin approved | Error, MiB "
        "| Worst underestimate, MiB | In the 90% interval"
    )
    a100, pooled = found["a100_panels"], found["pooled"]
    rollout, update, sync = a100["stage_errors"].values()
    return f"""{table(header, rows)}

On the A100 panels, {a100["usable_approved"]:.1%} of the usable settings are approved, and \
{a100["terminal_stage_right"]:.0%} of the failed runs died in the `limiting_stage`.
The rollout, update and weight-sync peaks are off by {rollout:.1%}, {update:.1%} and {sync:.1%}.
Over the panels and models left out, the interval holds {pooled["interval_coverage"]:.1%} of \
{pooled["peaks"]} peaks."""


def _headline(found: dict[str, dict[str, Any]]) -> str:
    def approved(name: str) -> str:
        count = found[name]["approved_memory_failure"]
        return f"{count or 'no'} failure{'s' * (count > 1)} approved"

    def off(name: str) -> str:
        return f"Peak off by {found[name]['mean_error_mib']:,.0f} MiB, {approved(name)}"

    right = f"{found['400_queries']['labels_right']:.1%} right, {approved('400_queries')}"
    rows = (
        ("The 400 benchmark queries", right, "91.5%"),
        ("A model family left out of the fit", off("family_folds"), "888 to 2,331 MiB"),
        ("All 7B runs left out of the fit, on A100", off("7b"), "3,722 MiB, 9 failures approved"),
        ("Each model left out of the fit, on MI250X", off("mi250x_models"), ""),
    )
    return table("Retrospective test | vrambench | Best published", rows)


def _tracks() -> str:
    tracks, rows = json.loads(bundled("baselines", "leaderboard.json").read_bytes())["tracks"], []
    for track in _TRACKS:
        methods = {row["method"]: row for row in tracks[track]}
        own, copy = methods["timeline"], methods.get("donor_copy")
        copied = f"{copy['three_state_accuracy']:.1%}, {copy['approved_memory_failure']}" if copy else ""
        right, error = f"{own['three_state_accuracy']:.1%}", f"{own['mean_absolute_error_mib']:,.0f}"
        rows.append((f"`{track}`", right, own["approved_memory_failure"], error, copied))
    return table(
        "Track | Labels right | Failures approved | Error, MiB | Copying: right, failures approved", rows
    )


def replay_cells(row: dict[str, Any]) -> tuple[object, ...]:
    """Usable settings found, failures and above-margin settings approved, and GPU time."""
    approved = row["approved_known_memory_failure"], row["approved_above_margin"]
    return f"{row['within_margin_recall']:.1%}", *approved, f"{row['gpu_time_share']:.1%}"


REPLAY_COLUMNS = "Usable settings found | Failures approved | Above-margin approved | GPU time"


def _replay() -> str:
    summary = json.loads(bundled("baselines", "replay.json").read_bytes())["summary"]
    found = {(r["panel"], r["rule"]): r for r in summary if r["budget_target_attempts_per_case"] == _BUDGET}
    rows = [(f"`{rule}`", *replay_cells(found["pooled", rule])) for rule in _RULES]
    rows += [
        (f"`tune`, on {title} alone", *replay_cells(found[name, "tune"])) for name, title in _PANELS.items()
    ]
    return table(f"Rule | {REPLAY_COLUMNS}", rows)


def blocks() -> dict[str, str]:
    """The manual's tables, by name."""
    found = figures()
    return {
        "headline": _headline(found),
        "accuracy": _accuracy(found),
        "tracks": _tracks(),
        "replay": _replay(),
    }


if __name__ == "__main__":
    print(json.dumps(figures(), indent=2) if "--json" in sys.argv else "\n\n".join(blocks().values()))
