"""A row's job as verl takes it: with the options that its table has columns for, and what verl refuses."""

import json
from dataclasses import dataclass, replace
from functools import lru_cache

from vrambench.catalog.versions import release_of
from vrambench.dataset import cells as parse
from vrambench.errors import InputError
from vrambench.frameworks.refusals import refusals_of
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.frameworks.verl.config import LOGPROB, REFERENCE, UPDATE
from vrambench.frameworks.verl.defaults import defaults_of
from vrambench.spec import Job, Reading
from vrambench.spec.reading import REFUSED


@dataclass(frozen=True, slots=True)
class OverriddenReading(Reading):
    """It keeps what it was made from, since options mean different things to different versions."""

    base: Reading | None = None
    overrides: tuple[str, ...] = ()


def overrides_of(cells: dict[str, str]) -> tuple[str, ...]:
    """Hydra overrides from cells by option, however a spreadsheet wrote their flags and numbers."""
    defaults = defaults_of(release_of(None))
    if UPDATE.dynamic in cells:
        # As in verl's own configuration, the forward passes follow the update.
        cells = dict.fromkeys((LOGPROB.dynamic, REFERENCE.dynamic), cells[UPDATE.dynamic]) | cells
    overrides = []
    for key, cell in cells.items():
        default, value = defaults.get(key), cell
        if isinstance(default, bool) or key.endswith("use_dynamic_bsz"):
            value = str(parse.flag(cell, key))
        elif isinstance(default, float) or key.endswith("_coeff"):
            value = str(parse.number(cell, key))
        elif cell[0].isdigit() and cell[-1].isdigit():
            value = str(parse.whole(cell, key))
        overrides.append(f"++{key}={value}")
    return tuple(overrides)


def with_overrides(base: Reading, overrides: tuple[str, ...]) -> Reading:
    """The row's job after the overrides, read as those of a command line are."""
    read = _read(base.job, overrides)
    before, after = base.job.trainer, read.job.trainer
    if before and after and before.reference != after.reference and "trainer.reference" not in base.assumed:
        raise InputError("reference_policy contradicts use_kl_loss and use_kl_in_reward. Correct one.")
    refused = {path: note for path, note in read.assumed.items() if path.startswith(REFUSED)}
    kept = {path: note for path, note in base.assumed.items() if not _is_set_by(path, read, overrides)}
    unmodelled = (part for part in read.unmodelled if part not in base.job.model.unmodelled)
    job = replace(read.job, versions=base.job.versions)
    return OverriddenReading(job, kept | refused, (*base.unmodelled, *unmodelled), {}, base, overrides)


def _is_set_by(path: str, read: Reading, overrides: tuple[str, ...]) -> bool:
    return any(override.startswith(f"++{read.spelling.get(path)}=") for override in overrides)


@lru_cache(maxsize=1024)
def _read(job: Job, overrides: tuple[str, ...]) -> Reading:
    return read_job(JobRequest(text=json.dumps(job.to_dict()), overrides=overrides))


def with_refusals(reading: Reading) -> Reading:
    """A row whose versions are settled, with the reasons why verl would not run it."""
    if isinstance(reading, OverriddenReading) and reading.base:
        job = replace(reading.base.job, versions=reading.job.versions)
        own = {path: note for path, note in reading.assumed.items() if path.startswith("versions.")}
        return with_overrides(
            replace(reading.base, job=job, assumed=reading.base.assumed | own), reading.overrides
        )
    refused = _refusals(reading.job)
    return replace(reading, assumed=reading.assumed | refused) if refused else reading


@lru_cache(maxsize=1024)
def _refusals(job: Job) -> dict[str, str]:
    return refusals_of(job)
