"""SGLang's arguments that no field of a job holds, under any framework."""

import re

from vrambench.config.values import is_set, word
from vrambench.frameworks.unsupported import Effect, above
from vrambench.spec import Job

BACKENDS = (None, "fa3", "fa4", "flashinfer", "triton", "aiter", "trtllm_mha")
HARMLESS = re.compile(
    r"random_seed|.*parser|(?:.*_)?log(?:_.*)?|.*timeout|schedule_\w+|(?:sampling|grammar|mm_attention)_backend"
    r"|skip_\w+|trust_remote_code|served_model_name|chat_template|tokenizer_\w+|download_dir|stream_\w+"
    r"|page_size|enable_metrics|disable_(?:overlap_schedule|custom_all_reduce)|\w*port|host"
)
_POOL_SPLIT = re.compile(r"swa_full_tokens_ratio|disable_hybrid_swa_memory|(?:max_)?mamba_\w+")
OTHER_DRAFTS = Effect(
    "gpu", "only the model's own draft layer is modelled.", lambda name: word(name) not in ("eagle", "nextn")
)
DRAFT_TREE = Effect("gpu", "drafts are counted as one chain, not as a tree.", above(1))


def effect_of(name: str, job: Job) -> Effect:
    """Of an argument that is not `HARMLESS`."""
    if _POOL_SPLIT.fullmatch(name):
        return Effect("nothing", "it divides SGLang's pool, whose parts are given as at its defaults.")
    if name == "context_length":
        return Effect("gpu", "the model's own positions are counted.", above(job.model.max_positions))
    what = "this argument of SGLang's is not modelled."
    if name in ("dp_size", "ep_size", "pp_size"):
        return Effect("gpu", what, above(1))
    if name == "enable_memory_saver":
        return Effect("gpu", "SGLang is counted as freeing its memory.", lambda value: not is_set(value))
    return Effect(
        "gpu", what, is_set if name.startswith("enable_") else lambda value: value not in (None, {})
    )
