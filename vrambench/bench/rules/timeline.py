"""vrambench's own forecast as a predictor."""

from collections.abc import Iterable

from vrambench.bench.predictor import Prediction, TaskView
from vrambench.fitting.fit import fit_constants
from vrambench.memory.constants import Constants, shipped
from vrambench.memory.forecast import forecast


def _predictions(task: TaskView, constants: Constants) -> list[Prediction]:
    return [
        Prediction.from_forecast(query.query_id, forecast(query.job, constants)) for query in task.queries
    ]


class TimelineRule:
    """The stage timeline, with its round priors adjusted on the task's sources alone."""

    def predict(self, task: TaskView) -> Iterable[Prediction]:
        return _predictions(task, fit_constants(task.runs))


class Shipped:
    """The stage timeline as `predict` runs it. Its constants were fitted to every bundled run."""

    saw_targets = True

    def predict(self, task: TaskView) -> Iterable[Prediction]:
        return _predictions(task, shipped())
