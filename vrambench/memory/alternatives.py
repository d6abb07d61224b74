"""The settings that may move either way in a search for speed: savings to undo, and other parallel sizes."""

from collections.abc import Iterator

from vrambench.memory.engines import serving_engine
from vrambench.memory.levers import Changes, Lever, divisors, switch, trained_parts, wider
from vrambench.memory.trainers import TRAINERS
from vrambench.memory.trainers.layouts import CUTS, layout_changes, layouts
from vrambench.spec import Job, Trainer

_SEQUENCES = (32, 64, 128, 256, 512, 1024)
_BUDGETS = ("token_budget", "logprob_token_budget", "reference_token_budget", "critic.token_budget")
_ZERO = ("zero1", "zero2", "zero3")


def alternatives(job: Job) -> Iterator[Lever]:
    """A lever's steps are in no order of strength, and none is what the job has.

    One without an effect sets a single size, and is named as that is in a sentence.
    """
    if engine := serving_engine(job):
        yield from _engine(job, [lever for lever in engine.levers(job) if lever.steps])
    if trainer := job.trainer:
        yield from _savings(trainer)
        yield from _layouts(job, trainer) if trainer.megatron else _shards(job, trainer)


def _among(job: Job, name: str, steps: list[Changes], effect: str, *sizes: str) -> Lever:
    others = [step for step in steps if any(job.at(path) != value for path, value in step.items())]
    return Lever(name, tuple(others), 1, effect, sizes=sizes)


def _engine(job: Job, offered: list[Lever]) -> Iterator[Lever]:
    rollout, tensor, data = job.rollout, "rollout.tensor_parallel", "rollout.data_parallel"
    steps = [{tensor: ways} for ways in wider(job, 0)]
    yield _among(job, "the rollout's tensor parallelism", steps, "", tensor)
    if job.model.experts and (rollout.data_parallel > 1 or any(data in each.steps[0] for each in offered)):
        # One lever for both sizes, since either may be slower alone where the two together are faster.
        steps = [
            {data: copies, tensor: ways, "rollout.expert_parallel": copies > 1}
            for copies in (*divisors(job.gpus)[1:], 1)
            for ways in wider(job, 0)
            if job.gpus % (copies * ways) == 0 and job.model.experts % (copies * ways) == 0
        ]
        effect = "each engine splits its attention and its experts differently"
        yield _among(job, "engine layout", steps, effect, tensor, data)
    steps = [{"rollout.max_num_seqs": count} for count in _SEQUENCES]
    yield _among(job, "max_num_seqs", steps, "", "rollout.max_num_seqs")
    effect = "generation uses CUDA graphs, which take a while to capture at the start"
    yield switch("graphs", rollout.enforce_eager, {"rollout.enforce_eager": False}, 1, effect)
    effect = "the engine keeps its memory while the trainer works"
    yield switch("awake", job.trainer and rollout.sleep, {"rollout.sleep": False}, 1, effect)
    for field, what in (("offloads_model", "weights stay"), ("offloads_optimizer", "optimizer state stays")):
        effect = f"the trainer's {what} on the GPU while the engine generates"
        yield switch(f"no {field}", getattr(rollout, field), {f"rollout.{field}": False}, 1, effect)


def _savings(trainer: Trainer) -> Iterator[Lever]:
    for owner, path, part in trained_parts(trainer):
        for field, effect in (
            ("param_offload", f"{owner}weights stay on the GPU"),
            ("optimizer_offload", f"{owner}optimizer state stays on the GPU"),
            ("cpu_offload", f"{owner}weights and their optimizer no longer live on the host"),
            ("gradient_checkpointing", f"{owner}activations are kept, and not recomputed"),
        ):
            yield switch(f"no {owner}{field}", getattr(part, field), {path + field: False}, 1, effect)
        on_host = part.megatron and part.megatron.cpu_optimizer_share
        changes = {path + "megatron.cpu_optimizer_share": 0.0}
        yield switch(f"{owner}GPU optimizer", on_host, changes, 1, f"the {owner}optimizer steps on the GPU")
    for field, effect in (
        ("reference_param_offload", "the reference stays on the GPU"),
        ("activation_offload", "saved activations stay on the GPU"),
        ("sleeps", "the trained models stay on the GPU between their turns"),
        ("fused_head", "logits are computed once, and whole"),
    ):
        yield switch(f"no {field}", getattr(trainer, field), {f"trainer.{field}": False}, 1, effect)


def _shards(job: Job, trainer: Trainer) -> Iterator[Lever]:
    backend, per_node = TRAINERS[trainer.strategy], job.gpus // job.nodes
    steps: list[Changes]
    if trainer.remove_padding and backend.splits_by_heads:
        for owner, path, _ in trained_parts(trainer):
            steps = [{path + "sequence_parallel": ways} for ways in wider(job, 0)]
            yield _among(job, f"{owner}sequence parallelism", steps, "", path + "sequence_parallel")
    if trainer.strategy in _ZERO:
        steps = [{"trainer.strategy": name} for name in _ZERO]
        yield _among(job, "stage", steps, "ZeRO shards more, or less; its checkpoints differ by stage")
    elif backend.sharded and job.gpus > 1:
        path = "trainer.reshard_after_forward"
        effect = "weights are gathered once for each micro-batch, or twice"
        yield _among(job, "resharding", [{path: True}, {path: False}], effect)
        groups = [per_node << shift for shift in range(job.nodes.bit_length() - 1)]
        steps = [
            {"trainer.shard_group_size": size} for size in (None, *groups) if job.gpus % (size or 1) == 0
        ]
        effect = "weights are sharded within a group of nodes, and each group has a copy"
        yield _among(job, "shard group", steps, effect)


def _layouts(job: Job, trainer: Trainer) -> Iterator[Lever]:
    """The pass sizes follow the layout, so here they rule none out."""
    free: Changes = {f"trainer.{name}": None for name in _BUDGETS if job.at(f"trainer.{name}")}
    bare = job.changed(free | {"trainer.micro_batch": 1})
    assert bare.trainer
    steps = [layout_changes(bare, bare.trainer, layout) for layout in layouts(bare, bare.trainer)]
    sizes = (f"trainer.megatron.{name}" for name in CUTS if name != "virtual")
    effect = "the model is cut differently; a distributed checkpoint may need converting"
    yield _among(job, "layout", steps, effect, *sizes, "trainer.sequence_parallel")
    steps = [{f"{path}megatron.virtual": n for _, path, _ in trained_parts(trainer)} for n in (2, 4)]
    yield _among(job, "virtual stages", steps, "the pipeline is interleaved, and idles less")
