"""Unsloth's start-ups in the field records, against what is forecast from the notebooks' own arguments."""

from dataclasses import replace
from statistics import median

from vrambench.catalog.versions import release_of
from vrambench.dataset.field import load_field
from vrambench.dataset.field_jobs import job_of, why_no_job
from vrambench.memory.constants import shipped
from vrambench.memory.engines.unsloth import sizing
from vrambench.memory.forecast import forecast
from vrambench.memory.states import actor_of
from vrambench.memory.trainers import TRAINERS
from vrambench.spec import State

_LOADING = ("from_pretrained.", "get_peft_model.")


def loaded_sizes() -> None:
    """The supervised notebooks load a model as GRPO's do, and print what is reserved before they train."""
    errors = []
    for record in load_field():
        printed, version = record.measured.get("before_training_reserved_gib"), record.versions.get("unsloth")
        # Before 2025 no name led to a dynamic copy.
        if not printed or release_of(version or "0") < (2025,):
            continue
        loading = {key: value for key, value in record.settings.items() if key.startswith(_LOADING)}
        job = job_of(replace(record, task="rl", settings=loading))
        if job and job.trainer and not job.model.unmodelled:
            size = TRAINERS["unsloth"].footprint(actor_of(job, job.trainer)).weights_mib / 1024
            errors.append(size / printed - 1)
            print(f"{record.model or '':50} {size:6.2f} {printed:6.2f} {errors[-1]:+6.1%}")
    print(
        f"Of {len(errors)} loaded models, the weights are within 10% of what was reserved in "
        f"{sum(abs(error) <= 0.1 for error in errors)}; the median error is {median(errors):+.1%}."
    )


def start_ups() -> None:
    rows, errors, ran = [], [], 0
    print(f"{'':36} {'utilization':>13} {'sequences':>9} {'KV cache, GiB':>13} {'trained, M':>11}  forecast")
    for record in (each for each in load_field() if each.framework == "unsloth" and each.task == "rl"):
        if (job := job_of(record)) is None or job.trainer is None:
            print(f"{record.id}: {why_no_job(record)}")
            continue
        size, result, printed = sizing(job), forecast(job, shipped()), record.settings
        assert result.logged and result.logged.kv_cache_gib is not None
        pairs = [
            (size.utilization, printed["vllm.gpu_memory_utilization"]),
            (size.sequences, printed["vllm.max_num_seqs"]),
            (result.logged.kv_cache_gib, record.measured["kv_cache_gib"]),
            (actor_of(job, job.trainer).trainable / 1e6, record.measured["trainable_parameters"] / 1e6),
        ]
        rows.append(pairs)
        errors.append(abs(pairs[2][0] - pairs[2][1]))
        ran += result.state is not State.MEMORY_FAILURE
        forms = ("6.4f", "4", "6.2f", "5.1f")
        cells = " ".join(
            f"{own:{form}} {real:{form}}" for (own, real), form in zip(pairs, forms, strict=True)
        )
        print(f"{record.id.removeprefix('unsloth-'):36} {cells}  {result.state.value}")
    print(
        f"Of {len(rows)} start-ups: the utilization is within 0.01 in "
        f"{sum(abs(row[0][0] - row[0][1]) <= 0.01 for row in rows)}, the sequences are right in "
        f"{sum(row[1][0] == row[1][1] for row in rows)}, and the KV cache is within 0.5 GiB in "
        f"{sum(error <= 0.5 for error in errors)} (median error {median(errors):.2f} GiB). "
        f"All trained; {ran} are forecast to at their length caps."
    )


if __name__ == "__main__":
    start_ups()
    loaded_sizes()
