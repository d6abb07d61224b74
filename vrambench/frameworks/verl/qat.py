"""verl's quantisation-aware training: NVFP4 weights in vLLM, and their rounded copies in the trainer."""

import re
from fnmatch import fnmatchcase
from typing import Any

from vrambench.config.values import count, flag, word
from vrambench.frameworks.base import Written
from vrambench.frameworks.verl.config import VerlConfig
from vrambench.frameworks.verl.defaults import ACTOR, ENGINE_WORKERS, FSDP, MEGATRON
from vrambench.spec import Job
from vrambench.spec.quantization import Part, Quantization

_FIELD = "trainer.fake_quantized"
_ANY_MASK = ACTOR + MEGATRON + "override_transformer_config.use_arbitrary_attention_mask"
# The block of each part, as transformers names it and as Megatron does.
_MODULES: dict[Part, tuple[str, str]] = {
    "attention": ("self_attn", "self_attention"),
    "mlp": ("mlp", "mlp"),
    "shared_experts": ("mlp.shared_experts", "mlp.shared_experts"),
    "experts": ("mlp.experts", "mlp.experts"),
}
_NEVER_QUANTIZED = re.compile(r"lm_head|embed_tokens|output_layer|router|visual|vision|gate\$$|^\*mlp\.gate$")


def section_of(config: VerlConfig) -> str:
    """The options that the actor's engine reads, and that the rollout follows."""
    return (ACTOR + MEGATRON if config.megatron else FSDP) + "qat."


def with_qat(job: Job, config: VerlConfig) -> Job:
    """From `utils/qat/` and `utils/modelopt/`, in 0.8.0 to 0.9.1."""
    options, section, trainer = config.options, section_of(config), job.trainer
    enable = section + "enable"
    if trainer is None or not (options.has(enable) and options.get(enable, flag)):
        return job
    mode = options.value(section + "mode", word, "w4a16")
    if (
        config.release < ENGINE_WORKERS
        or mode != "w4a16"
        or trainer.lora_rank
        or job.rollout.engine != "vllm"
    ):
        what = "quantisation-aware training is modelled only as w4a16, from verl 0.8, with vLLM and no LoRA."
        options.leave_out(enable, what)
        return job
    if config.megatron and options.value(_ANY_MASK, flag, trainer.sequence_parallel == 1):
        what = f"its layers attend through a mask, whose matrices are not counted; set +{_ANY_MASK}=False."
        options.leave_out(enable, what)
    patterns: list[str] = options.value(section + "ignore_patterns", _patterns, [])
    skipped = {pattern: _parts(pattern, megatron=config.megatron) for pattern in patterns}
    if any(not parts and not _NEVER_QUANTIZED.search(pattern) for pattern, parts in skipped.items()):
        options.leave_out(section + "ignore_patterns", "only whole blocks are counted as left in 16 bits.")
    kept = [part for part in _MODULES if any(part in parts for parts in skipped.values())]
    options.spelling[_FIELD] = enable
    bits = 4 + 8 / options.value(section + "group_size", count, 16)  # a scale in fp8 for each group
    return job.changed({_FIELD: Quantization("nvfp4", bits, (*kept, "tower"))})


def qat_written(job: Job, config: VerlConfig) -> Written:
    """The options from which `with_qat` reads the same."""
    section, stored = section_of(config), job.at(_FIELD)
    if stored is None:
        return {}
    routers = ["lm_head", "*mlp.gate"] if config.megatron else ["lm_head", "embed_tokens", "re:.*mlp.gate$"]
    names = [_MODULES[part][config.megatron] for part in stored.kept if part in _MODULES]
    patterns = [*routers, *(f"*{name}*" if config.megatron else name for name in names)]
    values = {"enable": True, "group_size": round(8 / (stored.bits - 4)), "ignore_patterns": patterns}
    mask = {_ANY_MASK: False} if config.megatron else {}
    paths = _FIELD, f"{_FIELD}.bits", f"{_FIELD}.kept"
    return dict.fromkeys(paths, {section + name: value for name, value in values.items()} | mask)


def _patterns(value: Any) -> list[str]:
    if not isinstance(value, list | tuple):
        raise ValueError("a list of module names")
    return [str(each) for each in value]


def _parts(pattern: str, *, megatron: bool) -> list[Part]:
    """A regular expression is not run: the plain words in it are looked for."""
    if megatron:
        glob = pattern.replace("*self_attn*", "*self_attention*")
        return [
            part for part, (_, name) in _MODULES.items() if fnmatchcase(f"decoder.layers.#.{name}.#", glob)
        ]
    plain = pattern.removeprefix("re:").replace(".*", "").replace("\\.", ".")
    return [part for part, (name, _) in _MODULES.items() if plain in f"model.layers.#.{name}."]
