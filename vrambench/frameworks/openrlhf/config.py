"""The flags of OpenRLHF's `cli/train_ppo_ray.py`, from 0.6 to 0.11. Release 0.10.2 renamed them all."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from vrambench.catalog.versions import Release, release_of
from vrambench.config.options import Config, Options
from vrambench.config.settings import Source
from vrambench.frameworks.flagged import NOTED, by_key

DOTTED: Release = (0, 10, 2)
_LAST_PLAIN = "0.10.1"


class Argument(NamedTuple):
    former: str  # its name before 0.10.2
    default: Any = False
    since: Release = ()
    last: str | None = None  # the last release that has it


def _removed(name: str, default: Any, last: str) -> dict[str, Argument]:
    return {name: Argument(name, default, last=last)}


ROLE_SECTIONS = {"actor": "actor", "reference": "ref", "critic": "critic", "reward": "reward"}
FLAGS: dict[str, Argument] = {
    **{
        f"{section}.{name}": Argument(f"{section}_{name}", default)
        for section in ROLE_SECTIONS.values()
        for name, default in (("num_nodes", 1), ("num_gpus_per_node", 8))
    },
    "train.colocate_all": Argument("colocate_all_models"),
    "train.colocate_actor_ref": Argument("colocate_actor_ref"),
    "train.colocate_critic_reward": Argument("colocate_critic_reward"),
    "train.async_enable": Argument("async_train", since=(0, 8)),
    "vllm.num_engines": Argument("vllm_num_engines", None),
    "vllm.tensor_parallel_size": Argument("vllm_tensor_parallel_size", 1),
    "vllm.gpu_memory_utilization": Argument("vllm_gpu_memory_utilization", 0.95),
    "vllm.enforce_eager": Argument("enforce_eager"),
    "vllm.enable_sleep": Argument("vllm_enable_sleep"),
    "vllm.enable_prefix_caching": Argument("enable_prefix_caching"),
    "actor.model_name_or_path": Argument("pretrain", None),
    "critic.model_name_or_path": Argument("critic_pretrain", None),
    "reward.model_name_or_path": Argument("reward_pretrain", None),
    "reward.remote_url": Argument("remote_rm_url", None),
    "train.agent_func_path": Argument("agent_func_path", None, (0, 8)),
    "reward.offload": Argument("ref_reward_offload"),
    "ref.offload": Argument("ref_reward_offload"),
    "ds.zero_stage": Argument("zero_stage", 2),
    "ds.adam_offload": Argument("adam_offload"),
    "ds.enable_sleep": Argument("deepspeed_enable_sleep"),
    "ds.param_dtype": Argument("param_dtype", "bf16", (0, 9, 2)),
    "ds.attn_implementation": Argument("attn_implementation", "flash_attention_2", (0, 8, 10)),
    "ds.packing_samples": Argument("packing_samples"),
    "ds.ring_attn_size": Argument("ring_attn_size", 1),
    "ds.lora.rank": Argument("lora_rank", 0),
    "ds.lora.target_modules": Argument("target_modules", "all-linear"),
    "actor.gradient_checkpointing_enable": Argument("gradient_checkpointing"),
    "actor.entropy_coef": Argument("entropy_loss_coef", None, (0, 7, 2)),
    "actor.freeze_visual_encoder": Argument("freeze_visual_encoder", since=(0, 10)),
    "algo.advantage.estimator": Argument("advantage_estimator", "gae"),
    "algo.kl.init_coef": Argument("init_kl_coef", 0.01),
    "train.max_epochs": Argument("max_epochs", 1),
    "train.batch_size": Argument("train_batch_size", 128),
    "train.micro_batch_size": Argument("micro_train_batch_size", 1),
    "train.dynamic_batch_enable": Argument("use_dynamic_batch", since=(0, 8, 6)),
    "train.max_tokens_per_gpu": Argument("train_max_tokens_per_gpu", 16192, (0, 8, 6)),
    "rollout.max_tokens_per_gpu": Argument("rollout_max_tokens_per_gpu", None, (0, 8, 6)),
    "rollout.batch_size": Argument("rollout_batch_size", 1024),
    "rollout.vllm_generate_batch_size": Argument("vllm_generate_batch_size", None, (0, 8, 1)),
    "rollout.micro_batch_size": Argument("micro_rollout_batch_size", 1),
    "rollout.n_samples_per_prompt": Argument("n_samples_per_prompt", 1),
    "rollout.temperature": Argument("temperature", 1.0),
    "rollout.max_new_tokens": Argument("max_new_tokens", None, (0, 9, 8)),
    "data.max_len": Argument("max_len", 2048),
    "data.max_images_per_prompt": Argument("max_images_per_prompt", 0, (0, 10)),
    "eval.steps": Argument("eval_steps", -1),
    "eval.dataset": Argument("eval_dataset", None, (0, 7)),
    **_removed("prompt_max_len", 1024, "0.9.7"),
    **_removed("generate_max_len", 1024, "0.9.7"),
    **_removed("bf16", False, "0.9.1"),
    **_removed("flash_attn", False, "0.8.9"),
    # Those that `unsupported.py` answers for.
    "ds.tensor_parallel_size": Argument("ds_tensor_parallel_size", 1, (0, 7, 4)),
    "ds.zpg": Argument("zpg", 1),
    "ds.grad_accum_dtype": Argument("grad_accum_dtype", None),
    "ds.overlap_comm": Argument("overlap_comm"),
    "ds.deepcompile": Argument("deepcompile", since=(0, 7, 1)),
    "ds.use_liger_kernel": Argument("use_liger_kernel", since=(0, 6, 2)),
    "ds.load_in_4bit": Argument("load_in_4bit"),
    "train.enable_ema": Argument("enable_ema"),
    **_removed("torch_compile", False, "0.7.0"),
    **_removed("pretrain_data", None, "0.7.0"),
}
# Before each release, these had other defaults.
_EARLIER: dict[Release, dict[str, Any]] = {
    (0, 10): {"rollout.micro_batch_size": 8, "train.micro_batch_size": 4},
    (0, 9, 8): {"data.max_len": None},
    (0, 6, 4): {"vllm.gpu_memory_utilization": 0.9},
}
BY_SPELLING = {flag.former: name for name, flag in FLAGS.items()} | {name: name for name in FLAGS}
SWITCHES = frozenset(spelling for spelling, name in BY_SPELLING.items() if FLAGS[name].default is False)
REMOVED = {flag.former: flag.last or _LAST_PLAIN for flag in FLAGS.values()}
HARMLESS = re.compile(
    r"(?:ckpt|logger|eval|algo)\.[\w.]+|(?:actor|critic)\.(?:adam|muon)\.\w+|(?:\w+\.){0,2}(?:"
    r"\w*(?:seed|_clip|clip_\w+|learning_rate|lr_\w+|_ckpt|_key|_split|_probs|_steps|_coef|_checkpoint)"
    r"|(?:max_)?ckpt_\w+|save_\w+|\w*wandb\w*|use_tensorboard|use_ms|perf|local_rank|l2|lambd|gamma|top_p"
    r"|max_(?:norm|samples)|num_episodes|prompt_data(?:set)?|input_template|apply_chat_template"
    r"|disable_fast_tokenizer|dataloader_num_workers|normalize_\w+|overlong_\w+|kl_\w+|use_kl_\w+|adam_betas"
    r"|(?:vllm_)?sync_\w+|\w*vllm_(?:enable_)?is_\w+|use_icepop|advantage_std_norm|async_queue_size|partial_rollout\w*"
    r"|dynamic_filtering\w*|eval_\w+|policy_loss_type|loss_agg_mode|value_head_prefix|ema_beta|min_lr_ratio"
    r"|full_determinism\w*|(?:lora_)?(?:alpha|dropout)|gradient_checkpointing_\w*reentrant|actor_init_on_gpu"
    r"|ring_(?:attn_)?head_stride|save_value_network)"
)


@dataclass(frozen=True)
class OpenRlhfConfig(Config):
    """Its options are keyed as its own release spells them."""

    def key(self, name: str) -> str:
        """The release's spelling of a flag, which is named as in the newest."""
        return spelt(name, self.release)

    @property
    def model_key(self) -> str:
        return self.key("actor.model_name_or_path")


