"""The job that a log is about, for `diagnose` and the page."""

from dataclasses import replace
from typing import TYPE_CHECKING

from vrambench.frameworks.inputs import JobRequest
from vrambench.frameworks.request import opened
from vrambench.frameworks.shown import device_of
from vrambench.logs.diagnosis import Owner

if TYPE_CHECKING:
    from vrambench.logs.run import RunLog


def completed_by_log(request: JobRequest, run: "RunLog") -> tuple[JobRequest, list[str]]:
    """The request with what the log says wherever the user says nothing, and sentences on that."""
    notes = []
    if request.source is None and request.config is None and run.framework:
        notes.append("The plan starts from the settings that the log prints.")
    request = opened(request)
    if (
        request.run is None
        and request.config is None
        and (request.text or request.overrides or run.framework)
    ):
        request = replace(request, run=run)
    elif run.gpu_total_gib and request.gpu is None and request.gpu_memory is None:
        device, said = device_of(run)
        request, notes = replace(request, gpu=device.name, gpu_memory=device.capacity_mib), [*notes, *said]
    others = run.diagnosis.other_processes
    if others and others.owner is Owner.OUTSIDE and request.already_used is None:
        request = replace(request, already_used=f"{others.held_mib}MiB")
        notes.append("The plan leaves room for that process; --already-used 0 plans for a card without it.")
    return request, notes
