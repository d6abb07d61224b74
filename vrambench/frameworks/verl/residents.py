"""verl's reward models, teachers, separate reference and rollout pool: read from options, and written back.

From `experimental/reward_loop`, `experimental/teacher_loop`, `workers/config/distillation.py` and
`RewardModelWorker` in `workers/fsdp_workers.py`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from vrambench.config.options import Options
from vrambench.config.values import DTYPE_NAMES, count, dtype, flag, is_set, number, optional, whole, word
from vrambench.errors import VrambenchError
from vrambench.frameworks.base import Values, Written
from vrambench.frameworks.fields import model_at
from vrambench.frameworks.unsupported import REWARD_MODEL
from vrambench.frameworks.verl.config import ULYSSES, VerlConfig
from vrambench.frameworks.verl.defaults import ENGINE_WORKERS, REF, ROLLOUT
from vrambench.spec import Job, ModelShape, Rollout, Trainer
from vrambench.spec.job import Resident

T = TypeVar("T")

_OLD, _NEW = "reward_model.", "reward.reward_model."
_TEACHERS, _LOSS = "distillation.teacher_models.", "distillation.distillation_loss."
_TRAINED_REWARD = (_OLD + "model.optim.", _OLD + "optim.", _OLD + "model.ref_path")  # in recipes and forks
_ONLY_TEACHER = "teacher_model"
_ESTIMATORS = ("kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3")  # these need one log-probability a token
_REFERENCE = REF + "model.path"
_POOL_SHARE = ROLLOUT + "standalone_gpu_memory_utilization"
# A served model's fields: the option, how to read it, and its default for rewards and teachers.
_SERVING: dict[str, tuple[str, Any, Any]] = {
    "utilization": ("gpu_memory_utilization", number, 0.5),
    "tensor_parallel": ("tensor_model_parallel_size", count, 2),
    "max_model_len": ("max_model_len", count, None),
    "max_num_seqs": ("max_num_seqs", count, 1024),
    "max_batched_tokens": ("max_num_batched_tokens", count, 8192),
    "enforce_eager": ("enforce_eager", flag, True),
    "sleep": ("free_cache_engine", flag, True),
    "dtype": ("dtype", dtype, "bf16"),
}
_OTHER_SERVING = (
    "engine_kwargs.",
    "quantization",
    "cudagraph_capture_sizes",
    "mtp.",
    "disaggregation.enabled",
)


def _key(options: Options, sections: Sequence[str], name: str) -> str:
    """In the first section that has it, else in the last."""
    return next((each + name for each in sections if options.has(each + name)), sections[-1] + name)


def _get(options: Options, sections: Sequence[str], name: str, convert: Callable[[Any], T], default: T) -> T:
    key = _key(options, sections, name)
    value = options.get(key, optional(convert)) if options.has(key) else None
    return default if value is None else value


def _reward_sections(config: VerlConfig) -> tuple[str, ...]:
    """The older spelling wins where both are given (`migrate_legacy_reward_impl`)."""
    return (_OLD, _NEW) if config.release >= (0, 7, 1) else (_NEW, _OLD)


def _shape(options: Options, key: str, switch: str, what: str) -> ModelShape | None:
    """A model that cannot be looked up leaves the rest of the job to be forecast."""
    try:
        if options.has(key):
            shape, notes = model_at(options, key)
            if notes:
                options.assumed[f"option.{key}"] = f"{key}: " + " ".join(notes)
            return shape
    except VrambenchError:
        pass
    options.leave_out(switch, f"{what} Set {key} to a known model, or to a folder with its config.json.")
    return None


def with_residents(job: Job, config: VerlConfig, entry: str) -> Job:
    """The job with every model and pool that the options add to it."""
    if job.trainer is None:
        return job
    residents = (*_reward(job, job.trainer, config), *_teachers(job, config))
    trainer = replace(
        job.trainer,
        reference_model=_reference(job, job.trainer, config),
        topk_distillation=_takes_topk(config.options),
    )
    return replace(job, trainer=trainer, rollout=_with_pool(job, config, entry), residents=residents or None)


def _is_on(options: Options, key: str) -> bool:
    """A switch that cannot be known is taken to be on."""
    return options.has(key) and options.peek(key, is_set, True)


def _reward(job: Job, trainer: Trainer, config: VerlConfig) -> Iterator[Resident]:
    options, sections = config.options, _reward_sections(config)
    if not _is_on(options, switch := _key(options, sections, "enable")):
        return
    path = _reward_path(config)
    if (model := _shape(options, path, switch, REWARD_MODEL.what)) is None:
        return
    if trained := [key for key in options.given if key.startswith(_TRAINED_REWARD) and options.has(key)]:
        options.leave_out(trained[0], "the reward model is counted as frozen, and without a reference.")
    own_pool = _get(options, sections, "enable_resource_pool", flag, False)
    if _serves_reward(config):
        gpus = _pool_gpus(options, sections, 0) if own_pool else None
        serving = _serving(job, config, [each + "rollout." for each in sections], gpus, "vllm")
        yield Resident("reward", model, serving=serving)
        return
    if not trainer.strategy.startswith("fsdp") or not _get(
        options, sections, "strategy", word, "fsdp"
    ).startswith("fsdp"):
        options.leave_out(switch, "a reward model is counted only where FSDP runs it.")
        return
    if own_pool:
        options.assume(switch, "the reward worker is counted as if it shared the trainer's GPUs.")
    if not _get(options, sections, "model.fsdp_config.reshard_after_forward", flag, True):
        options.leave_out(_OLD + "model.fsdp_config.reshard_after_forward", "it is counted as resharded.")
    overall = _get(options, sections, "micro_batch_size", count, 0)
    size = (
        max(1, overall // job.gpus)
        if overall
        else _get(options, sections, "micro_batch_size_per_gpu", count, 1)
    )
    dynamic = _get(
        options, sections, "use_dynamic_bsz", flag, options.peek("critic.use_dynamic_bsz", flag, False)
    )
    budget = options.peek("critic.forward_max_token_len_per_gpu", count, 32768)
    yield Resident(
        "reward",
        model,
        placement="host",
        micro_batch=size,
        token_budget=_get(options, sections, "forward_max_token_len_per_gpu", count, budget)
        if dynamic
        else None,
        sequence_parallel=_get(options, sections, ULYSSES, count, 1),
        remove_padding=_get(options, sections, "model.use_remove_padding", flag, False),
        max_length=_get(options, sections, "max_length", count, 0) or None,
    )


def _reward_path(config: VerlConfig) -> str:
    old = _OLD + "model.path"
    own = (
        _NEW + "model_path" if config.release >= (0, 7, 1) or config.options.has(_NEW + "model_path") else old
    )
    return old if config.options.has(old) else own


def _serves_reward(config: VerlConfig) -> bool:
    """0.7.0 has both kinds of worker."""
    return config.release >= (0, 7, 1) or (
        config.release >= (0, 7) and config.options.value(_OLD + "use_reward_loop", flag, True)
    )


def _pool_gpus(options: Options, sections: Sequence[str], nodes: int) -> int:
    nodes = _get(options, sections, "nnodes", whole, nodes)
    if nodes < 1:
        key = _key(options, sections, "nnodes")
        raise options.error(key, "must be 1 or more: verl does not start with a pool of no GPUs.")
    return nodes * _get(options, sections, "n_gpus_per_node", count, 8)


def _serving(job: Job, config: VerlConfig, sections: Sequence[str], gpus: int | None, engine: str) -> Rollout:
    options = config.options
    values = {name: _get(options, sections, *how) for name, how in _SERVING.items()}
    name = _get(options, sections, "name", word, engine)
    if name not in ("vllm", job.rollout.engine) or name == "transformers":
        options.leave_out(_key(options, sections, "name"), "this engine is forecast as vLLM.")
        name = "vllm"
    for key in options.given:
        option = next((key.removeprefix(each) for each in sections if key.startswith(each)), "")
        splits = option in ("data_parallel_size", "pipeline_model_parallel_size")
        if (
            options.peek(key, count, 2) > 1
            if splits
            else option.startswith(_OTHER_SERVING) and _is_on(options, key)
        ):
            options.leave_out(key, "this is not modelled for a reward model or a teacher.")
    if not (config.drops_false_flags or _get(options, sections, "enable_chunked_prefill", flag, True)):
        options.leave_out(
            _key(options, sections, "enable_chunked_prefill"), "prefills are counted as chunked."
        )
    return Rollout(name, pool_gpus=gpus, load_format="auto", **values)


def _teachers(job: Job, config: VerlConfig) -> Iterator[Resident]:
    """Each has GPUs of its own. The one of verl's own configuration is dropped once others are added."""
    options, switch = config.options, "distillation.enabled"
    if not _is_on(options, switch):
        return
    named = (
        key.removeprefix(_TEACHERS).partition(".")[0] for key in options.given if key.startswith(_TEACHERS)
    )
    for name in [name for name in dict.fromkeys(named) if name != _ONLY_TEACHER] or [_ONLY_TEACHER]:
        section, only = f"{_TEACHERS}{name}.", name == _ONLY_TEACHER
        if model := _shape(options, section + "model_path", switch, "a teacher's memory is not counted."):
            serving = _serving(job, config, [section + "inference."], None, job.rollout.engine)
            if only:
                gpus = _pool_gpus(options, ["distillation."], 0)
            else:
                gpus = _get(options, [section], "num_replicas", count, 1) * serving.tensor_parallel
                if not options.has(section + "inference.enforce_eager"):  # `RolloutConfig`'s own default
                    serving = replace(serving, enforce_eager=False)
            serving = replace(serving, pool_gpus=gpus, prompt_logprobs=True)
            yield Resident("teacher", model, "" if only else name, serving)


