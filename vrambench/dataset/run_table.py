"""A run table's rows as jobs to forecast. Outcomes and labels are not read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from os import PathLike

from vrambench.dataset.columns import KNOWN_COLUMNS
from vrambench.dataset.settings import job_reader
from vrambench.dataset.verl_options import with_refusals
from vrambench.errors import InputError
from vrambench.files.tables import Table, read_table
from vrambench.frameworks.request import resolve_versions
from vrambench.spec import Reading, Versions


@contextmanager
def at(place: str) -> Iterator[None]:
    """Begin the message of any input error in the block with its place."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def open_run_table(source: str | PathLike[str]) -> Table:
    """The cells of a run table, however it was saved."""
    table = read_table(source, ("run_id", *KNOWN_COLUMNS))
    if not table.rows:
        raise InputError(f"{table.name} has a header and no rows.")
    return table


def table_readings(table: Table) -> Iterator[tuple[str, Reading]]:
    """Each row's id and job. A row without a `run_id` goes by its configuration, else by its number."""
    with at(table.name):
        read = job_reader(table.columns)
    ids = [table.columns.index(name) for name in ("run_id", "configuration_id") if name in table.columns]
    for index, row in enumerate(table.rows):
        try:
            reading = read(row)
        except InputError as error:
            raise InputError(f"{table.name}, line {table.lines[index]}: {error}") from None
        yield (row[ids[0]] if ids else "") or f"row-{index + 1}", reading


def read_run_table(source: str | PathLike[str]) -> list[tuple[str, Reading]]:
    """Each row's id and job, in the file's order. Versions that the table does not give stay unset."""
    return list(table_readings(open_run_table(source)))


def with_versions(rows: Iterable[tuple[str, Reading]], named: Versions) -> list[tuple[str, Reading]]:
    """The rows on the versions that are `named`, else on their own, else on those installed or current.

    What verl refuses depends on its version, so the rows get their refusals here.
    """

    @cache
    def settled(framework: str, own: Versions) -> tuple[Versions, dict[str, str]]:
        return resolve_versions(
            framework, replace(own, verl=named.verl or own.verl, vllm=named.vllm or own.vllm)
        )

    def completed(reading: Reading) -> Reading:
        framework, own = reading.job.framework, reading.job.versions
        if own.of(framework) and own.vllm and not (named.verl or named.vllm):
            return reading
        versions, notes = settled(framework, own)
        return replace(reading, job=replace(reading.job, versions=versions), assumed=reading.assumed | notes)

    return [(run_id, with_refusals(completed(reading))) for run_id, reading in rows]
