"""The forecast beside the memory that a framework's authors state for their own runs.

Run as `python -m benchmarks.stated_memory`. Every such run completed. None says how its figure was read or
how long its sequences were, so the forecast is at the caps, and is set against it in two ways.
"""

from statistics import median

from benchmarks.markdown import table
from vrambench.dataset.field import load_field
from vrambench.dataset.field_jobs import reading_of, why_no_job
from vrambench.memory.forecast import forecast_reading
from vrambench.spec import State

FRAMEWORKS = ("easyr1", "ms-swift")


def blocks() -> dict[str, str]:
    """A row for each run, and one for each framework."""
    rows, totals = [], []
    for name in FRAMEWORKS:
        records = [each for each in load_field() if each.framework == name and "stated_gib" in each.measured]
        errors, failures, between = [], 0, 0
        for record in records:
            stated = record.measured["stated_gib"]
            if (reading := reading_of(record)) is None:
                rows.append((record.id, f"{stated:g}", "", "", "", str(why_no_job(record))))
                continue
            result = forecast_reading(reading)
            peak, climbs = result.peak_mib / 1024, (result.long_run_peak_mib or result.peak_mib) / 1024
            allocated = (result.logged and result.logged.max_memory_allocated_gib) or 0
            errors.append(abs(peak / stated - 1))
            failures += result.state is State.MEMORY_FAILURE or bool(result.refusals)
            between += allocated <= stated <= climbs
            figures = (f"{value:.1f}" for value in (peak, allocated, climbs))
            rows.append((record.id, f"{stated:g}", *figures, result.state.value))
        if errors:
            answered = f"{len(errors)} of {len(records)}"
            totals.append((name, answered, str(failures), f"{median(errors):.0%}", str(between)))
    return {
        "stated-runs": table("Run | Stated, GiB | Peak | Allocated | May climb to | State", rows),
        "stated": table(
            "Framework | Answered | Called a failure | Peak off, median | Between allocated and climb",
            totals,
        ),
    }


if __name__ == "__main__":
    print(*blocks().values(), sep="\n\n")
