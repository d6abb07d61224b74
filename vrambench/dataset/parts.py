"""Each part of a job, from the run table's columns that decide it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, TypeVar
from unicodedata import normalize

from vrambench.catalog.devices import resolve_device
from vrambench.catalog.models import resolve_model
from vrambench.catalog.study import DEFAULT_WORKLOAD
from vrambench.catalog.workloads import WORKLOADS, Workload, resolve_workload
from vrambench.dataset import cells as parse
from vrambench.errors import InputError
from vrambench.files.tables import snake_case
from vrambench.spec import DEFAULT_MARGIN_MIB, Critic, Device, Lengths, Rollout, Schedule, Trainer, Versions

T = TypeVar("T")

_GPUS_PER_NODE = 8
_CRITIC_TOKENS = 32768  # verl's default; its critic ignores the micro-batch (trainer/ppo/ray_trainer.py)
_FULL = ("full", "fullft", "fft", "fullfinetuning", "fullfinetune", "fullparameter")
_CRITIC_FREE = ("grpo", "rloo", "reinforce", "remax", "dapo", "gspo", "opo", "gpg")
_whole = lru_cache(maxsize=1 << 16)(parse.whole)


@dataclass(slots=True)
class Cells:
    """A row's cells for one part, and what had to be assumed where they are blank or absent."""

    by_column: dict[str, str]
    assumed: dict[str, str] = field(default_factory=dict)

    def text(self, column: str) -> str | None:
        cell = self.by_column.get(column, "")
        return None if parse.is_blank(cell) else cell

    def whole(self, column: str, least: int = 1) -> int | None:
        return _whole(self.by_column.get(column, ""), column, least)

    def given(self, value: T | None, column: str, path: str, default: T) -> T:
        """The value, else the default with a note."""
        if value is None:
            self.assumed[path] = f"The table gives no {column}; {default} is assumed."
        return default if value is None else value

    def count(self, column: str, path: str, default: int) -> int:
        return self.given(self.whole(column), column, path, default)

    def flag(self, column: str, path: str, default: bool) -> bool:
        return self.given(parse.flag(self.by_column.get(column, ""), column), column, path, default)


def _needed(value: T | None, column: str) -> T:
    if value is None:
        raise InputError(f"{column} is blank or absent, and no forecast can do without it. Fill it in.")
    return value


@lru_cache(maxsize=1024)
def _workload(name: str | None) -> Workload | None:
    with suppress(InputError):
        return resolve_workload(name or "")
    return None


def _batching(cells: Cells) -> Workload:
    return _workload(cells.text("workload")) or WORKLOADS[DEFAULT_WORKLOAD]


def _model(cells: Cells) -> dict[str, Any]:
    model, notes = resolve_model(_needed(cells.text("model_id"), "model_id"))
    if notes:
        cells.assumed["model"] = " ".join(notes)
    return {"model": model}


def _device(name: str | None, capacity_mib: int | None) -> tuple[Device, tuple[str, ...]]:
    if name is None:
        _needed(capacity_mib, "accelerator")
    device, notes = resolve_device(name, capacity_mib)
    if capacity_mib is not None and device.capacity_mib != capacity_mib:
        reserved_mib = device.capacity_mib - device.usable_mib
        device = replace(device, capacity_mib=capacity_mib, usable_mib=capacity_mib - reserved_mib)
    return device, notes


