"""The forecast on other people's runs, from the stored scores of the field tracks.

Run as `python -m benchmarks.field`, after `vrambench leaderboard --output-dir baselines`.
"""

import json
from typing import Any

from benchmarks.markdown import table
from vrambench.files.locations import bundled

_TRACKS = ("field_peak", "field_outcome", "engine_cache")


def _scores(rule: str) -> dict[str, Any]:
    return json.loads(bundled("baselines", "field", "scores", f"{rule}.json").read_bytes())["per_track"]


def _answered(scores: dict[str, Any]) -> str:
    return f"{scores['answered']} of {scores['queries']}"


def blocks() -> dict[str, str]:
    """The tables of the README and the figures."""
    ours, trees = _scores("timeline"), _scores("lightgbm")
    peak, outcome, cache = (ours[track]["stock"] for track in _TRACKS)
    modelled = ours["engine_cache"]["stock_modelled"]
    approved = outcome["approved_memory_failure"] + outcome["approved_host_oom"]
    error = peak["median_error_over_sources_answered"]
    headline = [
        (
            "torch's allocated peak",
            _answered(peak),
            f"{error:.1%} off, the median over {peak['sources']} sources; "
            f"{peak['interval_coverage']:.0%} in the 90% interval; "
            f"{peak['ran_called_failure']} called a failure",
        ),
        (
            "vLLM's KV cache",
            _answered(cache),
            f"{cache['mean_absolute_error_gib']:.2f} GiB off; "
            f"{modelled['mean_absolute_error_gib']:.2f} on the {modelled['answered']} wholly modelled",
        ),
        (
            "Ran or crashed, from the settings alone",
            _answered(outcome),
            f"{approved} of {outcome['failed']} crashes approved; "
            f"{outcome['ran_called_failure']} of {outcome['ran']} runs called a failure at their caps",
        ),
    ]
    tracks = [
        (f"`{track}`", _answered(ours[track]), f"{ours[track]['score']:.1%}", f"{trees[track]['score']:.1%}")
        for track in _TRACKS
    ]
    return {
        "field": table("Stock runs on a known card | Answered | Retrospective result", headline),
        "field-tracks": table("Track | Answered | `timeline` | `lightgbm`", tracks),
    }


if __name__ == "__main__":
    print(*blocks().values(), sep="\n\n")
