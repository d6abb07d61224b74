"""The page for a study: its seal, what was predicted, and what the runs gave."""

from dataclasses import replace

from vrambench.report.html.drawing import pens_for
from vrambench.report.html.page import Page
from vrambench.report.html.scatter import point_of, scatters
from vrambench.report.html.study_chart import study_chart
from vrambench.report.study import REHEARSAL, amendment_line, result_notes
from vrambench.study.audit import time_notes
from vrambench.study.collecting import results_of
from vrambench.study.opening import Study

_MOST_ROWS = 60
_KINDS = {
    "sealed": (
        "good",
        "Sealed, and intact",
        "The design, the predictions and every recorded run match their hashes.",
    ),
    "unsealed": ("none", "Not sealed", "This is a design alone: nothing is predicted, and nothing has run."),
    "imported": ("none", "Imported", "Others designed and ran it; it was not sealed by vrambench."),
}


def study_page(study: Study) -> Page:
    """A rehearsal's page has no measured peak: those are host memory."""
    tone, words, sentence = _KINDS[study.verification.kind]
    # Stored results are never those of a mere design, but its account is the same: every slot is open.
    as_sealed = replace(study, verification=replace(study.verification, kind="sealed"))
    results = results_of(as_sealed if study.verification.kind == "unsealed" else study)
    scores = sorted(
        results["scores"].items(),
        key=lambda item: (item[1]["approved_memory_failure"], -item[1]["correct_three_state"]),
    )
    pens = pens_for(study.predictions)
    names = {each.id: each.id.removeprefix(f"{study.protocol.name}-") for each in study.configurations}
    shown = {
        names[each.id]: replace(each, runs=()) if study.rehearsal else each
        for each in study.configurations[:_MOST_ROWS]
    }
    anything = study.predictions or any(each.runs for each in shown.values())
    predicted = {pens[name]: own for name, own in study.predictions.items()}
    plotted = {
        name: points
        for name, own in ({} if study.rehearsal else study.predictions).items()
        if (points := [point for each in study.configurations if (point := point_of(each, own[each.id]))])
    }
    values = {
        "results": results,
        "notices": [f"No GPU measurement. {REHEARSAL}"] * study.rehearsal,
        "tone": tone,
        "words": words,
        "sentences": [sentence],
        "names": names,
        "pens": pens,
        "scores": scores,
        "chart": study_chart(shown, predicted) if anything else None,
        "charted": len(shown),
        "plots": dict(zip(plotted, scatters("study", list(plotted.items())), strict=True)),
        "notes": list(result_notes(results)),
        "amendments": [amendment_line(row) for row in results["amendments"]],
        "seal": study.seal,
        "time_notes": list(time_notes(study.verification.stamps)) if study.seal else [],
    }
    return Page(
        "study", f"{'CPU rehearsal of study' if study.rehearsal else 'Study'} {study.protocol.name}", values
    )
