"""Larger panels, made from runs that were not designed for a replay.

Their settings have three seeds. In each of three rotations one is the screen and the other two are the truth.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from vrambench.bench.replay.cases import CandidateView, ReplayCandidate, ReplayCase
from vrambench.dataset.model import BENCHMARK, SEEDS_FOR_A_LABEL, Configuration, Dataset
from vrambench.spec import Job, State

# Which configurations each panel takes.
PANELS: dict[str, Callable[[Configuration], bool]] = {
    "six_level": lambda each: (each.panel, each.study) == (BENCHMARK, "boundary"),
    "7b": lambda each: each.panel in ("completion_replication", "offload_factorial"),
    "mi250x": lambda each: each.panel == "mi250x",
}


def panel_cases(name: str, dataset: Dataset) -> tuple[ReplayCase, ...]:
    """A case holds two or more settings of one job within one study, once for each rotation."""
    taken = [
        each for each in dataset.configurations if PANELS[name](each) and len(each.runs) == SEEDS_FOR_A_LABEL
    ]
    groups: dict[tuple[str, Job], dict[Job, Configuration]] = {}
    for each in taken:
        # A study may hold one job under two names; it is one candidate.
        groups.setdefault((each.study, _unsized(each.job)), {}).setdefault(each.job, each)
    cases = []
    for group in groups.values():
        if len(ordered := sorted(group.values(), key=lambda each: ladder_rank(each.job))) > 1:
            options = [CandidateView(each.id, each.job, _donor(each, taken)) for each in ordered]
            cases += [_rotation(ordered, options, screen) for screen in range(SEEDS_FOR_A_LABEL)]
    return tuple(sorted(cases, key=lambda case: case.case_id))


def ladder_rank(job: Job) -> tuple[float, bool, bool, int]:
    """From the setting that should need the least memory to the one that should need the most."""
    assert job.trainer is not None
    rollout, trainer = job.rollout, job.trainer
    return rollout.utilization, not rollout.sleep, not trainer.param_offload, trainer.micro_batch


def _unsized(job: Job) -> Job:
    sizes = {"trainer.micro_batch": 1, "rollout.utilization": 1.0}
    return job.changed(sizes | {"trainer.param_offload": False, "rollout.sleep": True})


def _donor(target: Configuration, others: Iterable[Configuration]) -> Configuration | None:
    """The same setting, measured in the same study on the other model that is nearest in size."""
    model = target.job.model
    donors = [
        each
        for each in others
        if each.study == target.study
        and each.job.model != model
        and each.state is not State.UNRESOLVED
        and replace(each.job, model=model) == target.job
    ]
    return min(donors, key=lambda each: abs(each.job.model.parameters - model.parameters), default=None)


def _rotation(
    configurations: Sequence[Configuration], options: Sequence[CandidateView], screen: int
) -> ReplayCase:
    candidates = []
    for configuration, option in zip(configurations, options, strict=True):
        slots = [(run,) for run in sorted(configuration.runs, key=lambda run: (run.seed or 0, run.run_id))]
        candidates.append(ReplayCandidate(option, slots.pop(screen), tuple(slots)))
    first = configurations[0]
    job = first.job
    about = (first.study, job.model.name.rpartition("/")[2], job.lengths.workload, f"{job.gpus}gpu", first.id)
    return ReplayCase(f"{'/'.join(map(str, about))}/rotation-{screen + 1}", tuple(candidates))
