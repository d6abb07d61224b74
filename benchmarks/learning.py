"""How much does one training log teach the forecast of its author's other runs?

Run as `python -m benchmarks.learning`.

For each source of field records with several runs on one stack, each run in turn is the only log of a
profile, which then forecasts PyTorch's allocated peak for the others. The constants begin without that
source's records. The records give no NVML peak, so of that interval only the width is known.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from benchmarks.markdown import table
from vrambench.dataset.field import ALLOCATED, KV_CACHE, FieldRecord, load_field
from vrambench.dataset.field_jobs import job_of
from vrambench.fitting.field import fit_to_field
from vrambench.fitting.learning import learn, run_of_log
from vrambench.memory.constants import Constants, shipped, software_of
from vrambench.memory.forecast import forecast_once
from vrambench.spec import Job, Logged, Run, State


class Score(NamedTuple):
    """One forecast of a run. Widths are of the 90% intervals, as shares of the measured or forecast peak."""

    error: float
    width: float
    covered: bool
    peak_width: float
    called_failure: bool


def logs_by_source() -> dict[str, list[tuple[FieldRecord, Run]]]:
    """The runs that print the counter, as `calibrate` would keep their logs."""
    found = defaultdict(list)
    for record in load_field():
        if record.ran and ALLOCATED in record.measured and (job := job_of(record)) and job.trainer:
            logged = Logged(record.measured[ALLOCATED], kv_cache_gib=record.measured.get(KV_CACHE))
            found[record.source].append((record, run_of_log(job, logged, record.steps)))
    return found


def _score(record: FieldRecord, job: Job, constants: Constants) -> Score:
    result, measured = forecast_once(job, constants, logged=True), record.measured[ALLOCATED]
    low, high = result.logged.interval_gib[ALLOCATED]
    return Score(
        abs((result.logged.max_memory_allocated_gib or 0) / measured - 1),
        (high - low) / measured,
        low <= measured <= high,
        (result.interval_mib[1] - result.interval_mib[0]) / result.peak_mib,
        result.state is State.MEMORY_FAILURE,
    )


def _pairs(logs: Sequence[tuple[FieldRecord, Run]], start: Constants) -> Iterator[tuple[Score, Score]]:
    for record, run in logs:
        taught = learn([run], start)
        for other, job in ((other, each.job) for other, each in logs if other is not record):
            if (job.device.name, software_of(job)) == (run.job.device.name, software_of(run.job)):
                yield _score(other, job, start), _score(other, job, taught)


def _row(name: str, pairs: Sequence[tuple[Score, Score]]) -> tuple[object, ...]:
    means = [[fmean(column) for column in zip(*side, strict=True)] for side in zip(*pairs, strict=True)]
    return name, len(pairs), *(f"{before:.1%} to {after:.1%}" for before, after in zip(*means, strict=True))


def blocks() -> dict[str, str]:
    """The manual's table, by name."""
    rows, every = [], []
    for source, logs in logs_by_source().items():
        if len(logs) > 1:
            start = fit_to_field([each for each in load_field() if each.source != source], shipped())
            if pairs := list(_pairs(logs, start)):
                rows.append(
                    _row(source if all(each.stock for each, _ in logs) else f"{source} (fork)", pairs)
                )
                every += pairs
    header = (
        "Source | Pairs of runs | Error of the allocated peak | Width of its interval | Coverage "
        "| Width of the peak's interval | Ran, and forecast to fail"
    )
    return {"learning": table(header, [*rows, _row("All", every)])}


if __name__ == "__main__":
    print(*blocks().values(), sep="\n\n")
