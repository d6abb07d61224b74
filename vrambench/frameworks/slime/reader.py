"""From slime's flags to a job."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vrambench.config.options import Options
from vrambench.config.values import count, counts, flag, number, optional, whole, word
from vrambench.frameworks import megatron
from vrambench.frameworks.fields import length_cap, nodes_for
from vrambench.frameworks.flagged import asked_cluster, under_overrides
from vrambench.frameworks.inputs import Inputs
from vrambench.frameworks.slime.config import ASYNC, DISPATCH_TOKENS, INT4_TRAINING, SlimeConfig, config_of
from vrambench.memory.engines.sglang import default_share
from vrambench.spec import Critic, Job, Lengths, ModelShape, Rollout, Schedule, Trainer
from vrambench.spec.job import RolePool
from vrambench.spec.parallel import Megatron

Plain = dict[str, tuple[str, Callable[[Any], Any]]]  # by field: its one flag, and how to read that

_USUAL_PROMPT = 512
_ANY_REQUESTS, _SPECULATING_REQUESTS = 4096, 48  # SGLang's own limits, where it is given none
_ACTOR = "actor-num-nodes", "actor-num-gpus-per-node"
_MOST_STAGES = 1024


def _stages(value: Any) -> int:
    if (stages := count(value)) > _MOST_STAGES:
        raise ValueError(f"at most {_MOST_STAGES:,}")
    return stages


LAYOUT: Plain = {
    "tensor": ("tensor-model-parallel-size", count),
    "pipeline": ("pipeline-model-parallel-size", _stages),
    "expert": ("expert-model-parallel-size", count),
    "expert_tensor": ("expert-tensor-parallel-size", optional(count)),
    "split_sequence": ("sequence-parallel", flag),
    "first_layers": ("decoder-first-pipeline-num-layers", optional(count)),
    "last_layers": ("decoder-last-pipeline-num-layers", optional(count)),
    "counts_embedding": ("account-for-embedding-in-pipeline-split", flag),
    "counts_loss": ("account-for-loss-in-pipeline-split", flag),
    "precision_aware": ("use-precision-aware-optimizer", flag),
    "first_moment_dtype": ("exp-avg-dtype", megatron.state_dtype),
    "second_moment_dtype": ("exp-avg-sq-dtype", megatron.state_dtype),
    "rounds_experts": (INT4_TRAINING, flag),
    "sharded": ("use-megatron-fsdp", flag),
    "draft_layers": ("mtp-num-layers", lambda value: optional(whole)(value) or 0),
}
ENGINE: Plain = {
    "samples": ("n-samples-per-prompt", count),
    "temperature": ("rollout-temperature", number),
    "enforce_eager": ("sglang-disable-cuda-graph", flag),
    "data_parallel": ("sglang-dp-size", count),
    "pipeline_parallel": ("sglang-pp-size", count),
    "kv_cache_tokens": ("sglang-max-total-tokens", optional(count)),
    "largest_graph": ("sglang-cuda-graph-max-bs", optional(count)),
    "prefill_chunk": ("sglang-chunked-prefill-size", optional(whole)),
    "attention_backend": ("sglang-attention-backend", optional(word)),
    "routing_replay": ("use-rollout-routing-replay", flag),
    "overlapped": (ASYNC, flag),
    "deterministic": ("sglang-enable-deterministic-inference", flag),
    "graph_sizes": (
        "sglang-cuda-graph-bs",
        optional(lambda sizes: counts(sizes if isinstance(sizes, list | tuple) else [sizes])),
    ),
}


def read(inputs: Inputs) -> tuple[Job, SlimeConfig]:
    """The job's own GPUs are the actor's."""
    version = inputs.versions.of("slime")
    config = config_of(inputs.settings, version)
    if asked := asked_cluster(inputs, config.options, *_ACTOR):
        values = dict[str, Any](zip(_ACTOR, asked, strict=True))
        values |= {"rollout-num-gpus": None} if config.options.get("colocate", flag) else {}
        config = config_of(under_overrides(inputs, values), version)
    options = config.options
    if (backend := options.get("train-backend", word)) != "megatron":
        raise options.error("train-backend", f"is {backend!r:.40}, which is not modelled; megatron is.")
    nodes = options.take("nodes", _ACTOR[0], count)
    gpus = nodes * options.take("gpus", _ACTOR[1], count)
    lengths, rollout = _lengths(options, inputs), _rollout(config, inputs.model, gpus)
    if inputs.generation_only or options.get("debug-rollout-only", flag):
        gpus = gpus if rollout.colocated else rollout.pool_gpus or gpus
        requests = options.get("sglang-server-concurrency", count)
        alone = replace(rollout, colocated=True, pool_gpus=None, requests=requests)
        job = inputs.job(gpus, nodes_for(gpus, gpus // nodes or None), lengths=lengths, rollout=alone)
    else:
        steps = options.value("num-rollout", count, 0) or None
        schedule = Schedule(steps, options.has("eval-interval"), options.has("save-interval"))
        trainer = _trainer(config, inputs.model, gpus, rollout.samples)
        job = inputs.job(gpus, nodes, lengths=lengths, rollout=rollout, trainer=trainer, schedule=schedule)
    if job.rollout.pool_gpus or job.at("trainer.apart"):
        options.assumed["gpus"] = (
            f"The job's {gpus} GPU(s), and those of --gpus, are the actor's. The other pools have more of "
            "the same kind."
        )
    key, path = "sglang-mem-fraction-static", "rollout.utilization"
    if (share := options.take(path, key, optional(number))) is None:
        share = default_share(job)
        options.assumed[path] = f"{key} is not set, so SGLang takes {share:g} on this card."
    return job.changed({path: share}), config


def _plain(options: Options, section: str, table: Plain) -> dict[str, Any]:
    return {name: options.take(section + name, key, convert) for name, (key, convert) in table.items()}


def _lengths(options: Options, inputs: Inputs) -> Lengths:
    """A context bounds the prompt and the response together. Turns of the user's own may fill it."""
    workload, response_key = inputs.workload, "rollout-max-response-len"
    stated = options.get("rollout-max-context-len", optional(count))
    context = stated or inputs.model.max_positions
    if workload or options.has("rollout-max-prompt-len"):
        prompt = length_cap(options, "lengths.max_prompt", "rollout-max-prompt-len", workload)
    else:
        prompt = min(_USUAL_PROMPT, max(1, context // 2))
        options.assumed["lengths.max_prompt"] = (
            f"Prompts are at most {prompt:,} tokens, a guess; give rollout-max-prompt-len=N or --lengths."
        )
    response = room = max(1, context - prompt)
    if stated and options.has("custom-generate-function-path"):
        options.spelling["lengths.max_response"] = "rollout-max-context-len"
    elif workload or options.get(response_key, optional(count)):
        response = length_cap(options, "lengths.max_response", response_key, workload)
    else:
        options.assumed["lengths.max_response"] = (
            f"{response_key} is not set, so a response may fill the context of {context:,} tokens."
        )
    return Lengths(prompt, min(response, room) if stated else response, workload.name if workload else None)


def _offloads(options: Options, path: str, key: str) -> bool:
    """Colocation turns each on, unless it is told not to."""
    stated = options.take(path, key, optional(flag))
    unset = options.get("colocate", flag) if stated is None else stated
    return unset or options.get("offload", flag) or options.get("release-train", flag)


def has_engines(options: Options) -> bool:
    """Whether the job starts any. Under colocation, no GPUs for them are stated as 0."""
    elsewhere = options.has("rollout-external-engine-addrs") or options.has("load-debug-rollout-data")
    return not (
        elsewhere or options.get("debug-train-only", flag) or options.value("rollout-num-gpus", whole, 1) < 1
    )


def _rollout(config: SlimeConfig, model: ModelShape, gpus: int) -> Rollout:
    options = config.options
    values = _plain(options, "rollout.", ENGINE)
    shares = options.take("rollout.colocated", "colocate", flag) and has_engines(options)
    own = options.take("rollout.pool_gpus", "rollout-num-gpus", optional(whole)) or 0
    if shares:  # until 0.3.1 it got the actor's, whatever was asked
        own = max(0, own - gpus) if config.release >= (0, 3, 1) else 0
    key = "rollout-num-gpus-per-engine"
    each, ranks = options.take("rollout.tensor_parallel", key, count), values["data_parallel"]
    if each % (ranks := ranks * values["pipeline_parallel"]):
        raise options.error(
            key, f"is {each}, which {ranks} data and pipeline ranks of SGLang's do not divide."
        )
    speculates = options.has("sglang-speculative-algorithm")
    limit = options.take("rollout.max_num_seqs", "sglang-max-running-requests", optional(count))
    prompts = options.value("over-sampling-batch-size", count, 0) or options.get("rollout-batch-size", count)
    requests = math.ceil(prompts * values["samples"] * each / max(each, own + gpus * shares))
    sleeps = _offloads(options, "rollout.sleep", "offload-rollout") and shares
    graphs = not options.take("rollout.prefill_graphs", "sglang-disable-piecewise-cuda-graph", flag)
    dispatches = options.get("sglang-moe-a2a-backend", str) == "deepep"
    images = None if options.has("multimodal-keys") or not model.tower else 0
    buffer = options.take("rollout.bucket_mib", "update-weight-buffer-size", count)
    return Rollout(
        "sglang",
        colocated=shares,
        tensor_parallel=each // ranks,
        max_num_seqs=limit or (_SPECULATING_REQUESTS if speculates else _ANY_REQUESTS),
        sleep=sleeps,
        load_format="auto",
        bucket_mib=math.ceil(buffer / (1 << 20)),
        dtype="fp16" if options.get("fp16", flag) else "bf16",
        kv_cache_dtype="fp8" if options.get("sglang-kv-cache-dtype", word).startswith("fp8") else "auto",
        quantization="fp8" if options.value("sglang-quantization", word, "") == "fp8" else None,
        image_limit=images,
        video_limit=images,
        expert_parallel=options.take("rollout.expert_parallel", "sglang-ep-size", count) > 1,
        pool_gpus=own if own > 0 and has_engines(options) else None,
        multi_turn=options.has("custom-generate-function-path"),
        prefix_caching=not (model.recurrent_layers and options.get("sglang-disable-radix-cache", flag)),
        prefill_graphs=graphs and not (sleeps and config.release >= (0, 3, 1)),
        draft_tokens=options.get("sglang-speculative-num-draft-tokens", count) if speculates else 0,
        dispatch_tokens=options.get(DISPATCH_TOKENS, count) if dispatches else 0,
        requests=min(requests, options.get("sglang-server-concurrency", count)),
        **values,
    )


def _trainer(config: SlimeConfig, model: ModelShape, gpus: int, samples: int) -> Trainer:
    options = config.options
    granularity = options.take(
        "trainer.gradient_checkpointing", "recompute-granularity", optional(megatron.granularity)
    )
    if options.get("recompute-activations", flag):
        granularity = "selective"
    dims = _layout(options, model, granularity)
    context = options.take("trainer.sequence_parallel", "context-parallel-size", count)
    prompts = options.take("trainer.batch_size", "rollout-batch-size", count)
    micro_batch, budget = 1, None
    if options.get("use-dynamic-batch-size", flag):
        budget = options.take("trainer.token_budget", "max-tokens-per-gpu", count)
    else:
        micro_batch = options.take("trainer.micro_batch", "micro-batch-size", count)
    sequences = options.take("trainer.mini_batch_size", "global-batch-size", optional(count))
    if options.has("num-steps-per-rollout") and not sequences:
        sequences = prompts * samples // options.get("num-steps-per-rollout", count)
    ranks = max(1, gpus // (dims.tensor * dims.pipeline * context))
    mini_batch = math.ceil((sequences or micro_batch * ranks) / samples)
    algorithm = options.take("trainer.algorithm", "advantage-estimator", word)
    reference = options.take("trainer.reference", "use-kl-loss", flag) or options.get("kl-coef", number) != 0
    # Before 0.3 the critic had GPUs of its own. Since then the two take turns.
    apart = _critic_pool(options) if algorithm == "ppo" and config.release < (0, 3) else None
    teacher = options.get("use-opd", flag) and options.value("opd-type", word, "") == "megatron"
    earlier = options.get("keep-old-actor", flag) * (1 + (options.get("update-weights-interval", count) == 1))
    return Trainer(
        algorithm=algorithm,
        batch_size=prompts,
        mini_batch_size=mini_batch if mini_batch < prompts else None,
        micro_batch=micro_batch,
        token_budget=budget,
        reference=reference,
        reference_param_offload=reference,
        strategy="megatron",
        sequence_parallel=context,
        master_dtype="bf16",
        compute_dtype="fp16" if options.get("fp16", flag) else "bf16",
        gradient_checkpointing=granularity == "full",
        entropy_in_update=options.take("trainer.entropy_in_update", "entropy-coef", number) != 0,
        critic=Critic(like_actor=True) if algorithm == "ppo" else None,
        megatron=dims,
        sleeps=_offloads(options, "trainer.sleeps", "offload-train") or (algorithm == "ppo" and not apart),
        apart=apart,
        weight_backups=teacher + earlier,
        replays_top_p=config.release >= (0, 3, 1) and options.get("rollout-top-p", number) < 1,
    )


def _critic_pool(options: Options) -> tuple[RolePool]:
    nodes, per_node = (
        options.get(own if options.has(own := key.replace("actor", "critic")) else key, count)
        for key in _ACTOR
    )
    return (RolePool(("critic",), nodes * per_node, nodes),)


def _layout(options: Options, model: ModelShape, granularity: str | None) -> Megatron:
    """slime always distributes the optimizer, and Megatron reduces bf16 gradients in fp32 unless told."""
    own = "trainer.megatron."
    values = _plain(options, own, LAYOUT)
    values |= {} if model.experts else {"expert_tensor": None}  # it cuts nothing
    stages, key = values["pipeline"], "num-virtual-stages-per-pipeline-rank"
    virtual = options.take(own + "virtual", key, optional(_stages)) or 1
    if layers := options.get("num-layers-per-virtual-pipeline-stage", optional(count)):
        counted = model.layers + values["counts_embedding"] + values["counts_loss"]
        virtual = min(max(1, counted // stages // layers), _MOST_STAGES)
    key = "pipeline-model-parallel-layout"
    if chunks := options.take(own + "chunk_layers", key, optional(megatron.chunk_layers)):
        virtual = max(1, len(chunks) // stages)
    if granularity == "full":
        values["recompute_block"] = options.get("recompute-method", optional(word)) == "block"
        values["recompute_layers"] = options.get("recompute-num-layers", optional(count)) or 1
    elif granularity:
        values["recompute_modules"] = options.get("recompute-modules", megatron.recomputed_modules)
    if options.take(own + "cpu_optimizer_share", "optimizer-cpu-offload", flag):
        values["cpu_optimizer_share"] = options.get("optimizer-offload-fraction", megatron.fraction)
    values["fp8"] = options.take(own + "fp8", "fp8-format", optional(word)) is not None
    narrow = options.get("grad-reduce-in-bf16", flag) or options.get("main-grads-dtype", word) == "bf16"
    return Megatron(
        virtual=virtual, chunk_layers=chunks, gradient_dtype="bf16" if narrow else "fp32", **values
    )
