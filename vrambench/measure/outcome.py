"""The rules that turn a run's raw evidence into its outcome. They are those of the RLVRAMBench study."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from vrambench import logs
from vrambench.errors import InputError
from vrambench.measure.layout import ENDING, LOG, MARKS
from vrambench.measure.peaks import Peaks, read_peaks
from vrambench.measure.record import Ending, Record, RunOutcome, read_ending
from vrambench.measure.stages import Marks, read_marks
from vrambench.spec import Stage, State

TORN = "torn"
_LONGEST_GAP_S = 5.0  # or ten intervals; a whole stage can pass in a longer one
_NOTABLE_GAP_S = 0.5  # or five intervals
_OTHERS_MIB = 256  # less than a CUDA context: a desktop's windows come and go below it
_UNEXPLAINED_IDLE_MIB = 1024  # no driver reserves more
_STOPPED = {
    "interrupted": "The run was interrupted",
    "disk_full": "The evidence could not be written",
    "sampler_failed": "Sampling failed",
    "not_started": "The command could not be started",
}


class Failure(NamedTuple):
    kind: str
    reason: str
    state: State = State.UNRESOLVED


@dataclass(frozen=True, slots=True)
class _Evidence:
    ending: Ending | None
    marks: Marks
    peaks: Peaks
    log_bytes: int | None
    diagnosis: logs.Diagnosis | None


def judge(folder: Path, asked: Record) -> RunOutcome:
    """The outcome of the evidence in a folder. Of `asked`, only the request's settings are read."""
    marks, log, ending = read_marks(folder), folder / LOG, read_ending(folder)
    peaks, diagnosis = read_peaks(folder, marks), None
    with suppress(InputError):  # absent, or not text
        diagnosis = logs.diagnose_file(log)
    evidence = _Evidence(ending, marks, peaks, log.stat().st_size if log.is_file() else None, diagnosis)
    timed = ending or (peaks if peaks.samples else None)
    highest = [each for by_device in peaks.by_stage.values() for each in by_device.items()]
    crowded = any(mib > peaks.gpus[device].capacity_mib - asked.margin_mib for device, mib in highest)
    outcome = RunOutcome(
        state=State.ABOVE_MARGIN if crowded else State.WITHIN_MARGIN,
        observed_peak_mib=max((mib for _, mib in highest), default=None),
        stages=peaks.stages(marks),
        host_peak_mib=peaks.host_mib,
        already_used_mib=peaks.already_used_mib(),
        last_step=marks.last_step,
        lengths=marks.lengths(),
        exit_code=ending.exit_code if ending else None,
        elapsed_seconds=round(max(0.0, timed.end_s - timed.start_s), 3) if timed else None,
        devices=peaks.gpus,
        samples=peaks.samples,
        longest_gap_ms=round(peaks.longest_gap_s * 1000, 1) if peaks.samples else None,
    )
    failure = next(_failures(evidence, asked), None)
    outcome = replace(outcome, warnings=tuple(_warnings(evidence, asked, completed=failure is None)))
    if failure is None:
        return outcome
    diagnosis = diagnosis if diagnosis and diagnosis.kind == failure.kind else None
    # A log can only hint at the stage, so it is heard only where the job marked none.
    hinted = diagnosis.stage if diagnosis and len(marks.stages) == 1 else None
    return replace(
        outcome,
        state=failure.state,
        failure_kind=failure.kind,
        reason=failure.reason,
        terminal_stage=hinted.value if hinted else marks.stages[-1][1],
        evidence=diagnosis.evidence if diagnosis else None,
    )


def _failures(evidence: _Evidence, asked: Record) -> Iterator[Failure]:
    """The first decides. With none, the run completed."""
    ending = evidence.ending
    if ending is None:
        yield Failure(TORN, f"The run has no {ENDING}: it is still going, or was killed with its supervisor.")
        return
    for trace in evidence.peaks.traces:
        if trace.lost:
            yield Failure("gpu_lost", f"A GPU stopped answering: {trace.lost}.")
    if stopped := _STOPPED.get(ending.cause):
        yield Failure(ending.cause, stopped + (f": {ending.detail}." if ending.detail else "."))
    for damage in _damage(evidence, ending, asked):
        yield Failure("broken_evidence", damage)
    if evidence.peaks.others_changed(_OTHERS_MIB):
        yield Failure("other_process", "Another process took or freed memory on a GPU during the run.")
    if (ending.cause, ending.exit_code) != ("exited", 0) or _work_missing(evidence.marks, asked):
        yield _why_incomplete(evidence, ending, asked)


