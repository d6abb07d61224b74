"""The measured runs most like a job: public logs, and the study's own."""

from dataclasses import replace

from vrambench.memory.evidence import nearest_runs
from vrambench.spec.forecast import PublicRun
from vrambench.web.calls.answer import Json
from vrambench.web.calls.session import Asked


def runs_near(asked: Asked, rows: list[Json]) -> Json:
    """`rows` are the benchmark's table. Those of the study have `alike`, a `PublicRun`'s fields."""
    job, constants = asked.question.reading.job, asked.question.constants
    near = []
    for run in nearest_runs(job, constants):
        same = (row for row in rows if (row["url"], row["gpus"]) == (run.url, run.gpus))
        # One page may publish several runs, and then none of their figures is known to be this one's.
        own = [row for row in same if row["result"] == run.outcome and row["model"] in (run.model, "")]
        own = [row for row in own if row["gpu"].startswith(run.gpu)] or own
        known = {"model": run.model, "gpu": run.gpu, "gpus": run.gpus}
        near += (
            [own[0] | known | ({} if len(own) == 1 else {"peak": "", "about": run.strategy})] if own else []
        )

    def apart(row: Json) -> int:
        return sum(job.at(path) != value for path, value in row["settings"].items())

    # Runs that are equally near keep their order, so those with the job's own settings come first.
    studied = sorted((row for row in rows if "alike" in row), key=apart)
    runs = tuple(PublicRun(**row["alike"] | {"url": str(index)}) for index, row in enumerate(studied))
    found = nearest_runs(job, replace(constants, logs=replace(constants.logs, runs=runs)))
    return {"runs": [*near, *(studied[int(run.url)] for run in found)]}
