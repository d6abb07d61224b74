"""The ways in which Megatron can cut a model over a job's GPUs."""

import math
from dataclasses import replace
from typing import NamedTuple

from vrambench.memory.levers import Changes, divisors, trained_parts
from vrambench.memory.tokens import longest_sequence
from vrambench.spec import Job, Trainer
from vrambench.spec.parallel import Megatron

# The fields that all roles share, since a process has one set of parallel groups.
CUTS = ("tensor", "pipeline", "virtual", "expert", "expert_tensor")
SPLIT = ("first_layers", "last_layers", "counts_embedding", "counts_loss", "chunk_layers")
_BUDGETS = ("token_budget", "logprob_token_budget", "reference_token_budget", "critic.token_budget")
_MOST_STAGES, _MOST_CONTEXT, _LEAST_CONTEXT_TOKENS = 16, 16, 2048


class Layout(NamedTuple):
    dims: Megatron
    context: int

    @property
    def traffic(self) -> float:
        """An order among layouts, and no measure of speed."""
        dims = self.dims
        cuts = dims.tensor * dims.pipeline * (dims.expert_tensor or 1)
        # Stages idle the more, the more there are; tokens cross between nodes once experts fill one.
        experts = 0.4 * math.log2(dims.expert) + dims.expert / 32
        return math.log2(cuts) + dims.pipeline / 8 + 1.5 * math.log2(self.context) + experts


def layouts(job: Job, trainer: Trainer) -> list[Layout]:
    """Those that the models' shapes and the mini-batch allow, cheapest first. Tensors stay in a node."""
    own, shape = trainer.megatron or Megatron(), job.model
    critic = (trainer.critic and trainer.critic.model) or shape
    heads = math.gcd(shape.heads, shape.kv_heads, critic.heads, critic.kv_heads, job.gpus // job.nodes)
    sequences = (trainer.mini_batch_size or trainer.batch_size) * job.rollout.samples
    longest = min(_MOST_CONTEXT, longest_sequence(job.lengths) // _LEAST_CONTEXT_TOKENS)
    # Padded batches and recurrent layers cannot be cut along the sequence in every release.
    widest = max(
        trainer.sequence_parallel, longest if trainer.remove_padding and not shape.recurrent_layers else 1
    )
    unit = 1 if trainer.token_budget else trainer.micro_batch
    found = []
    for pipeline in divisors(job.gpus):
        ends = _ends(shape.layers, pipeline)
        if pipeline > _MOST_STAGES or ends is None or ends != _ends(critic.layers, pipeline):
            continue
        staged = replace(own, counts_embedding=False, counts_loss=False, chunk_layers=None, virtual=1)
        staged = replace(staged, pipeline=pipeline, first_layers=ends[0], last_layers=ends[1])
        in_stage = job.gpus // pipeline
        for tensor in divisors(math.gcd(heads, in_stage)):
            contexts = [
                ways
                for ways in divisors(in_stage // tensor)
                if ways <= widest
                if sequences % (in_stage // tensor // ways * unit) == 0 and _holds(job, trainer, ways)
            ]
            for expert, expert_tensor in _expert_cuts(shape.experts, tensor, in_stage) if contexts else ():
                dims = replace(
                    staged, tensor=tensor, expert=expert, expert_tensor=expert_tensor, split_sequence=True
                )
                found += [Layout(dims, ways) for ways in contexts]
    return sorted(found, key=lambda layout: layout.traffic)


def layout_changes(job: Job, trainer: Trainer, layout: Layout) -> Changes:
    """A token budget counts one GPU's tokens, so more context parallelism saves only if it falls too."""
    changes: Changes = {}
    for _, path, _ in trained_parts(trainer):
        changes |= {
            f"{path}megatron.{name}": getattr(layout.dims, name) for name in (*CUTS, *SPLIT, "split_sequence")
        }
        changes[path + "sequence_parallel"] = layout.context
    if layout.context > trainer.sequence_parallel:
        least = math.ceil(longest_sequence(job.lengths) / layout.context)
        changes |= {f"trainer.{name}": least for name in _BUDGETS if (job.at(f"trainer.{name}") or 0) > least}
    return changes


def _holds(job: Job, trainer: Trainer, context: int) -> bool:
    """Whether each token budget still holds the longest sequence."""
    budgets = filter(None, (job.at(f"trainer.{name}") for name in _BUDGETS))
    return context >= trainer.sequence_parallel or all(
        each * context >= longest_sequence(job.lengths) for each in budgets
    )


def _ends(layers: int, pipeline: int) -> tuple[int | None, int | None] | None:
    """Where the layers do not divide, the end stages take fewer: they hold the embedding and the head."""
    if layers % pipeline == 0:
        return None, None
    rest = layers - math.ceil(layers / pipeline) * (pipeline - 2)
    return (rest - rest // 2, rest // 2) if rest >= 2 else None


def _expert_cuts(experts: int, tensor: int, in_stage: int) -> list[tuple[int, int | None]]:
    """Experts are cut into pieces only once each GPU has as few as it can."""
    if not experts:
        return [(1, None)]
    sizes = divisors(math.gcd(experts, in_stage))
    pieces = divisors(math.gcd(tensor, in_stage // sizes[-1]))[1:]
    return [*((size, 1) for size in sizes), *((sizes[-1], ways) for ways in pieces)]


def nearest_layout(job: Job, trainer: Trainer) -> Layout | None:
    """The allowed layout whose sizes are nearest to the job's own."""

    def sizes(layout: Layout) -> tuple[int, ...]:
        dims = layout.dims
        return dims.tensor, dims.pipeline, dims.expert, dims.expert_tensor or dims.tensor, layout.context

    own = sizes(Layout(trainer.megatron or Megatron(), trainer.sequence_parallel))
    return min(
        layouts(job, trainer),
        key=lambda layout: sum(abs(math.log(new / old)) for new, old in zip(sizes(layout), own, strict=True)),
        default=None,
    )
