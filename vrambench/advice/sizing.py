"""How few GPUs of a kind a job needs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from vrambench.advice.levers import saving_levers
from vrambench.advice.options import Option, PlanContext, harmless_changes, refusal_keys
from vrambench.advice.search import LeverSearch, Overshoot
from vrambench.memory.levers import Changes
from vrambench.spec import Device, Job

_NODE_GPUS = 8
_MOST_NODES = 64


@dataclass(frozen=True, slots=True)
class Sizing:
    """`None` where no count up to 64 nodes is enough."""

    device: Device
    gpus_unchanged: int | None  # with the job's settings as they are
    option: Option | None  # the fewest GPUs, with changes that leave the training result as it is
    withheld: Option | None = None  # in its place, while the plan is blocked
    unchanged: Option | None = None  # on `gpus_unchanged`

    def to_dict(self) -> dict[str, Any]:
        """The sizing as JSON values."""
        return {
            "gpu": self.device.name,
            "gpus_unchanged": self.gpus_unchanged,
            **(self.option.to_dict() if self.option else {"gpus": None}),
            "withheld": self.withheld and self.withheld.to_dict(),
            "unchanged": self.unchanged and self.unchanged.to_dict(),
        }


def fewest_gpus(context: PlanContext, overshoot: Overshoot, device: Device) -> Sizing:
    """The smallest cluster of a GPU on which the job fits safely, with changes and without."""
    context = context.on(device)
    clusters = clusters_of(context.job, overshoot)
    options = (_option(context, overshoot, cluster) for cluster in clusters)
    fewest = next(filter(None, options), None)
    if fewest is None or not fewest.forecast.safe:
        return Sizing(device, None, None, fewest)
    plain = [each for each in clusters if each.keys() <= {"gpus", "nodes"} and not context.repair.overrides]
    as_it_is = (
        context.option(cluster, []) for cluster in plain if overshoot.safe(context.job.changed(cluster))
    )
    unchanged = next(filter(None, as_it_is), None)
    return Sizing(device, unchanged.forecast.job.gpus if unchanged else None, fewest, unchanged=unchanged)


def clusters_of(job: Job, overshoot: Overshoot) -> list[Changes]:
    """The changes that put a job on each number of GPUs that its framework accepts, from the fewest."""
    return [each for each in _clusters(job) if refusal_keys(job.changed(each)) <= overshoot.refused]


def _option(context: PlanContext, overshoot: Overshoot, cluster: Changes) -> Option | None:
    resized = context.job.changed(cluster)
    if overshoot.safe(resized):
        return context.option(cluster, [])
    levers = [lever for lever in saving_levers(resized) if not lever.changes_training]
    search = LeverSearch(resized, context.expressible(levers, cluster), overshoot)
    choice = search.any_that_fits()
    if choice is None:
        return None
    return context.option(cluster | search.changes(choice), [lever for lever, _ in search.pulled(choice)])


def _clusters(job: Job) -> Iterator[Changes]:
    """Powers of two and the job's own count, each with the parallel sizes lowered until they divide it."""
    per_node = job.gpus // job.nodes if job.nodes > 1 else max(job.gpus, _NODE_GPUS)
    within_node = {2**power for power in range(per_node.bit_length())}
    counts = {*within_node, job.gpus, *(per_node * 2**power for power in range(_MOST_NODES.bit_length()))}
    for gpus in sorted(counts):
        wanted: Changes = {"gpus": gpus, "nodes": math.ceil(gpus / per_node)}
        sliced = wanted["rollout.tensor_parallel"] = math.gcd(job.rollout.tensor_parallel, gpus)
        wanted["rollout.data_parallel"] = math.gcd(job.rollout.data_parallel, gpus // sliced)
        if trainer := job.trainer:
            ways = wanted["trainer.sequence_parallel"] = math.gcd(trainer.sequence_parallel, gpus)
            if trainer.critic:
                wanted["trainer.critic.sequence_parallel"] = math.gcd(trainer.critic.sequence_parallel, gpus)
            # Every data-parallel rank takes the same number of a mini-batch's sequences.
            sequences = (trainer.mini_batch_size or trainer.batch_size) * job.rollout.samples * ways
            sequences *= math.gcd(trainer.model_parallel, gpus // ways)
            if sequences % gpus and gpus != job.gpus:
                continue
            if not trainer.token_budget and gpus != job.gpus:
                wanted["trainer.micro_batch"] = math.gcd(trainer.micro_batch, sequences // gpus)
        if gpus != job.gpus:
            wanted |= _for_this_count(job, wanted)
        yield {path: value for path, value in wanted.items() if value != job.at(path)}


def _for_this_count(job: Job, wanted: Changes) -> Changes:
    """Micro-batches and token budgets that the other number of GPUs would be refused without."""
    own = harmless_changes(job)
    return {path: value for path, value in harmless_changes(job.changed(wanted)).items() if path not in own}
