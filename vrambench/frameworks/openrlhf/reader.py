"""From OpenRLHF's flags to a job."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from vrambench.catalog.versions import release_of
from vrambench.config.values import count, dtype, flag, number, optional, whole, word
from vrambench.frameworks.fields import length_cap, lora_targets, model_at, nodes_for
from vrambench.frameworks.flagged import asked_cluster, under_overrides
from vrambench.frameworks.inputs import Inputs
from vrambench.frameworks.openrlhf.config import ROLE_SECTIONS, OpenRlhfConfig, config_of, has_flag
from vrambench.frameworks.vllm import with_engine_choice
from vrambench.spec import Critic, Job, Lengths, ModelShape, Rollout, Schedule, Trainer
from vrambench.spec.job import Dtype, Resident, RolePool

T = TypeVar("T")

ALGORITHMS = {"gae": "ppo", "group_norm": "grpo"}
_USUAL_PROMPT = 1024  # the cap that it had while it had one
_ACTOR = "actor.num_nodes", "actor.num_gpus_per_node"


def _take(config: OpenRlhfConfig, path: str, name: str, convert: Callable[[Any], T]) -> T:
    return config.options.take(path, config.key(name), convert)


def _is_on(config: OpenRlhfConfig, name: str) -> bool:
    return config.options.get(config.key(name), flag)


def _has(config: OpenRlhfConfig, name: str) -> bool:
    return config.options.has(config.key(name))


def read(inputs: Inputs) -> tuple[Job, OpenRlhfConfig]:
    """The job's own GPUs are the actor's."""
    config = config_of(inputs.settings, inputs.versions.of("openrlhf"))
    if asked := asked_cluster(inputs, config.options, *map(config.key, _ACTOR)):
        source = under_overrides(inputs, cluster_options(config, *asked))
        config = config_of(source, inputs.versions.of("openrlhf"))
    nodes, per_node = _take(config, "nodes", _ACTOR[0], count), _take(config, "gpus", _ACTOR[1], count)
    lengths = _lengths(config, inputs)
    rollout = _rollout(config, inputs, lengths)
    if inputs.generation_only or (inputs.source.stored and not inputs.source.stored.trainer):
        gpus = rollout.pool_gpus or nodes * per_node
        rollout = replace(rollout, colocated=True, pool_gpus=None, requests=None, overlapped=False)
        return inputs.job(gpus, nodes_for(gpus, per_node), lengths=lengths, rollout=rollout), config
    steps = config.options.peek(config.key("eval.steps"), whole, -1)
    reward = _model(config, inputs, "reward", "residents.0.model") if scores_with_model(config) else None
    placement: Any = "host" if _take(config, "residents.0.placement", "reward.offload", flag) else "sharded"
    job = inputs.job(
        nodes * per_node,
        nodes,
        lengths=lengths,
        rollout=rollout,
        trainer=_trainer(config, inputs, rollout.samples, reward),
        schedule=Schedule(validation=steps > 0 and _has(config, "eval.dataset"), checkpoint=True),
        residents=(Resident("reward", reward, placement=placement),) if reward else None,
    )
    if not rollout.colocated or job.at("trainer.apart"):
        config.options.assumed["gpus"] = (
            f"The job's {job.gpus} GPU(s), and those of --gpus, are the actor's. The other pools have more "
            "of the same kind."
        )
    return with_engine_choice(job, inputs.source.environment, inputs.source.stored), config


def cluster_options(config: OpenRlhfConfig, nodes: int, per_node: int, ways: int = 0) -> dict[str, int]:
    """The actor's GPUs, and those of whatever has to have the same. `ways`: of the engines, if it changes."""
    values: dict[str, int] = {}
    for role in _groups(config)[0]:
        section = ROLE_SECTIONS[role]
        values |= {f"{section}.num_nodes": nodes, f"{section}.num_gpus_per_node": per_node}
    if _shares_with_engines(config):
        ways = ways or config.options.get(config.key("vllm.tensor_parallel_size"), count)
        values["vllm.num_engines"] = max(1, nodes * per_node // ways)
    return {config.key(name): value for name, value in values.items()}


def scores_with_model(config: OpenRlhfConfig) -> bool:
    """A reward's address, its Python file or an agent takes the place of the model."""
    elsewhere = _has(config, "reward.remote_url") or _has(config, "train.agent_func_path")
    return not elsewhere and _has(config, "reward.model_name_or_path")


def _shares_with_engines(config: OpenRlhfConfig) -> bool:
    return _is_on(config, "train.colocate_all") and not _is_on(config, "train.async_enable")


def _groups(config: OpenRlhfConfig) -> list[tuple[str, ...]]:
    """The roles of each placement group, the actor's first."""
    options, everything = config.options, _is_on(config, "train.colocate_all")
    critic = options.get(config.key("algo.advantage.estimator"), word) == "gae"
    paired = critic and _is_on(config, "train.colocate_critic_reward")
    groups = {"actor": ["actor"]}
    if options.get(config.key("algo.kl.init_coef"), number) > 0:
        beside = everything or _is_on(config, "train.colocate_actor_ref")
        groups.setdefault("actor" if beside else "reference", []).append("reference")
    for role in ("critic",) * critic + ("reward",) * scores_with_model(config):
        groups.setdefault("critic" if paired else "actor" if everything else role, []).append(role)
    return [tuple(roles) for roles in groups.values()]


def _pools(config: OpenRlhfConfig) -> Iterator[RolePool]:
    """A role that joins a larger group takes its first GPUs alone."""
    options = config.options
    for roles in _groups(config):
        keys = [
            [config.key(f"{ROLE_SECTIONS[role]}.{name}") for name in ("num_nodes", "num_gpus_per_node")]
            for role in roles
        ]
        sizes = [[options.get(key, count) for key in pair] for pair in keys]
        nodes, per_node = sizes[0]
        for role, pair, size in zip(roles, keys, sizes, strict=True):
            if size != sizes[0]:
                what = f"the {role} is counted on the {nodes} x {per_node} GPUs of the {roles[0]}."
                options.leave_out(pair[size[0] == nodes], what)
        if roles[0] != "actor":
            yield RolePool(roles, nodes * per_node, nodes)


def _model(config: OpenRlhfConfig, inputs: Inputs, role: str, path: str) -> ModelShape:
    """One that is named as the actor is stays the actor's, whatever `--model` says."""
    options, key = config.options, config.key(f"{role}.model_name_or_path")
    options.spelling[path], actor = key, options.given.get(config.model_key)
    if (stored := inputs.source.stored) and not options.overridden(key):
        return stored.at(path) or stored.model
    if actor and (actor.value, actor.unknown) == (options.given[key].value, options.given[key].unknown):
        return inputs.model
    model, notes = model_at(options, key, f"give {key}=MODEL")
    if notes:
        options.assumed[path] = " ".join(notes)
    return model


def _lengths(config: OpenRlhfConfig, inputs: Inputs) -> Lengths:
    options, workload = config.options, inputs.workload
    name = workload.name if workload else None
    if has_flag("prompt_max_len", config.release) or options.has("generate_max_len"):
        prompt = length_cap(options, "lengths.max_prompt", "prompt_max_len", workload)
        return Lengths(
            prompt, length_cap(options, "lengths.max_response", "generate_max_len", workload), name
        )
    total_key, response_key = config.key("data.max_len"), config.key("rollout.max_new_tokens")
    if workload and not options.has(total_key):
        options.assumed["lengths.max_prompt"] = f"The caps are those of the {name} workload."
        return Lengths(workload.max_prompt, options.value(response_key, count, workload.max_response), name)
    total = options.take("lengths.max_prompt", total_key, count)
    options.spelling["lengths.max_response"] = response_key
    response = options.get(response_key, optional(count))
    if response is None:
        response = total - min(workload.max_prompt if workload else _USUAL_PROMPT, total // 2)
        options.assumed["lengths.max_response"] = (
            f"A prompt and its response share {total:,} tokens, of which the response is taken to have "
            f"{response:,}; {response_key} moves that line."
        )
    elif response >= total:
        raise options.error(response_key, f"is {response}, which leaves no prompt in {total_key}={total}.")
    return Lengths(max(1, total - response), response, name)


def _rollout(config: OpenRlhfConfig, inputs: Inputs, lengths: Lengths) -> Rollout:
    options, shares = config.options, _shares_with_engines(config)
    samples = _take(config, "rollout.samples", "rollout.n_samples_per_prompt", count)
    temperature = _take(config, "rollout.temperature", "rollout.temperature", number)
    engines = _take(config, "rollout.pool_gpus", "vllm.num_engines", optional(whole)) or 0
    if engines < 1:
        return Rollout(colocated=False, samples=samples, temperature=temperature, sleep=False, bucket_mib=1)
    ways = _take(config, "rollout.tensor_parallel", "vllm.tensor_parallel_size", count)
    context, key = lengths.max_prompt + lengths.max_response, config.key("data.max_len")
    context = options.take("rollout.max_model_len", key, count) if options.has(key) else context
    prompts = options.get(config.key("rollout.batch_size"), count)
    prompts = options.value(config.key("rollout.vllm_generate_batch_size"), count, prompts)
    sequences, tokens = _engine_limits(config, inputs)
    images = options.get(config.key("data.max_images_per_prompt"), whole)
    return Rollout(
        colocated=shares,
        samples=samples,
        utilization=_take(config, "rollout.utilization", "vllm.gpu_memory_utilization", number),
        tensor_parallel=ways,
        max_model_len=context,
        max_num_seqs=sequences,
        max_batched_tokens=tokens,
        enforce_eager=_take(config, "rollout.enforce_eager", "vllm.enforce_eager", flag),
        sleep=_take(config, "rollout.sleep", "vllm.enable_sleep", flag) and shares,
        load_format="auto",
        bucket_mib=1,  # one tensor at a time
        temperature=temperature,
        image_limit=images if images > 0 else None,
        pool_gpus=None if shares else engines * ways,
        multi_turn=_has(config, "train.agent_func_path"),
        prefix_caching=_is_on(config, "vllm.enable_prefix_caching") or not inputs.model.recurrent_layers,
        overlapped=_is_on(config, "train.async_enable"),
        requests=-(-prompts * samples // engines),
    )


def _engine_limits(config: OpenRlhfConfig, inputs: Inputs) -> tuple[int, int]:
    """It passes neither limit, so vLLM's `arg_utils.py` chooses the sequences and the batched tokens.

    `AsyncLLMEngine`, which serves agents and from 0.9.1 everything, is in no row of vLLM's table.
    """
    vllm, device = release_of(inputs.versions.vllm), inputs.device
    large = device.usable_mib >= 70 << 10 and (vllm < (0, 9, 1) or "A100" not in device.name)
    if config.release >= (0, 9, 1) or _has(config, "train.agent_func_path"):
        return (128 if vllm >= (0, 9, 1) else 1024 if large else 256), 2048
    return (1024, 16384) if large else (256, 8192)


def _trainer(config: OpenRlhfConfig, inputs: Inputs, samples: int, reward: ModelShape | None) -> Trainer:
    options = config.options
    stage = _take(config, "trainer.strategy", "ds.zero_stage", whole)
    if stage not in range(4):
        raise options.error(config.key("ds.zero_stage"), f"is {stage}, but must be 0, 1, 2 or 3.")
    estimator = _take(config, "trainer.algorithm", "algo.advantage.estimator", word)
    prompts = _take(config, "trainer.batch_size", "rollout.batch_size", count)
    mini_batch = -(-_take(config, "trainer.mini_batch_size", "train.batch_size", count) // samples)
    ring = _take(config, "trainer.sequence_parallel", "ds.ring_attn_size", count)
    budget = forward_budget = None
    if _is_on(config, "train.dynamic_batch_enable"):
        budget = _take(config, "trainer.token_budget", "train.max_tokens_per_gpu", count)
        path = "trainer.logprob_token_budget"
        forward_budget = _take(config, path, "rollout.max_tokens_per_gpu", optional(count))
    packs = _take(config, "trainer.remove_padding", "ds.packing_samples", flag) or ring > 1 or bool(budget)
    rank = _take(config, "trainer.lora_rank", "ds.lora.rank", whole)
    targets = config.key("ds.lora.target_modules")
    reference = _take(config, "trainer.reference", "algo.kl.init_coef", number) > 0
    critic, epochs = None, options.value(config.key("train.max_epochs"), count, 1)
    if estimator == "gae":
        named = _has(config, "critic.model_name_or_path")
        model = _model(config, inputs, "critic", "trainer.critic.model") if named else reward
        same = model is None or replace(model, name=inputs.model.name) == inputs.model
        critic = Critic(None if same else model, like_actor=True)
    return Trainer(
        algorithm=ALGORITHMS.get(estimator, estimator),
        batch_size=prompts,
        mini_batch_size=mini_batch if mini_batch < prompts else None,
        micro_batch=1 if budget else _take(config, "trainer.micro_batch", "train.micro_batch_size", count),
        token_budget=budget,
        logprob_micro_batch=None
        if budget
        else _take(config, "trainer.logprob_micro_batch", "rollout.micro_batch_size", count),
        logprob_token_budget=forward_budget,
        reference=reference,
        reference_param_offload=_take(config, "trainer.reference_param_offload", "ref.offload", flag)
        and reference,
        lora_rank=rank,
        lora_targets=lora_targets(options, targets, inputs.model) if rank else None,
        strategy=f"zero{stage or 1}",
        shard_group_size=None if stage else 1,  # stage 0 is stage 1 with nothing sharded
        sequence_parallel=ring,
        master_dtype=_dtype(config),
        compute_dtype=_dtype(config),
        optimizer_offload=_take(config, "trainer.optimizer_offload", "ds.adam_offload", flag),
        gradient_checkpointing=_take(
            config, "trainer.gradient_checkpointing", "actor.gradient_checkpointing_enable", flag
        ),
        remove_padding=packs,
        entropy_in_update=bool(
            _take(config, "trainer.entropy_in_update", "actor.entropy_coef", optional(number))
        ),
        critic=critic,
        frozen_tower=_take(config, "trainer.frozen_tower", "actor.freeze_visual_encoder", flag),
        sleeps=_take(config, "trainer.sleeps", "ds.enable_sleep", flag),
        epochs=epochs if epochs > 1 else None,
        apart=tuple(_pools(config)) or None,
    )


def _dtype(config: OpenRlhfConfig) -> Dtype:
    """Without `--bf16`, DeepSpeed trained in fp32."""
    if has_flag("bf16", config.release):
        return "bf16" if _take(config, "trainer.compute_dtype", "bf16", flag) else "fp32"
    return _take(config, "trainer.compute_dtype", "ds.param_dtype", dtype)
