"""The GPUs and nodes of a job, from an option for its nodes and one for the GPUs on each."""

from vrambench.config.options import Options
from vrambench.config.values import count
from vrambench.frameworks.fields import nodes_for
from vrambench.frameworks.inputs import Inputs

PER_NODE, NODES = "trainer.n_gpus_per_node", "trainer.nnodes"


def read_cluster(
    options: Options, inputs: Inputs, nodes_key: str = NODES, per_node_key: str = PER_NODE
) -> tuple[int, int]:
    """The total and the nodes. `--gpus` wins over the file; overrides of both factors win over `--gpus`."""
    options.spelling |= {"gpus": per_node_key, "nodes": nodes_key}
    overridden = [key for key in (per_node_key, nodes_key) if options.overridden(key)]
    total = inputs.gpus
    if total is None and inputs.local_gpus and not inputs.source.settings and not overridden:
        total = inputs.local_gpus
        options.assumed["gpus"] = f"{total} GPU(s), as on this machine; give another number with --gpus."
    if total is None or len(overridden) == 2:
        nodes = options.get(nodes_key, count)
        gpus = options.take("gpus", per_node_key, count) * nodes
        if total not in (None, gpus):
            options.assumed["gpus"] = f"The overrides give {gpus} GPUs, and win over --gpus {total}."
        return gpus, nodes
    nodes, per_node = options.peek(nodes_key, count, 1), options.peek(per_node_key, count, 8)
    if total == nodes * per_node or (overridden == [nodes_key] and total % nodes == 0):
        return total, nodes
    nodes = nodes_for(total, per_node if nodes > 1 or overridden == [per_node_key] else None)
    if nodes > 1:
        options.assumed["nodes"] = f"The {total} GPUs are taken as {nodes} nodes of {total // nodes}."
    return total, nodes
