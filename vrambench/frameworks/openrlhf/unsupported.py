"""OpenRLHF's flags that no field of a job holds."""

import re

from vrambench.config.values import word
from vrambench.frameworks.flagged import note_effects
from vrambench.frameworks.openrlhf.config import HARMLESS, OpenRlhfConfig, has_flag
from vrambench.frameworks.unsupported import EAGER, Effect, above
from vrambench.spec import Job

_COMPILED = Effect("gpu", "the compiled model's memory is not counted.")
_EFFECTS = {
    "ds.tensor_parallel_size": Effect("gpu", "DeepSpeed's tensor parallelism is not counted.", above(1)),
    "ds.zpg": Effect("gpu", "ZeRO++'s second partition of the weights is not counted.", above(1)),
    "ds.grad_accum_dtype": Effect("gpu", "gradients are counted in 16 bits.", lambda name: name == "fp32"),
    "ds.deepcompile": _COMPILED,
    "torch_compile": _COMPILED,
    "ds.use_liger_kernel": Effect("less", "it computes the logits all the same; its layers save a little."),
    "ds.load_in_4bit": Effect("gpu", "the models are counted unquantised, without buffers for unpacking."),
    "pretrain_data": Effect("gpu", "the pass over pretraining data is not counted."),
    "reward.remote_url": Effect("nothing", "the reward is taken to use none of the job's GPUs."),
    "train.agent_func_path": Effect(
        "nothing", "its turns end at the length caps; its tools are not counted."
    ),
}
_BELOW_STAGE_3 = {
    "ds.overlap_comm": Effect("gpu", "its second bucket of gradients is not counted."),
    "train.enable_ema": Effect("gpu", "the averaged model, whole on each GPU, is not counted."),
}
_IN_STAGE_3 = {"train.enable_ema": Effect("host", "the averaged model on the host is not counted.")}
_NEWER = {
    r"(?:actor|critic)\.optim": Effect("gpu", "its state is counted as Adam's.", lambda name: name != "adam"),
    r"ds\.experts_implementation": Effect(
        "gpu", "its copy of an expert for each token is not counted.", lambda name: name == "batched_mm"
    ),
}


def note_unsupported(job: Job, config: OpenRlhfConfig, ran: bool) -> None:
    """Record what may take more memory than is forecast, and what takes less."""
    options, trainer = config.options, job.trainer
    effects = _EFFECTS | (_IN_STAGE_3 if job.at("trainer.strategy") == "zero3" else _BELOW_STAGE_3)
    spelt = {re.escape(config.key(name)): effect for name, effect in effects.items()}
    note_effects(job, options, spelt | _NEWER, HARMLESS, ran)
    if not trainer:
        return
    # Packing turns flash attention on.
    key = "flash_attn" if has_flag("flash_attn", config.release) else config.key("ds.attn_implementation")
    if not trainer.remove_padding and options.peek(key, lambda value: word(str(value)), "") in (
        "eager",
        "false",
    ):
        options.leave_out(key, EAGER.what)
    if config.release < (0, 8) and not (job.rollout.colocated or job.rollout.pool_gpus):
        options.leave_out(config.key("vllm.num_engines"), "generating on the actor's weights is not counted.")
    if config.release < (0, 6):
        options.unmodelled.append(f"version=old: {options.owner} is counted as 0.6, the first that was read.")
    if trainer.sequence_parallel > 1:
        options.assume(
            config.key("ds.ring_attn_size"), "the gathered keys and values are left to the interval."
        )
    if not job.residents and not any(
        map(options.has, map(config.key, ("reward.remote_url", "train.agent_func_path")))
    ):
        options.leave_out(config.key("reward.model_name_or_path"), "no reward is named, and none is counted.")
