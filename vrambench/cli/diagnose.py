"""`vrambench diagnose`."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.forecast_options import AllowUnmodelled, LengthsOption, ProfileOption, WorstCaseFlag
from vrambench.cli.job_options import with_job_options
from vrambench.errors import VrambenchError
from vrambench.frameworks.inputs import JobRequest

if TYPE_CHECKING:
    from vrambench.logs import Diagnosis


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
    from vrambench.logs import Outcome, diagnose_file
    from vrambench.logs.refused import refusal_fix

    diagnosis = diagnose_file(log)
    out_of_memory = diagnosis.outcome is Outcome.MEMORY_FAILURE
    result, notes = None, list(diagnosis.notes)
    refused = refusal_fix(diagnosis.kind) is not None
    if request.describes_job or ((out_of_memory or refused) and diagnosis.launch):
        from vrambench.advice.plan import plan
        from vrambench.api.question import ask

        request, assumed = _completed(request, diagnosis, log)
        try:
            question = ask(request, lengths, profile)
            plan_for = partial(
                plan,
                question.reading,
                question.constants,
                worst_case=worst_case,
                allow_unmodelled=allow_unmodelled,
            )
            result = plan_for(failed_stage=diagnosis.stage if out_of_memory else None)
            if out_of_memory and result.has_room:  # The log shows no stage, so the fullest is blamed.
                result = plan_for(failed_stage=result.forecast.limiting_stage)
            notes += assumed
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


def _completed(request: JobRequest, diagnosis: "Diagnosis", log: str) -> tuple[JobRequest, list[str]]:
    """The request with what the log says wherever the user says nothing, and sentences on that."""
    from vrambench.catalog.devices import device_with_total
    from vrambench.logs import Owner

    notes = []
    if diagnosis.launch and request.source is None and request.config is None:
        request = replace(
            request, source=f"the settings in {'the log' if log == '-' else log}", text=diagnosis.launch
        )
        notes.append("The plan starts from the settings that the log prints.")
    if diagnosis.gpu_total_mib and request.gpu is None and request.gpu_memory is None:
        device = device_with_total(diagnosis.gpu_total_mib)
        request = replace(request, gpu=device.name, gpu_memory=device.capacity_mib)
        notes.append(
            f"The log's GPU has {diagnosis.gpu_total_mib / 1024:.2f} GiB, so the plan is for the "
            f"{device.name}; name another with --gpu."
        )
    others = diagnosis.other_processes
    if others and others.owner is Owner.OUTSIDE and request.already_used is None:
        request = replace(request, already_used=f"{others.held_mib}MiB")
        notes.append("The plan leaves room for that process; --already-used 0 plans for a card without it.")
    return request, notes
