"""SGLang's pool against the start-ups that people published. Run as `python -m benchmarks.sglang_pool [-v]`.

The terms were written with these records in view. Each is forecast from the free memory that its log prints,
and, as on the `engine_cache` track, from the card's name alone.
"""

import sys
from dataclasses import replace

from vrambench.dataset.field import KV_CACHE, FieldRecord, load_field
from vrambench.dataset.field_jobs import job_of
from vrambench.memory.timeline import timeline

TOLERANCE = 0.03


def error_of(record: FieldRecord, *, card_alone: bool) -> float | None:
    """The relative error of the cache's GiB, or else of its tokens; None if the model is not known whole."""
    job = job_of(replace(record, measured={}) if card_alone else record)
    if job is None or job.model.unmodelled or (cache := timeline(job).cache) is None:
        return None
    if printed := record.measured.get(KV_CACHE):
        return cache.room_mib / 1024 / printed - 1
    return cache.room_tokens / record.measured["kv_cache_tokens"] - 1


def errors(*, card_alone: bool) -> dict[str, float]:
    """By record and model."""
    records = (each for each in load_field() if each.framework == "sglang")
    found = {f"{each.id} {each.model}": error_of(each, card_alone=card_alone) for each in records}
    return {name: error for name, error in found.items() if error is not None}


def main() -> None:
    for title, card_alone in (("From the printed free memory", False), ("From the card alone", True)):
        found = errors(card_alone=card_alone)
        within = sum(abs(error) <= TOLERANCE for error in found.values())
        print(f"{title}: {within} of {len(found)} within {TOLERANCE:.0%}.")
        for name, error in found.items():
            if abs(error) > TOLERANCE or "-v" in sys.argv:
                print(f"  {error:+7.1%} {name}")


if __name__ == "__main__":
    main()
