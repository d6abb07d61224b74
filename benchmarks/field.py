"""The forecast against other people's verl runs that ran or crashed, given as JSON Lines of field records.

Run as `python -m benchmarks.field FILE [--verbose] [--worst-case]`. Nothing is fitted to the records. Those
with FSDP, vLLM and a known model are forecast, at their logged lengths. Where the GPU is unknown, only the
refusals are scored.
"""

import argparse
import json
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from vrambench.api.question import JobOptions, ask, subject_of
from vrambench.errors import InputError
from vrambench.memory.forecast import forecast_reading
from vrambench.spec import Forecast, Profile, State

Record = dict[str, Any]

# A GPU that was inferred from its speed is one of several, and is taken as their usual 80 GB.
_FAMILIES = {"H100/H800/H200": "H100-80GB", "A100/A800": "A100-80GB"}
_ANY_GPU = "H200"


def forecast_record(record: Record, *, worst_case: bool = False) -> Forecast:
    """Raises `InputError` for a record that vrambench cannot read."""
    if not record.get("model_id") or not record.get("framework_version"):
        raise InputError("the model or verl's version is unknown")
    gpu = record.get("gpu", _ANY_GPU)
    options: JobOptions = {
        "text": json.dumps(record["settings"]),
        "framework": "verl",
        "gpu": _FAMILIES.get(gpu, gpu),
        "gpus": record["gpu_count"],
        "model": record["model_id"],
        "verl_version": record["framework_version"],
    }
    if "engine_version" in record:
        options["vllm_version"] = record["engine_version"]
    question = ask(subject_of(None, (), options), profile="shipped")
    reading, logged = question.reading, record.get("lengths", {})
    if {"prompt_mean", "response_mean_max"} <= logged.keys():
        prompt, response = (round(logged.get(key, 0)) or None for key in ("prompt_max", "response_max"))
        profile = Profile(
            logged["prompt_mean"], logged["response_mean_max"], prompt, longest_response=response
        )
        reading = replace(reading, job=reading.job.changed({"lengths.profile": profile}))
    return forecast_reading(reading, question.constants, worst_case=worst_case)


def errors_of(record: Record, result: Forecast) -> list[str]:
    """Each way in which the forecast is wrong. No record gives the host memory that its job could use."""
    ran, crashed = (record["outcome"] == outcome for outcome in ("ran", "memory_failure"))
    fails, known = result.state is State.MEMORY_FAILURE, "gpu" in record
    tests = {
        "Crashed, and called safe": known and crashed and result.safe,
        "Crashed, and forecast to run": known and crashed and not fails,
        "Ran, and forecast to fail": known and ran and fails,
        "Ran, and refused": ran and bool(result.refusals),
    }
    return [name for name, wrong in tests.items() if wrong]


def _detail(record: Record, result: Forecast) -> str:
    parts = ["GPU unknown"]
    if "gpu" in record:
        peak = f"{result.peak_mib:,.0f} MiB in {result.limiting_stage.value} on {record['gpu']}"
        parts = [result.state.value, peak, *(check.name for check in result.checks if not check.passed)]
    if not record["settings_complete"]:
        parts.append("settings incomplete")
    remark = f" [{record['remark']}]" if "remark" in record else ""
    about = f"{record['id']} (verl {record['framework_version']}, {record['outcome']})"
    return f"{about}: {'; '.join([*parts, *result.refusals])}{remark}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--verbose", action="store_true", help="list every record, with what is unmodelled")
    parser.add_argument("--worst-case", action="store_true", help="ignore the logged lengths")
    arguments = parser.parse_args()
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    lists: dict[str, list[str]] = defaultdict(list)
    for record in map(json.loads, arguments.file.read_text(encoding="utf-8").splitlines()):
        stack = record["framework"], record["trainer"].removesuffix("2"), record.get("engine")
        if stack != ("verl", "fsdp", "vllm"):
            continue
        try:
            result = forecast_record(record, worst_case=arguments.worst_case)
        except InputError as error:
            lists["Not read"].append(f"{record['id']}: {error!s:.140}")
            continue
        seen = {"records": True, "refused": bool(result.refusals), "unmodelled": bool(result.unmodelled)}
        if "gpu" in record:
            seen |= {result.state.value: True, "safe": result.safe}
        counts[record["outcome"] + ("" if "gpu" in record else ", GPU unknown")].update(
            name for name, true in seen.items() if true
        )
        for error_name in errors_of(record, result):
            lists[error_name].append(_detail(record, result))
        if arguments.verbose:
            lists["All"].append("\n  - ".join([_detail(record, result), *result.unmodelled]))

    columns = ("records", "within_margin", "above_margin", "memory_failure", "safe", "refused", "unmodelled")
    print(f"| Outcome | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for outcome, count in sorted(counts.items()):
        print(f"| {outcome} | {' | '.join(str(count[column]) for column in columns)} |")
    for title, lines in sorted(lists.items()):
        print(f"\n{title}: {len(lines)}", *(f"- {line}" for line in lines), sep="\n")


if __name__ == "__main__":
    main()
