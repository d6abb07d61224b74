"""From verl's options to a job."""

from vrambench.config.options import Options
from vrambench.config.values import count, flag, optional, whole
from vrambench.frameworks.fields import nodes_for
from vrambench.frameworks.inputs import Inputs
from vrambench.frameworks.verl.actor import read_trainer
from vrambench.frameworks.verl.config import VerlConfig, config_of
from vrambench.frameworks.verl.rollout import read_lengths, read_rollout
from vrambench.frameworks.vllm import with_engine_choice
from vrambench.spec import Job, Schedule

PER_NODE, NODES = "trainer.n_gpus_per_node", "trainer.nnodes"


def read(inputs: Inputs) -> tuple[Job, VerlConfig]:
    """The job, and the configuration with its record of how it was read."""
    config = config_of(inputs.settings, inputs.versions.verl)
    gpus, nodes = _cluster(config.options, inputs)
    lengths = read_lengths(config, inputs)
    trains = not (
        inputs.generation_only or config.generation_file or "main_generation" in inputs.source.entry
    )
    job = inputs.job(
        gpus,
        nodes,
        lengths=lengths,
        rollout=read_rollout(config, inputs, lengths, gpus),
        trainer=read_trainer(config, inputs.model, gpus) if trains else None,
        schedule=_schedule(config.options) if trains else Schedule(),
    )
    return with_engine_choice(job, config.options.environment, inputs.source.stored), config


def _cluster(options: Options, inputs: Inputs) -> tuple[int, int]:
    """The total and the nodes. `--gpus` wins over the file; overrides of both factors win over `--gpus`."""
    options.spelling |= {"gpus": PER_NODE, "nodes": NODES}
    overridden = [key for key in (PER_NODE, NODES) if options.overridden(key)]
    total = inputs.gpus
    if total is None and inputs.local_gpus and not inputs.source.settings and not overridden:
        total = inputs.local_gpus
        options.assumed["gpus"] = f"{total} GPU(s), as on this machine; give another number with --gpus."
    if total is None or len(overridden) == 2:
        nodes = options.get(NODES, count)
        gpus = options.take("gpus", PER_NODE, count) * nodes
        if total not in (None, gpus):
            options.assumed["gpus"] = f"The overrides give {gpus} GPUs, and win over --gpus {total}."
        return gpus, nodes
    nodes, per_node = options.peek(NODES, count, 1), options.peek(PER_NODE, count, 8)
    if total == nodes * per_node or (overridden == [NODES] and total % nodes == 0):
        return total, nodes
    nodes = nodes_for(total, per_node if nodes > 1 or overridden == [PER_NODE] else None)
    if nodes > 1:
        options.assumed["nodes"] = f"The {total} GPUs are taken as {nodes} nodes of {total // nodes}."
    return total, nodes


def _schedule(options: Options) -> Schedule:
    """What cannot be known is taken to happen."""
    steps = options.peek("trainer.total_training_steps", optional(whole), None)
    return Schedule(
        steps=steps if steps and steps > 0 else None,
        validation=options.peek("trainer.val_before_train", flag, True)
        or options.peek("trainer.test_freq", whole, 1) > 0,
        checkpoint=options.peek("trainer.save_freq", whole, 1) > 0,
    )
