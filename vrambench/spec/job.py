"""A job: everything that decides how much memory a training run takes.

A field at its default is left out of the job's id. So a default here is part of the stored format and
never changes; a framework's own defaults are filled in by its reader.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from vrambench.spec import codec
from vrambench.spec.device import Device
from vrambench.spec.labels import DEFAULT_MARGIN_MIB
from vrambench.spec.model import ModelShape
from vrambench.spec.parallel import Megatron
from vrambench.spec.quantization import BaseFormat, Quantization

Dtype = Literal["fp32", "bf16", "fp16"]
Optimizer = Literal["adamw", "adamw_8bit"]


@dataclass(frozen=True, slots=True)
class Critic:
    """PPO's value model. It shares the actor's strategy, dtypes and padding removal.

    As in `Trainer`, a token budget takes the place of the micro-batch beside it.
    """

    model: ModelShape | None = None  # None: the actor's shape
    lora_rank: int = 0
    micro_batch: int = 1
    token_budget: int | None = None
    forward_micro_batch: int | None = None  # None: as in the update
    forward_token_budget: int | None = None
    sequence_parallel: int = 1
    optimizer: Optimizer = "adamw"
    param_offload: bool = False
    optimizer_offload: bool = False
    gradient_checkpointing: bool = True
    cpu_offload: bool = False  # its own offload policy, whatever the actor's
    megatron: Megatron | None = None
    like_actor: bool = False  # every setting but its model is the actor's, whatever these fields say

    @property
    def model_parallel(self) -> int:
        """The GPUs that work on the same tokens."""
        return self.megatron.tensor * self.megatron.pipeline if self.megatron else 1


@dataclass(frozen=True, slots=True)
class RolePool:
    """GPUs that some of a job's models have to themselves."""

    roles: tuple[str, ...]  # of actor, reference, critic and reward
    gpus: int
    nodes: int = 1


@dataclass(frozen=True, slots=True)
class Trainer:
    """The policy's training side.

    Micro-batches count sequences per GPU. A token budget (per GPU, verl's dynamic batching) takes the
    place of the micro-batch beside it.
    """

    algorithm: str = "grpo"  # lower case; "ppo" for verl's gae
    batch_size: int = 1  # prompts per step, over all GPUs
    mini_batch_size: int | None = None  # prompts per optimizer step; None: the whole batch
    micro_batch: int = 1
    token_budget: int | None = None
    logprob_micro_batch: int | None = None  # None: as in the update
    logprob_token_budget: int | None = None
    reference: bool = False  # whether reference log-probabilities are computed
    reference_micro_batch: int | None = None  # None: as for the old log-probabilities
    reference_token_budget: int | None = None
    reference_param_offload: bool = False
    lora_rank: int = 0  # 0: full fine-tuning
    lora_targets: tuple[str, ...] | None = None  # None: all linear modules
    lora_merge: bool = False  # whether adapters are merged into the weights sent to the rollout
    strategy: str = "fsdp"  # a name in `memory.trainers.TRAINERS`
    shard_group_size: int | None = None  # None: all GPUs
    reshard_after_forward: bool = True
    sequence_parallel: int = 1
    master_dtype: Dtype = "fp32"
    compute_dtype: Dtype = "bf16"
    optimizer: Optimizer = "adamw"
    param_offload: bool = False  # between stages; the shards return for each pass
    optimizer_offload: bool = False
    cpu_offload: bool = False  # FSDP2's offload policy: shards and optimizer stay on the host throughout
    activation_offload: bool = False
    gradient_checkpointing: bool = True
    remove_padding: bool = True
    fused_head: bool = False  # log-probabilities without the whole logits
    entropy_in_update: bool = False
    chunked_entropy: bool = False
    entropy_checkpointing: bool = False
    critic: Critic | None = None
    flash_attention: bool = True  # without flash-attn, its cross-entropy kernel is missing too
    fused_optimizer: bool | None = None  # None: the framework's default
    paged_optimizer: bool = False  # bitsandbytes', whose state is in fp32 unless it is in 8 bits
    base_format: BaseFormat | None = None  # QLoRA: bitsandbytes quantises the base as it loads
    frozen_tower: bool = False
    reference_model: ModelShape | None = None  # None: the actor's shape
    sum_pi_squared: bool = False  # with the old log-probabilities, for the optimal token baseline
    topk_distillation: bool = False  # the loss takes the log-softmax of all the student's logits
    megatron: Megatron | None = None  # with that strategy
    dynamic_batching: bool = False  # each micro-batch stands for a budget: the tokens of so many at the caps
    kahan_optimizer: bool = False  # AdamW with both moments and a compensation buffer, all in bf16
    fused_layers: bool = False  # Unsloth's hand-written layers, which save less for the backward pass
    embedding_offload: bool = False  # an untied embedding stays on the host
    # Where each model has a process of its own:
    sleeps: bool = False  # a trained model's states leave the GPU between its turns
    apart: tuple[RolePool, ...] | None = None  # the models that are on other GPUs
    weight_backups: int = 0  # copies of the actor's weights on the host, beside its own and the reference's
    deferred_sync: bool = False  # gradients stay whole until the last micro-batch, where that is a choice
    # Passes of the update over each batch; None: one. They take time and no memory.
    epochs: int | None = field(default=None, metadata=codec.NOT_IN_ID)
    supervised_tokens: int | None = None  # in a micro-batch of supervised training that comes first
    replays_top_p: bool = False  # log-probabilities are of the tokens that sampling kept
    fake_quantized: Quantization | None = None  # each pass rounds the weights to what the engine is sent

    @property
    def model_parallel(self) -> int:
        """The GPUs that work on the same tokens."""
        return self.megatron.tensor * self.megatron.pipeline if self.megatron else 1


