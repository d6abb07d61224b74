"""A run table's rows as jobs to forecast. Outcomes and labels are not read."""

from collections.abc import Iterator
from os import PathLike

from vrambench.dataset.settings import KNOWN_COLUMNS, job_reader
from vrambench.errors import InputError
from vrambench.files.tables import Table, read_table
from vrambench.spec import Reading


def open_run_table(source: str | PathLike[str]) -> Table:
    """The cells of a run table, however it was saved."""
    table = read_table(source, ("run_id", *KNOWN_COLUMNS))
    if not table.rows:
        raise InputError(f"{table.name} has a header and no rows.")
    return table


def table_readings(table: Table) -> Iterator[tuple[str, Reading]]:
    """Each row's id and job. A row without a `run_id` goes by its configuration, else by its number."""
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