def _takes_topk(options: Options) -> bool:
    key = _LOSS + "loss_mode"
    if not _is_on(options, "distillation.enabled") or not options.has(key):
        return False
    mode = options.peek(key, word, "")
    if mode not in _ESTIMATORS and mode != "forward_kl_topk":
        options.leave_out(key, "this loss is counted as forward_kl_topk.")
    return mode not in _ESTIMATORS


def _reference(job: Job, trainer: Trainer, config: VerlConfig) -> ModelShape | None:
    """Only the FSDP workers of 0.6 and 0.7 read the option. A fork may too, so a larger one counts."""
    options = config.options
    if not options.has(_REFERENCE) or not trainer.reference or trainer.lora_rank:
        return None
    own, actors = options.given[_REFERENCE], options.given.get(config.model_key)
    if actors and str(own.value) in (str(actors.value), f"${{{config.model_key}}}"):
        return None
    if not (0, 6) <= config.release < ENGINE_WORKERS:
        options.assumed["trainer.reference_model"] = (
            f"{options.owner} itself ignores {_REFERENCE} and takes the actor's model; the larger is counted."
        )
    model = _shape(options, _REFERENCE, _REFERENCE, "the reference is counted at the actor's size.")
    ignored = (
        model and "trainer.reference_model" in options.assumed and model.parameters < job.model.parameters
    )
    return None if ignored or model == job.model else model