@dataclass(frozen=True, slots=True)
class Rollout:
    """The generating side. With `colocated` off it runs on other GPUs and takes no memory here."""

    engine: str = "vllm"  # a name in `memory.engines.ENGINES`
    colocated: bool = True
    samples: int = 1  # responses per prompt
    utilization: float = 0.5
    tensor_parallel: int = 1
    max_model_len: int | None = None  # None: the model's position limit
    max_num_seqs: int = 256
    max_batched_tokens: int = 8192
    enforce_eager: bool = False
    graph_sizes: tuple[int, ...] | None = None  # None: vLLM's own capture sizes
    sleep: bool = True  # verl's free_cache_engine, TRL's sleep mode
    sleep_level: int | None = None  # None: the framework's choice
    load_format: str = "dummy"
    layered_summon: bool = False
    bucket_mib: int = 2048
    dtype: Dtype = "bf16"
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    kv_cache_bytes: int | None = None  # overrides the sizing from utilization
    temperature: float = 1.0
    v1_engine: bool | None = None  # VLLM_USE_V1; None: the version's default
    quantization: Literal["fp8"] | None = None  # made from the trainer's weights; None: the checkpoint's own
    image_limit: int | None = None  # in one prompt; None: the engine's default
    video_limit: int | None = None
    max_pixels: int | None = None  # of one image; None: the processor's own
    data_parallel: int = 1  # copies of the attention in one engine, which split the experts among them
    expert_parallel: bool = False  # each GPU holds whole experts, not a slice of every one
    pipeline_parallel: int = 1
    pool_gpus: int | None = None  # GPUs of its own; with `colocated`, it runs on the trainer's as well
    pool_utilization: float | None = None  # on those; None: `utilization`
    multi_turn: bool = False  # a response holds every later turn and observation
    prompt_logprobs: bool = False  # it scores each token of a prompt, as a teacher does
    routing_replay: bool = False  # each token's experts are recorded for the trainer
    prefix_caching: bool = True  # it changes the cache of recurrent layers alone
    # SGLang's own arguments. None: its default for the card and the version.
    prefill_chunk: int | None = None  # chunked_prefill_size; -1 turns chunking off
    largest_graph: int | None = None  # cuda_graph_max_bs
    prefill_graphs: bool = True  # piecewise graphs, in the versions that capture them by default
    attention_backend: str | None = None
    kv_cache_tokens: int | None = None  # max_total_tokens, a cap on the pool
    draft_tokens: int = 0  # verified in each step, where the model's own draft layer speculates
    # The trainer's weights, and Adam's moments, are on the host only while the engine starts and generates.
    offloads_model: bool = False
    offloads_optimizer: bool = False
    sync_groups: int = 1  # of layers, where the weight sync gathers a whole group at a time
    max_lora_rank: int | None = None  # of the engine's adapter slot; None: the adapter's own
    keeps_utilization: bool = False  # where sleeping would make the framework choose its own
    requests: int | None = None  # that one engine is sent at once; None: its share of a step's
    overlapped: bool = False  # on its own GPUs, it generates the next batch while this one trains
    dispatch_tokens: int = 0  # that a GPU can send to the experts at once, where DeepEP carries them
    deterministic: bool = False  # batch-invariant kernels
    own_process: bool = False  # where the framework can run it in the trainer's, or apart and sent buckets
    turn_images: bool = False  # tools return images, so a response may be image tokens too


@dataclass(frozen=True, slots=True)
class Resident:
    """A model that only scores sequences. An engine serves it, or else the trainer's process runs it."""

    role: Literal["reward", "teacher"]
    model: ModelShape
    name: str = ""  # among several of its role
    serving: Rollout | None = None  # its `pool_gpus` are None where it shares the trainer's
    # In the trainer's process:
    placement: Literal["whole", "sharded", "host"] = "whole"
    dtype: Dtype = "bf16"
    micro_batch: int | None = None  # None: all of a GPU's sequences at once
    token_budget: int | None = None
    sequence_parallel: int = 1
    remove_padding: bool = False
    max_length: int | None = None  # None: the two caps
    keeps_cache: bool = False  # its forward pass builds a KV cache


