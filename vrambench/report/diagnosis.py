"""A diagnosis in the terminal: the verdict, the line that decides it, and what to change."""

from rich.text import Text

from vrambench.logs import Diagnosis, Outcome
from vrambench.report.console import console, print_list, say

_VERDICTS = {
    Outcome.RAN: ("The run completed", "green"),
    Outcome.MEMORY_FAILURE: ("Out of GPU memory", "red"),
    Outcome.HOST_OOM: ("Out of host memory", "red"),
    Outcome.OTHER_FAILURE: ("Failed, but not for lack of memory", "yellow"),
    Outcome.UNDETERMINED: ("Undetermined: the log states no cause", "yellow"),
}


def print_diagnosis(diagnosis: Diagnosis) -> None:
    """Write a diagnosis to standard output."""
    out = console()
    words, colour = _VERDICTS[diagnosis.outcome]
    details = f", in {diagnosis.stage.value}" if diagnosis.stage else ""
    if diagnosis.last_step is not None:
        details += f", after step {diagnosis.last_step:,}"
    if diagnosis.outcome is not Outcome.RAN:
        details += f" ({diagnosis.kind})"
    out.print(Text.assemble((words, f"bold {colour}"), details, "."))
    if diagnosis.evidence:
        say(f"\nLine {diagnosis.line:,}" if diagnosis.line else "\nEvidence", "bold")
        say(f"  {diagnosis.evidence}")
    print_list("What to do", diagnosis.advice, out)
    print_list("Notes", diagnosis.notes, out)