def spelt(name: str, release: Release) -> str:
    return name if release >= DOTTED else FLAGS[name].former


def has_flag(name: str, release: Release) -> bool:
    flag = FLAGS[name]
    return flag.since <= release and release[:3] <= release_of(flag.last)


@lru_cache(maxsize=64)
def _defaults(release: Release) -> dict[str, Any]:
    values = {name: flag.default for name, flag in FLAGS.items()}
    for before, earlier in _EARLIER.items():
        values |= earlier if release < before else {}
    return {spelt(name, release): value for name, value in values.items()}


def name_of(typed: str) -> str | None:
    """The flag that a key stands for. argparse also takes a beginning that only one flag has."""
    if typed in BY_SPELLING or HARMLESS.fullmatch(typed):
        return BY_SPELLING.get(typed)
    begun = {name for spelling, name in BY_SPELLING.items() if spelling.startswith(typed)}
    return begun.pop() if len(begun) == 1 else None


def config_of(source: Source, version: str | None) -> OpenRlhfConfig:
    """A source's settings, in either spelling, over the defaults of a version."""
    release = release_of(version)
    named = ((name_of(each.key.replace("-", "_")), each) for each in source.settings)
    given = by_key((spelt(name, release) if name else each.key, each) for name, each in named)
    options = Options(given, _defaults(release), f"OpenRLHF {version}", NOTED, source.environment)
    return OpenRlhfConfig(options, release)
