"""Where a job fits over two of its controls. A row is one call, so that an outdated map stops early."""

from dataclasses import replace
from typing import Any

from vrambench.errors import InputError, VrambenchError
from vrambench.spec import State
from vrambench.spec.forecast import duration, gib
from vrambench.web.calls.answer import Json, timed, verdict_of
from vrambench.web.calls.controls import GPUS, Control
from vrambench.web.calls.request import PageRequest
from vrambench.web.calls.session import Session

_COLUMNS, _ROWS = 6, 6  # as many as a phone can show
_ACROSS = ("trainer.token_budget", "trainer.micro_batch", "lengths.max_response")
_DOWN = ("rollout.utilization", "lengths.max_response", GPUS)


def row_of(session: Session, request: PageRequest) -> Json:
    """The axes, and the cells of `request.row`. A cell is the very answer that choosing it gives."""
    asked = session.ask(request)
    controls = asked.controls
    wanted = (*request.axes, "", "")
    across = next(controls[path] for path in (wanted[0], *_ACROSS, GPUS) if path in controls)
    down = next(controls[p] for p in (wanted[1], *_DOWN, *controls) if p in controls and p != across.path)

    def present(control: Control) -> Any:
        return (
            control.parsed(request.changes[control.path]) if control.path in request.changes else control.own
        )

    columns, rows = _around(across, present(across), _COLUMNS), _around(down, present(down), _ROWS)[::-1]
    if not 0 <= request.row < len(rows):
        raise InputError(f"the map has no row {request.row}.")

    def cell(column: Any, row: Any) -> Json:
        changes = {across.path: _text(column), down.path: _text(row)}
        known = {"changes": changes, "present": (column, row) == (present(across), present(down))}
        try:
            result = session.ask(replace(request, changes=request.changes | changes)).forecast()
        except VrambenchError as error:
            return known | {"verdict": {"words": str(error), "tone": "none"}, "peak": "", "time": ""}
        peak = "stops" if result.refusals else gib(result.peak_mib)
        time = duration(step.step_s) if (step := timed(result)) else ""
        # The figure is for the worst lengths, so its sign is too, though shorter ones may fit.
        verdict = verdict_of(result) | ({"tone": "bad"} if result.state is State.MEMORY_FAILURE else {})
        return known | {"verdict": verdict, "peak": peak, "time": time}

    found = {
        "across": {"path": across.path, "title": across.title, "labels": list(map(_label, columns))},
        "down": {"path": down.path, "title": down.title, "labels": list(map(_label, rows))},
        "cells": [cell(column, rows[request.row]) for column in columns],
    }
    return {"map": found}


def _around(control: Control, present: Any, count: int) -> list[Any]:
    """The present value and its neighbours. A fine scale is taken at every other step."""
    if isinstance(present, bool):
        return [False, True]
    values = sorted({present, *control.values})
    if len(values) > 2 * count:
        values = values[values.index(present) % 2 :: 2]
    first = max(0, min(values.index(present) - count // 2, len(values) - count))
    return values[first : first + count]


def _text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _label(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return value if isinstance(value, str) else f"{value:,}"
