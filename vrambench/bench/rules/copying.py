"""Rules that fit nothing: they copy a measurement, or always give the same answer."""

from collections.abc import Iterator
from dataclasses import replace

from vrambench.bench.predictor import Prediction, Query, TaskView
from vrambench.bench.tracks import donor_for
from vrambench.spec import State


def copied_label(query: Query) -> Prediction:
    """The matched source's label. With no measurement to go by, the only safe answer is to reject."""
    if query.matched_source is None:
        return Prediction(query.query_id, State.MEMORY_FAILURE, fallback=True)
    return Prediction(query.query_id, query.matched_source.state)


def fallback(query: Query) -> Prediction:
    """What a rule answers where it cannot be applied."""
    return replace(copied_label(query), fallback=True)


class SourceLabel:
    """The label of the matched source."""

    def predict(self, task: TaskView) -> Iterator[Prediction]:
        return map(copied_label, task.queries)


class AlwaysApprove:
    """Everything fits."""

    def predict(self, task: TaskView) -> Iterator[Prediction]:
        return (Prediction(query.query_id, State.WITHIN_MARGIN) for query in task.queries)


class AlwaysReject:
    """Nothing fits."""

    def predict(self, task: TaskView) -> Iterator[Prediction]:
        return (Prediction(query.query_id, State.MEMORY_FAILURE) for query in task.queries)


class DonorCopy:
    """The label and peak of the closest source with the same workload and level, else of the matched one."""

    def predict(self, task: TaskView) -> Iterator[Prediction]:
        for query in task.queries:
            donor = donor_for(query.job, task.sources)
            copied = donor or query.matched_source
            if copied is None:
                yield fallback(query)
            else:
                peak_mib = copied.peak_mib if copied.completed else None
                yield Prediction(query.query_id, copied.state, peak_mib, fallback=donor is None)
