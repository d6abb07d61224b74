"""ms-swift's GPUs, and how its batches follow from them."""

from typing import NamedTuple

from vrambench.catalog.versions import Release
from vrambench.config.options import Options
from vrambench.config.values import count, optional
from vrambench.frameworks.fields import nodes_for
from vrambench.frameworks.inputs import Inputs
from vrambench.frameworks.swift.config import NODES, PER_NODE
from vrambench.frameworks.swift.ray import TRAIN_GPUS

_EARLY_BATCH = 16  # that 3.4 to 3.6 accumulate to, unless they are told


class Sequences(NamedTuple):
    """Those of one GPU's micro-batch, and over all GPUs those of an optimizer step and of a generation."""

    micro_batch: int
    accumulated: int
    generated: int


def sequences_of(options: Options, release: Release, gpus: int) -> Sequences:
    """As `_init_generation_batch_params`, of either trainer."""
    if "micro_batch_size" in options.defaults:
        micro_batch = options.take("trainer.micro_batch", "micro_batch_size", count)
        step = accumulated = options.take("trainer.mini_batch_size", "global_batch_size", count)
    else:
        micro_batch = options.take("trainer.micro_batch", "per_device_train_batch_size", count)
        step = micro_batch * gpus
        usual = -(-_EARLY_BATCH // step) if (3, 4) <= release < (3, 7) else 1
        accumulated = step * (options.get("gradient_accumulation_steps", optional(count)) or usual)
    key = options.latest("generation_batch_size", "steps_per_generation")
    if key is None:
        return Sequences(micro_batch, accumulated, accumulated)
    size = options.take("trainer.batch_size", key, count)
    return Sequences(micro_batch, accumulated, size * step if key == "steps_per_generation" else size)


def visible_gpus(options: Options) -> int:
    """Those that CUDA_VISIBLE_DEVICES names; 0 if it is not set."""
    return len(
        [each for each in options.environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if each.strip()]
    )


def read_processes(options: Options, inputs: Inputs) -> tuple[int, int]:
    """The GPUs and the nodes. `--gpus` wins over the file; an override of the processes wins over both."""
    key = TRAIN_GPUS if options.has(TRAIN_GPUS) else PER_NODE
    options.spelling |= {"gpus": key, "nodes": NODES}
    if inputs.gpus is not None and not options.overridden(key):
        nodes = options.peek(NODES, count, 1)
        return inputs.gpus, nodes if nodes > 1 and inputs.gpus % nodes == 0 else nodes_for(inputs.gpus, None)
    nodes = options.get(
        NODES if options.has(NODES) or not options.has("num_machines") else "num_machines", count
    )
    if key == TRAIN_GPUS:
        return options.get(key, count), nodes
    if options.has(PER_NODE) and options.given[PER_NODE].value not in ("gpu", "auto"):
        per_node = options.get(PER_NODE, count)
        total = options.value("global_world_size", count, 0) if not options.overridden(PER_NODE) else 0
        return (total, total // per_node) if total and total % per_node == 0 else (per_node * nodes, nodes)
    if total_key := options.latest("num_processes", "num_gpus"):  # DeepSpeed's are on each node
        return options.get(total_key, count) * (nodes if total_key == "num_gpus" else 1), nodes
    if options.has(PER_NODE) or options.has("config_file"):
        per_node, why = visible_gpus(options) or inputs.local_gpus or 1, "one for each visible GPU"
    else:
        per_node, why = 1, "as NPROC_PER_NODE is not set"
    options.assumed["gpus"] = f"{per_node * nodes} process(es), {why}; give another number with --gpus."
    return per_node * nodes, nodes
