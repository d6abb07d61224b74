"""The settings columns of a run table, as jobs. No other column is ever seen here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from operator import itemgetter
from typing import Any

from vrambench.dataset.parts import PARTS, Cells
from vrambench.spec import Job, Reading

SETTINGS = tuple(dict.fromkeys(column for _, columns in PARTS for column in columns))
_ALIASES = {
    "model_id": ("model",),
    "accelerator": ("gpu",),
    "gpu_count": ("gpus",),
    "workload": ("workload_id",),
    "parameter_offload": ("param_offload",),
    "vllm_gpu_memory_utilization": ("gpu_memory_utilization",),
}
KNOWN_COLUMNS = (*SETTINGS, *(alias for aliases in _ALIASES.values() for alias in aliases))

_LAUNCHER = dict.fromkeys(
    (
        "trainer.strategy",
        "trainer.master_dtype",
        "trainer.compute_dtype",
        "trainer.optimizer",
        "trainer.lora_targets",
        "trainer.mini_batch_size",
        "trainer.gradient_checkpointing",
        "trainer.remove_padding",
        "trainer.fused_head",
        "trainer.reference_param_offload",
        "rollout.max_batched_tokens",
        "rollout.bucket_mib",
    ),
    "What a run table has no column for is as in the RLVRAMBench launcher: FSDP 1, fp32 weights, bf16 "
    "compute, AdamW, adapters on all linear modules, one optimizer step per batch, gradient checkpointing, "
    "padding removal, no fused head, an offloaded reference, 8,192 batched tokens, a 2,048 MiB sync bucket.",
)


def position_of(setting: str, columns: Sequence[str]) -> int | None:
    """Where a table has a setting, under any of its names."""
    names = (setting, *_ALIASES.get(setting, ()))
    return next((columns.index(name) for name in names if name in columns), None)


def job_reader(columns: Sequence[str]) -> Callable[[Sequence[str]], Reading]:
    """A function from a row under these columns to its job.

    Large tables are grids, so each part of a job is built once for each set of cells that it depends on.
    """
    parts = [_part_reader(build, names, columns) for build, names in PARTS]
    merged: dict[tuple[tuple[tuple[str, str], ...], ...], dict[str, str]] = {}

    def read(row: Sequence[str]) -> Reading:
        fields: dict[str, Any] = {}
        notes = []
        for part in parts:
            values, assumed = part(row)
            fields |= values
            notes.append(assumed)
        if (key := tuple(notes)) not in merged:
            merged[key] = {path: note for assumed in notes for path, note in assumed} | _LAUNCHER
        return Reading(Job(framework="verl", **fields), merged[key])

    return read


def read_settings(cells: Mapping[str, str], launcher: Mapping[str, Any]) -> Reading:
    """One row's job, with the `launcher`'s values, by dotted path, for settings that its table lacks."""
    reading = _cached_reader(tuple(cells))(list(cells.values()))
    notes = {
        path: f"{path} is {value}, from the RLVRAMBench launcher and not from a table."
        for path, value in launcher.items()
    }
    return replace(reading, job=reading.job.changed(dict(launcher)), assumed=reading.assumed | notes)


_cached_reader = cache(job_reader)


def _part_reader(
    build: Callable[[Cells], dict[str, Any]], names: tuple[str, ...], columns: Sequence[str]
) -> Callable[[Sequence[str]], tuple[dict[str, Any], tuple[tuple[str, str], ...]]]:
    positions = {name: at for name in names if (at := position_of(name, columns)) is not None}
    key_of = itemgetter(*positions.values()) if positions else len
    built: dict[Any, tuple[dict[str, Any], tuple[tuple[str, str], ...]]] = {}

    def read(row: Sequence[str]) -> tuple[dict[str, Any], tuple[tuple[str, str], ...]]:
        key = key_of(row)
        if (found := built.get(key)) is None:
            cells = Cells({name: row[at] for name, at in positions.items()})
            found = built[key] = build(cells), tuple(cells.assumed.items())
        return found

    return read
