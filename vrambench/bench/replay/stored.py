"""The built-in rules on the larger panels, as kept in `baselines/`: computing them takes a while."""

from typing import Any

from vrambench.files.locations import bundled
from vrambench.files.schema import read_json

FILE = "replay.json"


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
