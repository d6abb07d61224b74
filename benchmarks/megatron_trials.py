"""Score forecasts of verl with Megatron on the published trials, of which only the outcome is known.

The terms were written with these records in view. Usage: python benchmarks/megatron_trials.py
"""

from vrambench.dataset.field import load_field
from vrambench.dataset.field_jobs import reading_of, why_no_job
from vrambench.memory.forecast import forecast_reading
from vrambench.spec import State


def main() -> None:
    trials = [
        record
        for record in load_field()
        if (record.framework, record.trainer) == ("verl", "megatron")
        and (record.gpu or "").startswith(("H100", "H20"))
    ]
    right = called_safe = 0
    for record in trials:
        if (reading := reading_of(record)) is None:
            print(f"{record.id:44} no forecast: {why_no_job(record)}")
            continue
        result = forecast_reading(reading, allow_unmodelled=True)
        crashed = record.outcome != "ran"
        agrees = (result.state is State.MEMORY_FAILURE) == crashed
        right += agrees
        called_safe += crashed and len(result.unsafe_because) == len(result.refusals)
        where = f"{result.peak_mib / 1024:6.1f} GiB in {result.limiting_stage.value}"
        print(f"{record.id:44} {record.outcome:15} {result.state.value:15} {where}{' WRONG' * (not agrees)}")
    print(f"{right} of {len(trials)} on the right side; {called_safe} crashes called safe")


if __name__ == "__main__":
    main()
