"""The forecast against public reports of jobs that ran or crashed, given as JSON Lines.

Run as `python -m benchmarks.reports FILE`. A report has `framework`, `framework_version`, `gpu`, `gpu_count`,
`model_id`, `settings`, `outcome` and `remark`. Nothing is fitted to them.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import vrambench
from vrambench.api.question import JobOptions
from vrambench.spec import State

# The reports are from 2025 and seldom give a release; these were current for most of that year.
_VERL, _TRL, _VLLM = "0.4.1", "0.29.0", {"verl": "0.8.5", "trl": "0.11.0"}


def _options(report: dict[str, Any]) -> JobOptions:
    framework = report["framework"]
    named = re.search(r"vLLM ([\d.]+\d)", report["framework_version"] or "")
    options: JobOptions = {
        "framework": framework,
        "gpu": report["gpu"],
        "gpus": report["gpu_count"],
        "model": report["model_id"],
        "verl_version": _VERL,
        "trl_version": _TRL,
        "vllm_version": named[1] if named else _VLLM[framework],
    }
    return options | {"workload": "gsm8k"} if "GSM8K" in report["remark"] else options


def main(path: str) -> None:
    """Print one line for each report, and the counts."""
    counts: Counter[str] = Counter()
    for report in map(json.loads, Path(path).read_text(encoding="utf-8").splitlines()):
        if report["gpu"] is None or "Only part of the command" in report["remark"]:
            tally, detail = "not scored", "the GPU or part of the command is unknown"
        else:
            stated = re.search(r"Sequence length (\d+)", report["remark"])
            settings = report["settings"] | ({"max_completion_length": int(stated[1])} if stated else {})
            result = vrambench.predict(None, settings, profile="shipped", **_options(report))
            fails = result.state is State.MEMORY_FAILURE
            tally = f"{report['outcome']}, forecast to {'fail' if fails else 'run'}"
            detail = f"{result.state.value}, {result.peak_mib:,.0f} MiB in {result.limiting_stage.value}"
        counts[tally] += 1
        print(f"{report['id']:28} {tally:34} {detail}")
    print("; ".join(f"{tally}: {count}" for tally, count in sorted(counts.items())))


if __name__ == "__main__":
    main(sys.argv[1])
