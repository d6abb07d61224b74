"""The settings columns of a run table, as jobs. No outcome or label ever reaches one."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from operator import itemgetter
from typing import Any

from vrambench.dataset import cells as parse
from vrambench.dataset.columns import KNOWN_COLUMNS, SETTINGS, classify
from vrambench.dataset.job_columns import defaults_in, job_from
from vrambench.dataset.parts import PARTS, Cells
from vrambench.dataset.verl_options import overrides_of, with_overrides
from vrambench.errors import InputError, first_few
from vrambench.spec import Job, Reading

__all__ = ["KNOWN_COLUMNS", "SETTINGS", "job_reader", "position_of", "read_settings"]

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
    return next(iter(classify(tuple(columns)).settings.get(setting, ())), None)


def job_reader(columns: Sequence[str]) -> Callable[[Sequence[str]], Reading]:
    """A function from a row under these columns to its job.

    Large tables are grids, so each part of a job is built once for each set of cells that it depends on.
    """
    parts = [_part_reader(build, names, columns) for build, names in PARTS]
    merged: dict[tuple[tuple[tuple[str, str], ...], ...], dict[str, str]] = {}
    kinds, always = classify(tuple(columns)), dict[str, str]()
    if kinds.unread:
        names = first_few((columns[at] for at in kinds.unread), 20)
        always = {"columns": f"These columns are taken not to affect memory: {names}."}

    def published(row: Sequence[str]) -> tuple[Job, dict[str, str]]:
        fields: dict[str, Any] = {}
        notes = []
        for part in parts:
            values, assumed = part(row)
            fields |= values
            notes.append(assumed)
        if (key := tuple(notes)) not in merged:
            merged[key] = {path: note for assumed in notes for path, note in assumed} | _LAUNCHER | always
        return Job(framework="verl", **fields), merged[key]

    def whole(row: Sequence[str], own: dict[str, str]) -> tuple[Job, dict[str, str]]:
        for setting in _given(row, kinds.settings, columns):
            raise InputError(
                f"job.model is filled, so the job. columns give the whole job, and {setting} would be lost. "
                "Blank it, or name the model in model_id."
            )
        job = job_from(own)
        return job, defaults_in(job, own) | always

    def read(row: Sequence[str]) -> Reading:
        for at, meant in kinds.near_misses.items():
            if not parse.is_blank(row[at]):
                raise InputError(
                    f"the column {columns[at]:.80} is not a setting. Did you mean {meant}? "
                    "Rename it; if it is only a label, put note_ before its name."
                )
        own = _given(row, kinds.fields, columns)
        job, assumed = whole(row, own) if "model" in own else published(row)
        if own and "model" not in own:
            job, assumed = job_from(own, job), {path: assumed[path] for path in assumed if path not in own}
        unmodelled = tuple(
            f"The column {columns[at]:.80} is {row[at]:.40}: no such setting is known, so it is ignored."
            for at in kinds.unmodelled
            if not parse.is_blank(row[at])
        )
        reading = Reading(job, assumed, unmodelled)
        if kinds.options and (options := _given(row, kinds.options, columns)):
            return with_overrides(reading, overrides_of(options))
        return reading

    return read


def read_settings(cells: Mapping[str, str], launcher: Mapping[str, Any]) -> Reading:
    """One row's job, with the `launcher`'s values, by dotted path, for settings that its table lacks."""
    reading = _cached_reader(tuple(cells))(list(cells.values()))
    notes = {
        path: f"{path} is {value}, from the RLVRAMBench launcher and not from a table."
        for path, value in launcher.items()
    }
    return replace(reading, job=reading.job.changed(dict(launcher)), assumed=reading.assumed | notes)


_cached_reader = lru_cache(maxsize=64)(job_reader)


def _part_reader(
    build: Callable[[Cells], dict[str, Any]], names: tuple[str, ...], columns: Sequence[str]
) -> Callable[[Sequence[str]], tuple[dict[str, Any], tuple[tuple[str, str], ...]]]:
    positions = {name: ats for name, ats in classify(tuple(columns)).settings.items() if name in names}
    key_of = itemgetter(*(at for ats in positions.values() for at in ats)) if positions else len
    built: dict[Any, tuple[dict[str, Any], tuple[tuple[str, str], ...]]] = {}

    def read(row: Sequence[str]) -> tuple[dict[str, Any], tuple[tuple[str, str], ...]]:
        key = key_of(row)
        if (found := built.get(key)) is None:
            cells = Cells(_given(row, positions, columns))
            found = built[key] = build(cells), tuple(cells.assumed.items())
        return found

    return read


def _given(
    row: Sequence[str], positions: dict[str, tuple[int, ...]], columns: Sequence[str]
) -> dict[str, str]:
    """Each setting's cell, unless it is blank. Where several columns hold one setting, they must agree."""
    given = {}
    for name, ats in positions.items():
        filled = [at for at in ats if not parse.is_blank(row[at])]
        for first, other in pairwise(filled):
            if _meaning(row[first]) != _meaning(row[other]):
                raise InputError(
                    f"{columns[first]} is {row[first]!r:.60} but {columns[other]} is {row[other]!r:.60}, and "
                    "they are one setting. Remove one; if it is only a label, put note_ before its name."
                )
        if filled:
            given[name] = row[filled[0]]
    return given


def _meaning(cell: str) -> object:
    for read in (parse.flag, parse.number):
        with suppress(InputError):
            return read(cell, "")
    return cell.casefold()