@dataclass(frozen=True, slots=True)
class Profile:
    """How long prompts and responses really are, in tokens."""

    mean_prompt: float
    mean_response: float
    longest_prompt: int | None = None
    response_spread: float | None = None  # standard deviation; None: unknown
    longest_response: int | None = None
    # Of a run's median step, where the others are of its hardest. It decides the time and no memory.
    usual_response: float | None = field(default=None, compare=False, metadata=codec.NOT_IN_ID)


@dataclass(frozen=True, slots=True)
class Lengths:
    """The caps, and the real lengths where they are known."""

    max_prompt: int
    max_response: int
    workload: str | None = None
    profile: Profile | None = None
    forced_response: int | None = None  # every response runs to exactly this length


@dataclass(frozen=True, slots=True)
class Schedule:
    """How long the job runs, and what it does besides training."""

    steps: int | None = None  # None: many
    validation: bool = False
    checkpoint: bool = False


@dataclass(frozen=True, slots=True)
class Versions:
    """Library versions, as the libraries spell them."""

    verl: str | None = None
    trl: str | None = None
    vllm: str | None = None
    others: tuple[tuple[str, ...], ...] | None = None  # pairs of any other library's name and version

    def items(self) -> list[tuple[str, str]]:
        """Each library whose version is known."""
        own = {"verl": self.verl, "trl": self.trl, "vllm": self.vllm}
        pairs = [*own.items(), *((pair[0], pair[-1]) for pair in self.others or () if pair)]
        return [(name, version) for name, version in pairs if version]

    def of(self, library: str) -> str | None:
        """One library's version."""
        return dict(self.items()).get(library)


@dataclass(frozen=True, slots=True)
class Job:
    """`gpus` is the total over all nodes. Without a trainer the job only generates."""

    framework: str
    model: ModelShape
    device: Device
    gpus: int
    lengths: Lengths
    versions: Versions
    rollout: Rollout
    trainer: Trainer | None = None
    schedule: Schedule = Schedule()
    nodes: int = 1
    margin_mib: int = DEFAULT_MARGIN_MIB
    already_used_mib: int = 0  # by other processes, on each GPU
    host_memory_mib: int | None = None  # per node
    # Options that change memory and that no other field expresses, each as `option=value: what is left out`.
    unmodelled: tuple[str, ...] = field(default=(), metadata=codec.OPTIONS_IN_ID)  # they could take more
    uncounted_savings: tuple[str, ...] = field(default=(), metadata=codec.OPTIONS_IN_ID)
    residents: tuple[Resident, ...] | None = None

    @property
    def id(self) -> str:
        """A hash of the canonical JSON (RFC 8785). The prefix is the version of that recipe."""
        from hashlib import sha256

        from vrambench.files.schema import canonical_json

        return "job1-" + sha256(canonical_json(codec.encode(self, identity=True)).encode()).hexdigest()[:16]

    @property
    def limit_mib(self) -> int:
        """The highest peak that is still within the margin."""
        return self.device.capacity_mib - self.margin_mib

    def to_dict(self) -> dict[str, Any]:
        """The job as JSON values."""
        document: dict[str, Any] = codec.encode(self)
        return document

    @classmethod
    def from_dict(cls, document: Any, place: str = "job") -> "Job":
        """The job that `to_dict` wrote. `place` names it in messages."""
        return codec.decode(cls, document, place)

    def at(self, path: str) -> Any:
        """The field at a dotted path; None if the job lacks a part on the way."""
        part: Any = self
        for name in path.split("."):
            part = _items(part).get(name) if isinstance(part, tuple) else getattr(part, name, None)
        return part

    def changed(self, changes: dict[str, Any]) -> "Job":
        """A copy with fields replaced by dotted path, such as `{"trainer.micro_batch": 4}`."""
        job: Job = _changed(self, changes)
        return job


def _items(parts: tuple[Any, ...]) -> dict[str, Any]:
    """A path names a tuple's item by its index."""
    return {str(index): part for index, part in enumerate(parts)}


def _changed(part: Any, changes: dict[str, Any]) -> Any:
    own: dict[str, Any] = {}
    nested: dict[str, dict[str, Any]] = {}
    for path, value in changes.items():
        name, dot, rest = path.partition(".")
        if dot:
            nested.setdefault(name, {})[rest] = value
        else:
            own[name] = value
    if isinstance(part, tuple):
        items = (_items(part) | own).items()
        return tuple(_changed(item, nested[name]) if name in nested else item for name, item in items)
    for name, inner in nested.items():
        own[name] = _changed(own.get(name, getattr(part, name)), inner)
    return replace(part, **own)
