"""What vLLM refuses, and which of its engines it takes, under any framework."""

from collections.abc import Iterator, Mapping

from vrambench.catalog.versions import release_of
from vrambench.config.values import count
from vrambench.frameworks.base import framework_named
from vrambench.frameworks.refusals import EngineUse, Fault, Rules, Setup
from vrambench.spec import Job

RULES = Rules("vllm")

_LONGER_CONTEXT = ("rope_scaling", "rope_parameters", "max_position_embeddings", "hf_overrides")
_BEFORE_AMPERE = frozenset({"V100", "T4"})


def with_engine_choice(job: Job, environment: Mapping[str, str], stored: Job | None) -> Job:
    """V0 or V1, in the releases where it can be chosen and the two differ in their budget."""
    if job.rollout.engine != "vllm" or not (0, 7) <= release_of(job.versions.vllm) < (0, 9, 1):
        return job
    chosen = stored.rollout.v1_engine if stored else None
    if (stated := environment.get("VLLM_USE_V1")) in ("0", "1"):
        chosen = stated == "1"
    elif environment.get("VLLM_ATTENTION_BACKEND") == "XFORMERS":  # which V1 lacks
        chosen = False
    return job.changed({"rollout.v1_engine": chosen})


def extends_context(case: Setup) -> bool:
    """Whether an option gives the model more positions than its own configuration does."""
    return any(name in key for key in case.options.given for name in _LONGER_CONTEXT)


def _variable(case: Setup, name: str) -> str:
    return case.options.environment.get(name, "").strip()


def _use(case: Setup) -> EngineUse:
    assert case.use, "an engine's rules are asked only where it runs"
    return case.use


def _wants_xformers(case: Setup) -> bool:
    return _variable(case, "VLLM_ATTENTION_BACKEND") == "XFORMERS"


@RULES.add(
    (0, 8),
    (0, 20, 1),
    fix="Remove expandable_segments:True from PYTORCH_CUDA_ALLOC_CONF.",
    prints="expandable segments are not compatible",
)
def expandable_segments(case: Setup) -> Iterator[Fault]:
    if "expandable_segments:True" in _variable(case, "PYTORCH_CUDA_ALLOC_CONF") and _use(case).sleep_pool:
        yield Fault("PYTORCH_CUDA_ALLOC_CONF", "sleep mode's memory pool does not take expandable segments")


@RULES.add(
    (0, 8),
    (0, 15),
    fix="Unset VLLM_ATTENTION_BACKEND.",
    prints="""vllm_use_v1=1 is not supported with vllm_attention_backend
    attention backend 'xformers' has been removed
    unknown attention backend: 'xformers""",
)
def xformers_backend(case: Setup) -> Iterator[Fault]:
    if not _wants_xformers(case):
        return
    if case.engine_release >= (0, 12):
        yield Fault("VLLM_ATTENTION_BACKEND", "the XFORMERS backend was removed in 0.12")
    elif case.engine_release < (0, 11) and (_use(case).serves or _variable(case, "VLLM_USE_V1") == "1"):
        yield Fault("VLLM_ATTENTION_BACKEND", "the V1 engine has no XFORMERS backend")


@RULES.add((0, 8), (0, 11, 1), fix="Export VLLM_USE_V1=1.", prints="llmengine, but envs.vllm_use_v1=false")
def v0_engine(case: Setup) -> Iterator[Fault]:
    if _variable(case, "VLLM_USE_V1") == "0" and (_use(case).serves or case.engine_release >= (0, 11)):
        yield Fault("VLLM_USE_V1", "VLLM_USE_V1=0 is exported, and this job can only use the V1 engine")


@RULES.add(
    fix="Lower {max_model_len} to the model's positions.",
    prints="""is greater than the derived max_model_len
    should be less than or equal to max_position_embeddings""",
)
def context_above_positions(case: Setup) -> Iterator[Fault]:
    job, path = case.job, "rollout.max_model_len"
    length, positions = job.rollout.max_model_len or 0, job.model.max_positions
    waived = (
        _variable(case, "VLLM_ALLOW_LONG_MAX_MODEL_LEN").lower() in ("1", "true")
        and not _use(case).checks_context
    )
    if length > positions and not waived and not extends_context(case):
        cuts = positions < job.lengths.max_prompt + job.lengths.max_response
        reason = f"a context of {length:,} tokens is above the model's {positions:,} positions"
        yield Fault(path, reason, {path: positions}, changes_training=cuts)