def _pool_sections(config: VerlConfig, entry: str = "") -> list[str]:
    """The asynchronous recipes copy their own `rollout` section over the actor's."""
    recipe = "fully_async" in entry or "one_step_off" in entry
    return [ROLLOUT, "rollout."][:: -1 if recipe or config.options.has("rollout.nnodes") else 1]


def _with_pool(job: Job, config: VerlConfig, entry: str) -> Rollout:
    options, rollout = config.options, job.rollout
    if rollout.colocated or rollout.engine == "transformers":
        return rollout
    sections = _pool_sections(config, entry)
    separate = options.get("trainer.v1.trainer_mode", word) == "separate_async"
    gpus = _pool_gpus(options, sections, 1)
    if not any(options.has(each + name) for each in sections for name in ("nnodes", "n_gpus_per_node")):
        gpus = max(gpus, rollout.tensor_parallel)
        options.assumed["rollout.pool_gpus"] = f"The rollout's own pool is taken as {gpus} GPUs."
    lends = ("use_trainer_do_validate", "use_dynamic_resource_scheduling")
    hybrid = any(_is_on(options, f"async_training.{name}") for name in lends) or (
        separate and options.get("actor_rollout_ref.hybrid_engine", flag)
    )
    options.assumed["rollout.colocated"] = "The rollout has GPUs of its own, taken to be of the same kind" + (
        ", and engines start on the trainer's too." if hybrid else "."
    )
    never_sleeps = "one_step_off" in entry and not options.has(ROLLOUT + "free_cache_engine")
    return replace(
        rollout,
        colocated=hybrid,
        sleep=rollout.sleep and not never_sleeps,
        pool_gpus=gpus,
        pool_utilization=options.value(_POOL_SHARE, number, 0.0) or None,
    )


