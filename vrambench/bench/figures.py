"""Scores that the study published for estimators that vrambench does not run."""

from dataclasses import dataclass

from vrambench.bench.rules import RULES
from vrambench.dataset.cells import number, whole
from vrambench.dataset.published import Published, at
from vrambench.files.tables import read_table

_COUNTS = (
    "queries",
    "approved",
    "approved_within_margin",
    "approved_above_margin",
    "approved_memory_failure",
    "rejected_within_margin",
    "target_within_margin",
)


@dataclass(frozen=True, slots=True)
class Figures:
    """One method on one track, under the score's key names."""

    method: str
    track: str
    queries: int
    correct_three_state: int
    approved: int
    approved_within_margin: int
    approved_above_margin: int
    approved_memory_failure: int
    rejected_within_margin: int
    target_within_margin: int


def published_figures(published: Published) -> tuple[Figures, ...]:
    """The rows of published/estimator_scores.csv, without the rules that are computed here."""
    path = published.root / "published" / "estimator_scores.csv"
    if not path.is_file():
        return ()
    columns = ("method", "track", "three_state_accuracy", *_COUNTS)
    figures = []
    for place, row in read_table(path, columns).require(*columns).records():
        with at(place):
            counts = {name: whole(row[name], name) or 0 for name in _COUNTS}
            # The accuracy is given to four decimals, which is enough to recover the count.
            correct = round((number(row["three_state_accuracy"], "the accuracy") or 0) * counts["queries"])
        if row["method"] not in RULES:
            figures.append(Figures(row["method"], row["track"], correct_three_state=correct, **counts))
    return tuple(figures)