@RULES.add(
    (0, 8),
    fix="Raise {max_model_len} to the prompt cap plus the response cap.",
    prints="""longer than the maximum model length
    exceeds the model's maximum context length
    leaves no room to generate within the model""",
)
def prompt_fills_context(case: Setup) -> Iterator[Fault]:
    job, path = case.job, "rollout.max_model_len"
    length, prompt = job.rollout.max_model_len, job.lengths.max_prompt
    if length and length <= prompt and _use(case).bounds_prompts:
        room = min(prompt + job.lengths.max_response, job.model.max_positions)
        reason = f"a prompt of {prompt:,} tokens, the cap, leaves no room in a context of {length:,}"
        yield Fault(path, reason, {path: room} if room > prompt else {})


@RULES.add(
    fix="Raise {batched_tokens} to max_model_len.",
    prints=r"max_num_batched_tokens \(\d+\) is smaller than max_model_len",
)
def tokens_below_context(case: Setup) -> Iterator[Fault]:
    """Until 0.11.1 the V1 engine chunks prefills whatever it is told."""
    key, length = _use(case).unchunked_tokens, case.job.rollout.max_model_len or 0
    if not key or (tokens := case.options.value(key, count, length)) >= length:
        return
    if not (0, 8) <= case.engine_release < (0, 11, 1) or (
        case.engine_release < (0, 11) and (_variable(case, "VLLM_USE_V1") == "0" or _wants_xformers(case))
    ):
        reason = f"without chunked prefill, {tokens:,} batched tokens hold no context of {length:,}"
        yield Fault("rollout.max_batched_tokens", reason, settings={key: length})


@RULES.add(
    fix="Lower {sequence_limit} until vLLM has no more sequences than batched tokens.",
    prints="must be greater than or equal to max_num_seqs",
)
def tokens_below_sequences(case: Setup) -> Iterator[Fault]:
    rollout, path = case.job.rollout, "rollout.max_num_seqs"
    sequences, tokens = rollout.max_num_seqs, rollout.max_batched_tokens
    if _use(case).passes_limits and tokens < sequences:
        reason = f"max_num_seqs={sequences} is above max_num_batched_tokens={tokens}"
        yield Fault(
            path, reason, {} if path in framework_named(case.job.framework).derived else {path: tokens}
        )


@RULES.add(
    fix="Make {lora_rank} one of 8, 16, 32, 64, 128 and 256.",
    prints=r"""max_lora_rank \(\d+\) must be one of
    input should be 1, 8, 16, 32, 64""",
)
def lora_rank(case: Setup) -> Iterator[Fault]:
    rank = case.job.at(path := "trainer.lora_rank")
    if not rank or not _use(case).passes_rank:
        return
    ranks = [8, 16, 32, 64, 128, 256, *((320, 512) if case.engine_release >= (0, 8) else ())]
    if rank not in ranks and (rank != 1 or case.engine_release < (0, 11, 1)):
        nearest = min(ranks, key=lambda size: (abs(size - rank), -size))
        yield Fault(path, f"it serves no adapter of rank {rank}", {path: nearest}, changes_training=True)


@RULES.add(
    fix="Change {dtype}: bfloat16 needs an Ampere GPU or later, and some models refuse float16.",
    prints="""bfloat16 is only supported on gpus with compute capability
    does not support float16. reason""",
)
def rollout_dtype(case: Setup) -> Iterator[Fault]:
    job, path = case.job, "rollout.dtype"
    if not _use(case).passes_dtype:
        return
    if job.rollout.dtype == "bf16" and _BEFORE_AMPERE.intersection(job.device.name.replace("-", " ").split()):
        yield Fault(path, f"a {job.device.name} has no bfloat16", {path: "fp16"}, changes_training=True)
    elif (
        job.rollout.dtype == "fp16" and not job.model.family.vllm_float16 and case.engine_release >= (0, 9, 1)
    ):
        reason = f"it does not run {job.model.model_type} models in float16"
        yield Fault(path, reason, {path: "bf16"}, changes_training=True)


@RULES.add(
    fix="Make {tensor_parallel} a divisor of the model's attention heads and of the number of GPUs.",
    prints=r"""must be divisible by tensor parallel size
    \) must divide world size""",
)
def tensor_parallel_heads(case: Setup) -> Iterator[Fault]:
    """`validate` rejects such a job, so only the message is needed."""
    return iter(())
