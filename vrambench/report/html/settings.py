"""A job's settings, as the rows of a table."""

from collections.abc import Iterator
from typing import Any

from vrambench.spec import Job


def settings_of(job: Job) -> dict[str, list[tuple[str, str]]]:
    """Every field that is set, under the part of the job that it belongs to. Names are the JSON's."""
    document = job.to_dict()
    parts = {name: value for name, value in document.items() if isinstance(value, dict)}
    rest = {name: value for name, value in document.items() if name not in parts}
    return {name: list(_rows(part, "")) for name, part in ({"job": {"id": job.id} | rest} | parts).items()}


def _rows(part: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in part.items():
        if isinstance(value, dict):
            yield from _rows(value, f"{prefix}{name}.")
        elif isinstance(value, list):
            if value:
                yield prefix + name, ", ".join(map(str, value))
        else:
            yield prefix + name, str(value).lower() if isinstance(value, bool) else str(value)
