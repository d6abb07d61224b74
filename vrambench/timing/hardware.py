"""The rates that a job's GPUs reach, alone and together."""

import math
from typing import NamedTuple

from vrambench.spec import Job
from vrambench.spec.device import Speed
from vrambench.timing.constants import TimeConstants

LARGEST_NODE = 8
_PCIE_PEER_SHARE = 0.5  # a ring over PCIe crosses the host, in both directions at once
# Of one small collective. Round figures, which no run here separates from the rest.
_LINK_LATENCY_S, _PCIE_LATENCY_S, _NETWORK_LATENCY_S = 1e-5, 3e-5, 5e-5


class Hardware(NamedTuple):
    """Rates are those of one GPU, in FLOP or bytes a second."""

    flops: float
    memory: float
    link: float
    network: float
    host: float
    stream: float
    node: int  # GPUs
    latency_s: float

    def ring_s(self, size: float, gpus: int, stride: int = 1, calls: float = 0) -> float:
        """Gathering or scattering `size` bytes in all among `gpus` that lie `stride` ranks apart.

        A ring across nodes can use the network cards of all its members on each node.
        """
        if gpus <= 1:
            return 0.0
        moved = size * (gpus - 1) / gpus
        if gpus * stride <= self.node:
            return moved / self.link + calls * self.latency_s
        rate = min(self.link, self.network * max(1, self.node // stride))
        return moved / rate + calls * _NETWORK_LATENCY_S * math.log2(gpus)

    def exchange_s(self, size: float, gpus: int, stride: int = 1, calls: float = 0) -> float:
        """An all-to-all of `size` bytes from each GPU, which has only its own network card for it."""
        if gpus * stride <= self.node or gpus <= 1:
            return self.ring_s(size, gpus, stride, calls)
        near = max(1, self.node // stride)
        sent = ((near - 1) / self.link + (gpus - near) / self.network) * size / gpus
        return sent + calls * _NETWORK_LATENCY_S * math.log2(gpus)


def network_gbit_s(speed: Speed, node: int) -> float:
    """For each GPU of a node. A job does not describe its network, so this is the usual one.

    Linked cards have an adapter each, as fast as their generation of PCIe allows. Others share one.
    """
    return (400 if speed.host_gb_s > 50 else 200) if speed.link_gb_s else 100 / node


def node_gpus(job: Job) -> int:
    """Those that reach each other without the network."""
    return max(1, min(job.gpus // job.nodes, LARGEST_NODE))


def hardware_of(job: Job, speed: Speed, known: TimeConstants) -> Hardware:
    """The rates of a job's cards."""
    node = node_gpus(job)
    link = speed.link_gb_s or _PCIE_PEER_SHARE * speed.host_gb_s
    network = network_gbit_s(speed, node) / 8
    share = known.amd_matmul_share if job.device.vendor == "amd" else known.matmul_share
    return Hardware(
        1 / (1 / (speed.tflops * 1e12 * share) + 1 / (speed.memory_gb_s * 1e9 * known.flops_per_byte)),
        speed.memory_gb_s * 1e9 * known.bandwidth_share,
        link * 1e9 * known.link_share,
        min(link, network) * 1e9 * known.link_share,
        speed.host_gb_s * 1e9 * known.host_share,
        speed.host_gb_s * 1e9 * known.stream_share,
        node,
        _LINK_LATENCY_S if speed.link_gb_s else _PCIE_LATENCY_S,
    )
