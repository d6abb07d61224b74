"""How each track's tasks are made, and which source stands closest to each target."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import log

from vrambench.bench.tasks import PUBLISHED_TRACKS, QueryIds, Task
from vrambench.dataset.model import BENCHMARK, Configuration, Dataset, short_id
from vrambench.dataset.published import Published
from vrambench.errors import InputError
from vrambench.spec import Job, State, Trainer

_FOLD_STUDIES = ("boundary", "four_gpu")  # the study's own pool for its family folds
# Scores stay comparable only while a track's queries and sources do, so later panels are in no track.
_PANELS = (
    *(BENCHMARK, "adaptation", "completion_replication", "decision", "estimation", "fixed_length"),
    *("host_capacity", "mi250x", "near_boundary", "offload_factorial"),
)
_SMALL_PARAMETERS = 4e9
_COLUMNS = ("query_id", "task_id", "track", "source_configuration_id", "target_configuration_id")

Matcher = Callable[[Job, Iterable[Configuration]], Configuration | None]


def _trainer(job: Job) -> Trainer:
    return job.trainer or Trainer()


def _level(job: Job) -> tuple[int, float, bool]:
    return _trainer(job).micro_batch, job.rollout.utilization, _trainer(job).param_offload


def _apart(one: float, other: float) -> float:
    return round(abs(log(one / other)), 9)


def donor_for(job: Job, pool: Iterable[Configuration]) -> Configuration | None:
    """The study's choice: the same workload and level; then the same GPU, count, family and nearest size."""
    level, workload = _level(job), job.lengths.workload
    return min(
        (each for each in pool if each.job.lengths.workload == workload and _level(each.job) == level),
        key=lambda each: (
            each.job.device != job.device,
            each.job.gpus != job.gpus,
            each.job.model.model_type != job.model.model_type,
            _apart(each.job.model.parameters, job.model.parameters),
            each.id,
        ),
        default=None,
    )


def nearest_to(job: Job, pool: Iterable[Configuration]) -> Configuration | None:
    """The closest in the settings that matter most to memory, taken in that order."""
    closest = list(pool)
    distances: tuple[Callable[[Job], float], ...] = (
        lambda other: _apart(other.rollout.utilization, job.rollout.utilization),
        lambda other: other.rollout.sleep != job.rollout.sleep,
        lambda other: _trainer(other).param_offload != _trainer(job).param_offload,
        lambda other: _apart(other.model.parameters, job.model.parameters),
        lambda other: other.gpus != job.gpus,
        lambda other: _apart(_trainer(other).micro_batch, _trainer(job).micro_batch),
        lambda other: other.lengths.workload != job.lengths.workload,
        lambda other: (other.lengths != job.lengths) + (other.schedule != job.schedule),
    )
    for distance in distances:
        closest = _least(closest, distance)
    return min(closest, key=lambda each: each.id, default=None)


def _least(pool: list[Configuration], distance: Callable[[Job], float]) -> list[Configuration]:
    distances = [distance(each.job) for each in pool]
    least = min(distances, default=0)
    return [each for each, apart in zip(pool, distances, strict=True) if apart == least]


def published_tasks(published: Published, dataset: Dataset) -> list[Task]:
    """The tasks of queries.csv, under their published ids."""
    grouped: dict[tuple[str, str], list[QueryIds]] = defaultdict(list)
    for place, row in published.table("queries.csv", *_COLUMNS).records():
        if problem := _problem(row, dataset):
            raise InputError(f"{place}: {problem}.")
        question = QueryIds(row["query_id"], row["target_configuration_id"], row["source_configuration_id"])
        grouped[row["task_id"], row["track"]].append(question)
    return [
        Task(task_id, track, tuple(sorted({str(each.matched_source) for each in asked})), tuple(asked))
        for (task_id, track), asked in grouped.items()
    ]


def _problem(row: dict[str, str], dataset: Dataset) -> str | None:
    if not row["query_id"] or not row["task_id"]:
        return "query_id or task_id is blank"
    if row["track"] not in PUBLISHED_TRACKS:
        return f"unknown track {row['track']!r}"
    cases = set()
    for end in ("source", "target"):
        key = row[f"{end}_configuration_id"]
        found = dataset.by_id.get(key)
        if found is None or found.state is State.UNRESOLVED:
            return f"the {end} {key!r} is not a labelled configuration"
        if row.get(f"{end}_case_id", found.case_id) != found.case_id:
            return f"{end}_case_id contradicts configurations.csv"
        cases.add(found.case_id)
    return "the source and the target belong to one case" if len(cases) == 1 else None


def harder_tasks(dataset: Dataset) -> list[Task]:
    """The tasks of the harder tracks, as far as the data set has sources and targets for them."""
    labelled = [each for each in dataset.labelled if each.panel in _PANELS]
    a100 = [each for each in labelled if each.job.device.name.startswith("A100")]
    mi250x = [each for each in labelled if each.job.device.name.startswith("MI250X")]
    small, large = _split(a100, lambda job: job.model.parameters <= _SMALL_PARAMETERS)
    tasks = [
        *_family_folds(
            [each for each in labelled if each.panel == BENCHMARK and each.study in _FOLD_STUDIES]
        ),
        _task("size_transfer", "7b", small, large),
        _task("hardware_transfer", "mi250x", a100, mi250x),
        _task("adaptation_transfer", "a100", *_split(a100, _is_lora_without_critic)),
        _task("adaptation_transfer", "mi250x", *_split(mi250x, _is_lora_without_critic)),
    ]
    return [
        task
        for task in (*(task for task in tasks if task.sources), _task("zero_shot", "any", (), labelled))
        if task.queries
    ]


def _is_lora_without_critic(job: Job) -> bool:
    return job.trainer is not None and job.trainer.lora_rank > 0 and job.trainer.critic is None


def _split(
    pool: Sequence[Configuration], test: Callable[[Job], bool]
) -> tuple[list[Configuration], list[Configuration]]:
    return [each for each in pool if test(each.job)], [each for each in pool if not test(each.job)]


def _family_folds(pool: Sequence[Configuration]) -> Iterator[Task]:
    for family in sorted({each.job.model.model_type for each in pool}):
        held_out = [each for each in pool if each.job.model.model_type == family]
        rest = [each for each in pool if each.job.model.model_type != family]
        yield _task("family_holdout", family, rest, held_out, donor_for)


def _task(
    track: str,
    name: str,
    sources: Sequence[Configuration],
    targets: Sequence[Configuration],
    match: Matcher = nearest_to,
) -> Task:
    questions = []
    for target in targets:
        matched = match(target.job, sources)
        questions.append(
            QueryIds(short_id("query", track, target.id), target.id, matched.id if matched else None)
        )
    questions.sort(key=lambda question: question.query_id)
    return Task(f"{track}-{name}", track, tuple(each.id for each in sources), tuple(questions))
