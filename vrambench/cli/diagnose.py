"""`vrambench diagnose`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.forecast_options import AllowUnmodelled, LengthsOption, ProfileOption, WorstCaseFlag
from vrambench.cli.job_options import with_job_options
from vrambench.errors import VrambenchError
from vrambench.frameworks.inputs import JobRequest

if TYPE_CHECKING:
    from vrambench.logs.run import RunLog


@with_job_options
def command(
    log: Annotated[
        str,
        typer.Argument(
            metavar="LOG", help="The run's output, plain or compressed, or a notebook; - for standard input."
        ),
    ],
    request: JobRequest,
    lengths: LengthsOption = None,
    worst_case: WorstCaseFlag = False,
    allow_unmodelled: AllowUnmodelled = False,
    profile: ProfileOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Say why a run died and what to change. Give its launch script after the log for a plan."""
    from vrambench.frameworks.runs import read_run
    from vrambench.logs import Outcome
    from vrambench.logs.refused import refusal_fix

    run = read_run(log)
    diagnosis = run.diagnosis
    out_of_memory = diagnosis.outcome is Outcome.MEMORY_FAILURE
    result, notes = None, list(diagnosis.notes)
    refused = refusal_fix(diagnosis.kind) is not None
    if request.describes_job or ((out_of_memory or refused) and run.framework):
        from vrambench.api.question import ask

        try:
            request, assumed = _completed(request, run)
            question = ask(request, lengths, profile)
            stage = diagnosis.stage or question.forecast(worst_case=worst_case).limiting_stage
            result = question.plan(
                worst_case=worst_case,
                allow_unmodelled=allow_unmodelled,
                failed_stage=stage if out_of_memory else None,
            )
            notes += assumed
            if request.run and request.gpu is None and request.gpu_memory is None:
                notes.append(question.reading.assumed["device"])
        except VrambenchError as error:
            notes.append(f"No plan was made: {error}")
    elif out_of_memory:
        notes.append("For settings that fit, give the launch script after the log.")
    if result and diagnosis.outcome is Outcome.HOST_OOM and request.host_memory is None:
        notes.append("The plan heeds the node's RAM only if you give it with --host-memory.")
    diagnosis = replace(diagnosis, notes=tuple(notes))
    if as_json:
        print_json(diagnosis.to_dict() | {"plan": result and result.to_dict()})
        return
    from vrambench.report.diagnosis import print_diagnosis

    print_diagnosis(diagnosis)
    if result:
        from vrambench.report.assumptions import sift
        from vrambench.report.forecast import print_plan

        print()
        print_plan(result, sift(result.forecast, question.reading, question.constants))


def _completed(request: JobRequest, run: "RunLog") -> tuple[JobRequest, list[str]]:
    """The request with what the log says wherever the user says nothing, and sentences on that."""
    from vrambench.frameworks.request import opened
    from vrambench.frameworks.shown import device_of
    from vrambench.logs import Owner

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
