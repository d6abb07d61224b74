"""From the user's input to a search whose trials are that very input, with overrides appended."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vrambench.dataset.model import short_id
from vrambench.errors import InputError
from vrambench.fitting.equations import has_known_lengths
from vrambench.fitting.profiles import LocalProfile
from vrambench.frameworks.inputs import SourcedReading
from vrambench.frameworks.overrides import inputs_of
from vrambench.frameworks.request import parse_overrides
from vrambench.measure.grid import folder_name
from vrambench.measure.jobs import request_for
from vrambench.measure.preflight import preview
from vrambench.measure.request import SYNTHETIC, Request
from vrambench.memory.constants import shipped
from vrambench.memory.validate import validate
from vrambench.spec import Reading
from vrambench.tuning.candidates import Candidate, candidates_of
from vrambench.tuning.session import Search
from vrambench.tuning.sizes import family_of, sizes_of


@dataclass(frozen=True, slots=True)
class Wishes:
    """What the user asks of a search. `settings` are fields of `Request` that all trials share."""

    output: Path
    batches: Sequence[int] = ()
    reservations: Sequence[float] = ()
    worst_case: bool = False
    confirm: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)


def open_search(
    reading: Reading, label: str, profile: LocalProfile, wishes: Wishes
) -> tuple[Search, list[str]]:
    """The search, and a sentence on each thing that would keep a trial from starting. Nothing is written."""
    validate(reading.job)
    settings = dict(wishes.settings)
    if wishes.worst_case:
        if settings.get("data") not in (None, SYNTHETIC):
            raise InputError("--worst-case runs synthetic sequences at the length caps; leave out --data.")
        settings["data"] = SYNTHETIC
    base = request_for(reading, wishes.output, **settings)
    planned = preview(base)
    assert planned.job is not None
    reading = replace(
        reading, job=replace(reading.job, device=planned.job.device, versions=planned.job.versions)
    )
    # Another script or other data may have other lengths, and so starts a search of its own.
    asked = (family_of(reading.job), base.command, base.data, base.steps, base.random_weights)
    folder = wishes.output / folder_name("tune", label[:60], short_id("search", *asked)[-8:])

    def request_of(candidate: Candidate) -> Request:
        inputs = inputs_of(reading)
        changed = SourcedReading(
            candidate.job,
            reading.assumed,
            reading.unmodelled,
            reading.spelling,
            replace(inputs, overrides=(*inputs.overrides, *parse_overrides(candidate.overrides))),
        )
        batch, reservation = sizes_of(candidate.job)
        request = request_for(changed, folder / f"batch-{batch}-reservation-{reservation:g}", **settings)
        return replace(request, variables={**wishes.variables, **request.variables})

    only_caps = bool(planned.job.lengths.forced_response) and not has_known_lengths(reading.job)
    search = Search(
        candidates=candidates_of(reading, profile.constants, wishes.batches, wishes.reservations),
        request_for=request_of,
        folder=folder,
        start=shipped(),
        earlier=profile.runs,
        worst_case=wishes.worst_case or only_caps,
        confirm=wishes.confirm or bool(reading.unmodelled),
    )
    return search, list(planned.missing)