def _cluster(cells: Cells) -> tuple[int, int]:
    """The GPUs in all, and the nodes."""
    nodes, per_node = cells.whole("nodes"), cells.whole("gpus_per_node")
    gpus = _needed(cells.whole("gpu_count") or (per_node and per_node * (nodes or 1)), "gpu_count")
    if nodes is None and per_node is None and gpus > _GPUS_PER_NODE and not gpus % _GPUS_PER_NODE:
        cells.assumed["nodes"] = f"The table gives no nodes; {_GPUS_PER_NODE} GPUs to a node are assumed."
        per_node = _GPUS_PER_NODE
    nodes = nodes or max(1, gpus // (per_node or gpus))
    if gpus != nodes * (per_node or gpus // nodes):
        raise InputError(f"gpu_count is {gpus}, which is not nodes times gpus_per_node. It is the total.")
    return gpus, nodes


def _hardware(cells: Cells) -> dict[str, Any]:
    device, notes = _device(cells.text("accelerator"), cells.whole("device_capacity_mib"))
    if notes:
        cells.assumed["device"] = " ".join(notes)
    limit_mib = cells.count("margin_limit_mib", "margin_mib", device.capacity_mib - DEFAULT_MARGIN_MIB)
    if limit_mib > device.capacity_mib:
        raise InputError(f"margin_limit_mib is {limit_mib}, above the capacity of {device.capacity_mib} MiB.")
    gpus, nodes = _cluster(cells)
    return {"device": device, "gpus": gpus, "nodes": nodes, "margin_mib": device.capacity_mib - limit_mib}


def _caps(cells: Cells) -> tuple[int, int]:
    known = _workload(cells.text("workload"))
    if known is None:
        return (
            _needed(cells.whole("max_prompt_length"), "max_prompt_length"),
            _needed(cells.whole("max_response_length"), "max_response_length"),
        )
    return (
        cells.count("max_prompt_length", "lengths.max_prompt", known.max_prompt),
        cells.count("max_response_length", "lengths.max_response", known.max_response),
    )


def _lengths(cells: Cells) -> dict[str, Any]:
    name = cells.text("workload")
    known = _workload(name)
    if name and not known:
        cells.assumed["lengths.workload"] = f"The lengths of the workload {name!r} are unknown."
    forced = cells.whole("forced_response_length", least=0) or None
    return {"lengths": Lengths(*_caps(cells), known.name if known else name, forced_response=forced)}


def _rollout(cells: Cells) -> dict[str, Any]:
    column = "vllm_gpu_memory_utilization"
    utilization = _needed(parse.number(cells.text(column) or "", column), column)
    if not 0 < utilization <= 1:
        raise InputError(f"{column} is {utilization:g}; it is a share of the GPU, above 0 and at most 1.")
    load_format = cells.given(cells.text("load_format"), "load_format", "rollout.load_format", "safetensors")
    rollout = Rollout(
        samples=cells.count("rollout_n", "rollout.samples", 2),
        utilization=utilization,
        tensor_parallel=cells.count("rollout_tp_size", "rollout.tensor_parallel", 1),
        max_model_len=cells.count("max_model_len", "rollout.max_model_len", sum(_caps(cells))),
        max_num_seqs=cells.count("max_num_seqs", "rollout.max_num_seqs", _batching(cells).max_num_seqs),
        enforce_eager=cells.flag("enforce_eager", "rollout.enforce_eager", False),
        sleep=cells.flag("free_cache_engine", "rollout.sleep", True),
        load_format=load_format.lower(),
        layered_summon=cells.flag("layered_summon", "rollout.layered_summon", True),
    )
    return {"rollout": rollout}


def _lora_rank(cells: Cells) -> int:
    adaptation, rank = cells.text("adaptation"), cells.whole("lora_rank", least=0)
    kind = "".join(filter(str.isalpha, (adaptation or "").lower()))
    if kind not in ("", "lora", *_FULL):
        raise InputError(f"adaptation is {adaptation!r:.40}; it must be LoRA or full.")
    if kind and rank is not None and (rank > 0) != (kind == "lora"):
        raise InputError(f"adaptation is {adaptation} but lora_rank is {rank}. Full fine-tuning has rank 0.")
    return 0 if kind in _FULL else cells.given(rank, "lora_rank", "trainer.lora_rank", 64)


def _algorithm(cells: Cells) -> str:
    name = cells.given(cells.text("algorithm"), "algorithm", "trainer.algorithm", "GRPO")
    algorithm = snake_case(normalize("NFKC", name).replace("++", "_plus_plus"))
    if algorithm in ("ppo", "gae"):
        return "ppo"
    if not any(family in algorithm for family in _CRITIC_FREE):
        cells.assumed["trainer.algorithm"] = (
            f"The algorithm {name!r} is unknown; it is taken to have no critic."
        )
    return algorithm


def _trainer(cells: Cells) -> dict[str, Any]:
    algorithm = _algorithm(cells)
    usual = _batching(cells)
    batch = cells.count("train_batch_size", "trainer.batch_size", usual.batch_size)
    micro_batch = _needed(cells.whole("actor_micro_batch"), "actor_micro_batch")
    logprob = cells.count(
        "rollout_logprob_micro_batch", "trainer.logprob_micro_batch", usual.logprob_micro_batch
    )
    param_offload = cells.flag("parameter_offload", "trainer.param_offload", False)
    optimizer_offload = cells.flag("optimizer_offload", "trainer.optimizer_offload", False)
    critic = None
    if algorithm == "ppo":
        critic = Critic(
            micro_batch=micro_batch,
            token_budget=_CRITIC_TOKENS,
            param_offload=param_offload,
            optimizer_offload=optimizer_offload,
        )
        cells.assumed["trainer.critic"] = (
            "PPO's critic is taken to be a fully trained copy of the model, with the actor's offload, as in "
            f"the RLVRAMBench launcher. verl from 0.8 batches it by {_CRITIC_TOKENS:,} tokens."
        )
    trainer = Trainer(
        algorithm=algorithm,
        batch_size=batch,
        mini_batch_size=batch,
        micro_batch=micro_batch,
        logprob_micro_batch=logprob,
        reference=cells.flag("reference_policy", "trainer.reference", True),
        reference_micro_batch=cells.count(
            "ref_logprob_micro_batch", "trainer.reference_micro_batch", logprob
        ),
        reference_param_offload=True,
        lora_rank=_lora_rank(cells),
        param_offload=param_offload,
        optimizer_offload=optimizer_offload,
        critic=critic,
    )
    return {"trainer": trainer}


def _schedule(cells: Cells) -> dict[str, Any]:
    # With a positive frequency verl also validates and saves at the last step, however short the run.
    saves, tests = cells.whole("save_freq", least=-1), cells.whole("test_freq", least=-1)
    before = parse.flag(cells.text("val_before_train") or "", "val_before_train")
    if tests is None and not before:
        cells.assumed["schedule.validation"] = "The table gives no test_freq; no validation is assumed."
    if saves is None:
        cells.assumed["schedule.checkpoint"] = "The table gives no save_freq; no checkpoint is assumed."
    steps = cells.whole("total_training_steps")
    if steps is None:
        cells.assumed["schedule.steps"] = "The table gives no total_training_steps; many are assumed."
    return {"schedule": Schedule(steps, bool(before) or (tests or 0) > 0, (saves or 0) > 0)}


def _versions(cells: Cells) -> dict[str, Any]:
    return {"versions": Versions(verl=cells.text("verl_version"), vllm=cells.text("vllm_version"))}


_CAPS = ("workload", "max_prompt_length", "max_response_length")
PARTS: tuple[tuple[Callable[[Cells], dict[str, Any]], tuple[str, ...]], ...] = (
    (_model, ("model_id",)),
    (
        _hardware,
        ("accelerator", "device_capacity_mib", "margin_limit_mib", "gpu_count", "nodes", "gpus_per_node"),
    ),
    (_lengths, (*_CAPS, "forced_response_length")),
    (
        _trainer,
        (
            *("workload", "algorithm", "adaptation", "lora_rank", "reference_policy", "train_batch_size"),
            *("actor_micro_batch", "rollout_logprob_micro_batch", "ref_logprob_micro_batch"),
            *("parameter_offload", "optimizer_offload"),
        ),
    ),
    (
        _rollout,
        (
            *_CAPS,
            *("rollout_n", "vllm_gpu_memory_utilization", "rollout_tp_size", "max_model_len", "max_num_seqs"),
            *("enforce_eager", "free_cache_engine", "load_format", "layered_summon"),
        ),
    ),
    (_schedule, ("total_training_steps", "save_freq", "test_freq", "val_before_train")),
    (_versions, ("verl_version", "vllm_version")),
)
