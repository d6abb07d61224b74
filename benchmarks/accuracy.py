"""The forecast's accuracy, always with constants fitted without the rows being scored.

Run as `python benchmarks/accuracy.py [--json]`. It reads only the bundled release.
"""

import json
import sys
from typing import Any

import vrambench
from vrambench.bench.accuracy import held_out_trials, summarize
from vrambench.bench.rules.timeline import TimelineRule


def figures() -> dict[str, dict[str, Any]]:
    """Each test's results."""
    results = {}
    for name, track in (("400_queries", "all"), ("family_folds", "family_holdout")):
        report = vrambench.evaluate(TimelineRule, track=track)
        kept = ("queries", "correct_three_state", "approved_memory_failure", "approved_above_margin")
        results[name] = {key: report["overall"][key] for key in kept}
        results[name]["mean_error_mib"] = report["peaks"]["overall"]["mean_absolute_error_mib"]
    trials = held_out_trials(vrambench.load_dataset())
    results |= {name: summarize(each) for name, each in trials.items()}
    # The 7B runs on MI250X are among mi250x_models too.
    pooled = summarize([trial for name, each in trials.items() if name != "7b_mi250x" for trial in each])
    return results | {"pooled": {key: pooled[key] for key in ("peaks", "interval_coverage")}}


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_shown(each)}" for key, each in value.items())
    if isinstance(value, float):
        return f"{value:.1%}" if value <= 1 else f"{value:,.0f}"
    return "-" if value is None else str(value)


if __name__ == "__main__":
    found = figures()
    if "--json" in sys.argv:
        print(json.dumps(found, indent=2))
    else:
        for test, values in found.items():
            print(test, *(f"  {key:26} {_shown(value)}" for key, value in values.items()), sep="\n")
