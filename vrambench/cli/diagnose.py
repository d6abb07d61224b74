"""`vrambench diagnose`."""

from dataclasses import replace
from typing import Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.forecast_options import AllowUnmodelled, LengthsOption, ProfileOption, WorstCaseFlag
from vrambench.cli.job_options import with_job_options
from vrambench.errors import VrambenchError
from vrambench.frameworks.inputs import JobRequest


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
        from vrambench.api.diagnosis import completed_by_log
        from vrambench.api.question import ask

        try:
            request, assumed = completed_by_log(request, run)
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
        from vrambench.report.plans import print_plan

        print()
        print_plan(result, sift(result.forecast, question.reading, question.constants))