def _damage(evidence: _Evidence, ending: Ending, asked: Record) -> Iterator[str]:
    peaks = evidence.peaks
    if len(peaks.traces) < asked.nodes or not all(trace.whole for trace in peaks.traces):
        yield "A memory trace is missing, cut short or damaged."
    if evidence.marks.damaged:
        yield f"{MARKS} is missing or damaged."
    if evidence.log_bytes != ending.log_bytes:
        yield f"{LOG} is missing, or is not as it was written."
    if peaks.longest_gap_s > max(_LONGEST_GAP_S, asked.interval_ms / 100):
        yield f"No sample was taken for {peaks.longest_gap_s:.0f} s, so the peak may have been missed."


def _work_missing(marks: Marks, asked: Record) -> str | None:
    if asked.job is None or asked.steps is None:
        return None
    if (marks.last_step or 0) < asked.steps:
        return f"step {asked.steps}"
    schedule, marked = asked.job.schedule, {stage for _, stage in marks.stages}
    scheduled = {Stage.VALIDATION: schedule.validation, Stage.CHECKPOINT: schedule.checkpoint}
    return next((f"its {stage}" for stage, due in scheduled.items() if due and stage not in marked), None)


def _why_incomplete(evidence: _Evidence, ending: Ending, asked: Record) -> Failure:
    diagnosis = evidence.diagnosis or logs.Diagnosis(logs.Outcome.UNDETERMINED, "unfinished")
    if diagnosis.outcome is logs.Outcome.MEMORY_FAILURE:
        return Failure(diagnosis.kind, "The log shows that GPU memory ran out.", State.MEMORY_FAILURE)
    if diagnosis.outcome is logs.Outcome.HOST_OOM:
        return Failure(diagnosis.kind, "The host ran out of memory, which says nothing about the GPUs.")
    if ending.cause == "timeout":
        return Failure("timeout", "The run reached its time limit.")
    if diagnosis.outcome is logs.Outcome.OTHER_FAILURE:
        return Failure(diagnosis.kind, "The job failed, and its log does not blame GPU memory.")
    if ending.cause == "hung":
        return Failure("hung", "The job made no progress after a fatal message.")
    if ending.cause == "stalled":
        return Failure("stalled", "The job made no progress, and was stopped. --stall gives it longer.")
    if ending.exit_code == 0:
        missing = _work_missing(evidence.marks, asked)
        return Failure("incomplete", f"The job exited with 0, but {missing} is not on record.")
    if ending.exit_code in (-9, 137):
        return Failure("killed", "The job was killed, perhaps because the host ran out of memory.")
    return Failure(
        "exit_status", f"The job ended with status {ending.exit_code}, and its log names no cause."
    )


def _warnings(evidence: _Evidence, asked: Record, *, completed: bool) -> Iterator[str]:
    peaks, ending, diagnosis = evidence.peaks, evidence.ending, evidence.diagnosis
    if used_mib := peaks.already_used_mib():
        yield f"Another process held {used_mib:,} MiB of a GPU before the run; the peaks include it."
    elif any(event["processes"] for trace in peaks.traces for event in trace.others):
        yield "Another process was on a GPU during the run; the peaks include its memory."
    elif not asked.rehearsal and (idle_mib := peaks.idle_mib()) > _UNEXPLAINED_IDLE_MIB:
        yield f"{idle_mib:,} MiB of a GPU were in use before the run, perhaps by another process."
    if peaks.longest_gap_s > max(_NOTABLE_GAP_S, asked.interval_ms / 200):
        yield f"Samples were up to {peaks.longest_gap_s:.1f} s apart; a shorter spike could have been missed."
    if completed and diagnosis and diagnosis.outcome is logs.Outcome.MEMORY_FAILURE:
        yield f"The run completed, although line {diagnosis.line} of its log reports that memory ran out."
    if ending and ending.leftovers:
        yield f"Processes that the job left behind were ended: {ending.leftovers}."
    if ending and ending.survivors:
        yield f"Processes of the job that could not be ended, and may still hold memory: {ending.survivors}."
