"""A diagnosis in the terminal: the verdict, the line that decides it, and what to change."""

from rich.text import Text

from vrambench.logs import Diagnosis
from vrambench.report.console import console, print_list, say
from vrambench.report.words import diagnosis_headline


def print_diagnosis(diagnosis: Diagnosis) -> None:
    """Write a diagnosis to standard output."""
    out = console()
    words, colour, details = diagnosis_headline(diagnosis)
    out.print(Text.assemble((words, f"bold {colour}"), details, "."))
    if diagnosis.evidence:
        say(f"\nLine {diagnosis.line:,}" if diagnosis.line else "\nEvidence", "bold")
        say(f"  {diagnosis.evidence}")
    print_list("What to do", diagnosis.advice, out)
    print_list("Notes", diagnosis.notes, out)