def _pool_options(section: str, gpus: int) -> Values:
    nodes = gpus // 8 if gpus % 8 == 0 else 1
    return {section + "nnodes": nodes, section + "n_gpus_per_node": gpus // nodes}


def resident_options(job: Job, config: VerlConfig) -> Written:
    """For each field that `with_residents` fills, the options that set it."""
    written: Written = {}
    if job.rollout.pool_gpus:
        written["rollout.pool_gpus"] = _pool_options(_pool_sections(config)[0], job.rollout.pool_gpus)
    if job.rollout.pool_utilization:
        written["rollout.pool_utilization"] = {_POOL_SHARE: job.rollout.pool_utilization}
    if job.trainer and job.trainer.reference_model:
        written["trainer.reference_model"] = {_REFERENCE: job.trainer.reference_model.name}
    if job.trainer and job.trainer.topk_distillation:
        written["trainer.topk_distillation"] = {_LOSS + "loss_mode": "forward_kl_topk"}
    for index, each in enumerate(job.residents or ()):
        own = _teacher_options(job, each, config) if each.role == "teacher" else _reward_options(each, config)
        written |= {f"residents.{index}.{name}": values for name, values in own.items()}
    return written


def _serving_options(serving: Rollout, sections: Sequence[str], options: Options) -> Written:
    values = {name: getattr(serving, name) for name in _SERVING} | {"dtype": DTYPE_NAMES[serving.dtype]}
    return {"serving.engine": {_key(options, sections, "name"): serving.engine}} | {
        f"serving.{name}": {_key(options, sections, option): values[name]}
        for name, (option, _, _) in _SERVING.items()
    }


def _reward_options(part: Resident, config: VerlConfig) -> Written:
    sections = _reward_sections(config)
    section = sections[-1]
    written: Written = {"model": {section + "enable": True, _reward_path(config): part.model.name}}
    if serving := part.serving:
        if serving.pool_gpus:
            pool = _pool_options(section, serving.pool_gpus)
            written["serving.pool_gpus"] = {section + "enable_resource_pool": True} | pool
        return written | _serving_options(serving, [each + "rollout." for each in sections], config.options)
    overall = {section + "micro_batch_size": None} if config.options.has(section + "micro_batch_size") else {}
    budget = {section + "forward_max_token_len_per_gpu": part.token_budget} if part.token_budget else {}
    return written | {
        "serving": {section + "use_reward_loop": False} if config.release >= (0, 7) else {},
        "micro_batch": {section + "micro_batch_size_per_gpu": part.micro_batch} | overall,
        "token_budget": {section + "use_dynamic_bsz": bool(budget)} | budget,
        "sequence_parallel": {section + ULYSSES: part.sequence_parallel},
        "remove_padding": {section + "model.use_remove_padding": part.remove_padding},
        "max_length": {section + "max_length": part.max_length},
    }


def _teacher_options(job: Job, part: Resident, config: VerlConfig) -> Written:
    assert part.serving, "verl serves every teacher"
    section = f"{_TEACHERS}{part.name or _ONLY_TEACHER}."
    total = sum(
        each.serving.pool_gpus or 0 for each in job.residents or () if each.serving and each.role == "teacher"
    )
    model: Values = {"distillation.enabled": True, section + "model_path": part.model.name}
    written = _serving_options(part.serving, [section + "inference."], config.options)
    if part.name:
        model[section + "key"] = part.name
        replicas = (part.serving.pool_gpus or 0) // part.serving.tensor_parallel
        written["serving.tensor_parallel"][section + "num_replicas"] = replicas
    return written | {"model": model, "serving.pool_gpus": _pool_options("distillation.", total)}


def needs_plus(key: str) -> bool:
    """Whether Hydra lacks one of the keys written here until it is added."""
    added_teacher = key.startswith(_TEACHERS) and not key.startswith(f"{_TEACHERS}{_ONLY_TEACHER}.")
    return added_teacher or key == _REFERENCE
