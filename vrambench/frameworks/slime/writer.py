"""From a job to slime's flags."""

from vrambench.frameworks.base import Values, Written
from vrambench.frameworks.slime.config import DISPATCH_TOKENS, SlimeConfig
from vrambench.frameworks.slime.reader import ENGINE, LAYOUT
from vrambench.spec import Job, Rollout, Trainer
from vrambench.spec.parallel import Megatron

# Every pass has the update's micro-batches.
DERIVED = (
    "rollout.requests",
    *(
        f"trainer.{each}_{name}"
        for each in ("logprob", "reference")
        for name in ("micro_batch", "token_budget")
    ),
)


def options_for(job: Job, config: SlimeConfig) -> Written:
    """For each field of the job, the flags that set it."""
    lengths, schedule, rollout = job.lengths, job.schedule, job.rollout
    cluster: Values = {"actor-num-nodes": job.nodes, "actor-num-gpus-per-node": job.gpus // job.nodes}
    caps = {"rollout-max-prompt-len": lengths.max_prompt, "rollout-max-response-len": lengths.max_response}
    if config.options.has("rollout-max-context-len") or (rollout.multi_turn and not config.options.given):
        caps["rollout-max-context-len"] = sum(caps.values())
    pool = rollout.pool_gpus and rollout.pool_gpus + job.gpus * rollout.colocated
    placement = {
        "colocate": rollout.colocated,
        "rollout-num-gpus": pool or (None if rollout.colocated else 0),
    }
    written: Written = {
        **dict.fromkeys(("gpus", "nodes"), cluster),
        **dict.fromkeys(("lengths.max_prompt", "lengths.max_response"), caps),
        **dict.fromkeys(("rollout.colocated", "rollout.pool_gpus"), placement),
        **{f"rollout.{name}": values for name, values in _engine(rollout).items()},
        "schedule.steps": {"num-rollout": schedule.steps},
        "schedule.validation": {"eval-interval": 1 if schedule.validation else None},
        "schedule.checkpoint": {"save-interval": 1 if schedule.checkpoint else None},
    }
    if not (trainer := job.trainer):
        alone = {"debug-rollout-only": True, "rollout-batch-size": 1}
        return written | {"trainer": alone | {"sglang-server-concurrency": rollout.requests or 1}}
    if rollout.requests:  # so many at once, from a batch that has them
        engines = (pool or job.gpus) // _engine_gpus(rollout)
        prompts = max(trainer.batch_size, rollout.requests * engines // rollout.samples)
        sent = {"sglang-server-concurrency": rollout.requests, "over-sampling-batch-size": prompts}
        written["rollout.requests"] = sent
    return written | {f"trainer.{name}": values for name, values in _trainer(job, trainer).items()}


def _engine_gpus(rollout: Rollout) -> int:
    return rollout.tensor_parallel * rollout.data_parallel * rollout.pipeline_parallel


def _engine(rollout: Rollout) -> Written:
    written: Written = {name: {key: getattr(rollout, name)} for name, (key, _) in ENGINE.items()}
    size = {"rollout-num-gpus-per-engine": _engine_gpus(rollout)}
    experts = {
        "sglang-ep-size": rollout.tensor_parallel * rollout.data_parallel if rollout.expert_parallel else 1
    }
    drafts: Values = {"sglang-speculative-algorithm": "EAGLE" if rollout.draft_tokens else None}
    drafts |= {"sglang-speculative-num-draft-tokens": rollout.draft_tokens} if rollout.draft_tokens else {}
    dispatch: Values = {"sglang-moe-a2a-backend": "deepep" if rollout.dispatch_tokens else "none"}
    dispatch |= {DISPATCH_TOKENS: rollout.dispatch_tokens} if rollout.dispatch_tokens else {}
    written["data_parallel"] |= size | {"sglang-enable-dp-attention": rollout.data_parallel > 1}
    return written | {
        "tensor_parallel": size | experts,
        "expert_parallel": experts,
        "draft_tokens": drafts,
        "dispatch_tokens": dispatch,
        "utilization": {"sglang-mem-fraction-static": rollout.utilization},
        "max_num_seqs": {"sglang-max-running-requests": rollout.max_num_seqs},
        "sleep": {"offload-rollout": rollout.sleep},
        "bucket_mib": {"update-weight-buffer-size": rollout.bucket_mib << 20},
        "dtype": {"fp16": rollout.dtype == "fp16"},
        "kv_cache_dtype": {"sglang-kv-cache-dtype": rollout.kv_cache_dtype.replace("fp8", "fp8_e4m3")},
        "quantization": {"sglang-quantization": rollout.quantization},
        "image_limit": {"multimodal-keys": "images" if rollout.image_limit is None else None},
        "multi_turn": {"custom-generate-function-path": "own.generate" if rollout.multi_turn else None},
        "prefix_caching": {"sglang-disable-radix-cache": not rollout.prefix_caching},
        "prefill_graphs": {"sglang-disable-piecewise-cuda-graph": not rollout.prefill_graphs},
    }


def _trainer(job: Job, trainer: Trainer) -> Written:
    dims = trainer.megatron or Megatron()
    sequences = (trainer.mini_batch_size or trainer.batch_size) * job.rollout.samples
    batch = {"rollout-batch-size": trainer.batch_size, "global-batch-size": sequences}
    budget = {
        "use-dynamic-batch-size": bool(trainer.token_budget),
        "max-tokens-per-gpu": trainer.token_budget,
    }
    recomputed: Values = {"recompute-granularity": "selective" if dims.recompute_modules else None}
    recomputed |= {"recompute-modules": list(dims.recompute_modules)} if dims.recompute_modules else {}
    if trainer.gradient_checkpointing:
        recomputed = {
            "recompute-granularity": "full",
            "recompute-activations": False,
            "recompute-method": "block" if dims.recompute_block else "uniform",
            "recompute-num-layers": dims.recompute_layers,
        }
    on_host: Values = {"optimizer-cpu-offload": dims.cpu_optimizer_share > 0}
    on_host |= (
        {"optimizer-offload-fraction": dims.cpu_optimizer_share} if 0 < dims.cpu_optimizer_share < 1 else {}
    )
    layout = "|".join("t" * layers for layers in dims.chunk_layers or ())
    own: Written = {name: {key: getattr(dims, name)} for name, (key, _) in LAYOUT.items()} | {
        **dict.fromkeys(("recompute_block", "recompute_layers", "recompute_modules"), recomputed),
        "virtual": {
            "num-virtual-stages-per-pipeline-rank": dims.virtual if dims.virtual > 1 and not layout else None,
            "num-layers-per-virtual-pipeline-stage": None,
        },
        "chunk_layers": {"pipeline-model-parallel-layout": f"E{layout}L" if layout else None},
        "cpu_optimizer_share": on_host,
        "fp8": {"fp8-format": "e4m3" if dims.fp8 else None},
        "gradient_dtype": {"grad-reduce-in-bf16": dims.gradient_dtype == "bf16"},
    }
    written: Written = {f"megatron.{name}": values for name, values in own.items()}
    for pool in trainer.apart or ():
        written["apart"] = {
            "critic-num-nodes": pool.nodes,
            "critic-num-gpus-per-node": pool.gpus // pool.nodes,
        }
    teacher, earlier = trainer.weight_backups % 2 == 1, trainer.weight_backups > 1
    return written | {
        **dict.fromkeys(("batch_size", "mini_batch_size"), batch),
        "algorithm": {"advantage-estimator": trainer.algorithm},
        "micro_batch": {"micro-batch-size": trainer.micro_batch},
        "token_budget": budget,
        "reference": {"use-kl-loss": trainer.reference},
        "sequence_parallel": {"context-parallel-size": trainer.sequence_parallel},
        "gradient_checkpointing": recomputed,
        "entropy_in_update": {"entropy-coef": 0.001 if trainer.entropy_in_update else 0},
        "replays_top_p": {"rollout-top-p": 0.95 if trainer.replays_top_p else 1},
        "sleeps": {"offload-train": trainer.sleeps},
        "weight_backups": {"use-opd": teacher, "opd-type": "megatron" if teacher else None}
        | {"keep-old-actor": earlier},
    }
