"""Megatron's checks of a layout (`parallel_state.py`, `transformer_config.py`), and verl's of its options."""

from collections.abc import Iterator

from vrambench.config.settings import Unparsed
from vrambench.frameworks.refusals import Fault, Rules, Setup
from vrambench.frameworks.verl.defaults import ACTOR, MEGATRON, MEGATRON_OPTIONS, NEVER, TRANSFORMER
from vrambench.memory.levers import trained_parts
from vrambench.memory.trainers.layouts import layout_changes, nearest_layout
from vrambench.spec import ModelShape
from vrambench.spec.parallel import Megatron

RULES = Rules("verl")

_LAYOUT = "trainer.megatron"


def _roles(case: Setup) -> Iterator[tuple[str, Megatron, int, ModelShape]]:
    """Each trained role's path, settings, context parallelism and model."""
    job = case.job
    for _, path, part in trained_parts(job.trainer) if job.trainer else ():
        if part.megatron:
            yield path, part.megatron, part.sequence_parallel, job.at(path + "model") or job.model


def _relaid(case: Setup, reason: str) -> Fault:
    trainer = case.job.trainer
    layout = trainer and nearest_layout(case.job, trainer)
    return Fault(_LAYOUT, reason, layout_changes(case.job, trainer, layout) if trainer and layout else {})


@RULES.add(
    fix="Make tensor x pipeline x context, and expert x expert-tensor x pipeline, divide the GPUs.",
    prints=r"""world_size \(\d+\) is not divisible by (?:\d|expert_tensor)
    n_gpus \(\d+\) must be divisible by model_parallel_size""",
)
def layout_among_gpus(case: Setup) -> Iterator[Fault]:
    gpus = case.job.gpus
    for _, dims, context, _ in _roles(case):
        for name, ways in (
            ("tensor x pipeline x context", dims.tensor * context),
            ("expert x expert-tensor x pipeline", dims.expert * (dims.expert_tensor or dims.tensor)),
        ):
            if gpus % (size := ways * dims.pipeline):
                yield _relaid(case, f"{name} parallelism is {size}, which does not divide {gpus} GPUs")


@RULES.add(
    fix="Choose parallel sizes that divide the model's attention heads, key-value heads and experts.",
    prints=r"""num_(?:attention_heads|query_groups) \(\d+\) must be a multiple
    num_moe_experts must be non none to use expert-parallel
    num_moe_experts \(\d+\) should be divisible by""",
)
def layout_of_model(case: Setup) -> Iterator[Fault]:
    for _, dims, _, shape in _roles(case):
        if shape.heads % dims.tensor or (shape.kv_heads % dims.tensor and dims.tensor % shape.kv_heads):
            heads = f"{shape.heads} attention heads and {shape.kv_heads} key-value heads"
            yield _relaid(case, f"{heads} cannot be split {dims.tensor} ways")
        elif (shape.experts or 1) % dims.expert:
            yield _relaid(case, f"{shape.experts or 'no'} experts cannot be split {dims.expert} ways")


@RULES.add(
    fix="Make the pipeline's stages, times the virtual ones, a divisor of the layers, or set "
    "override_transformer_config.num_layers_in_first_pipeline_stage and num_layers_in_last_pipeline_stage.",
    prints=r"""should be divisible by (?:config.pipeline_model_parallel_size|vp_size)
    must be divisible by virtual pipeline
    number of (?:middle layers|layers at middle stage): \d+ must be divisible by
    account_for_loss_in_pipeline_split\) must be divisible by
    left over layers must be divisible by left over stages
    pipeline-model-parallel size should be greater than 1 with interleaved""",
)
def layers_among_stages(case: Setup) -> Iterator[Fault]:
    for _, dims, _, shape in _roles(case):
        shares = dims.shares(shape.layers)
        if dims.virtual > 1 and dims.pipeline == 1:
            yield _relaid(case, "there are virtual pipeline stages, and no pipeline")
        elif (
            any(share % 1 or share < 0 for share in shares)
            or sum(shares) != shape.layers
            or len(shares) % dims.pipeline
        ):
            chunks = f"{dims.pipeline} pipeline stages" + f" of {dims.virtual} chunks" * (dims.virtual > 1)
            yield _relaid(case, f"{shape.layers} layers do not divide among {chunks} as they are shared out")


@RULES.add(
    fix=f"Set {ACTOR}{MEGATRON}sequence_parallel=True.",
    prints="are enabled without also enabling sequence parallelism",
)
def experts_without_sequence_parallel(case: Setup) -> Iterator[Fault]:
    for path, dims, _, shape in _roles(case):
        if shape.experts and dims.tensor > 1 and not dims.split_sequence:
            path += "megatron.split_sequence"
            yield Fault(path, "experts under tensor parallelism need sequence parallelism", {path: True})


@RULES.add(
    fix=f"Set {ACTOR}{MEGATRON}use_distributed_optimizer=True.",
    prints="use-precision-aware-optimizer only supported with distributed optimizer",
)
def precision_aware_optimizer(case: Setup) -> Iterator[Fault]:
    for path, dims, _, _ in _roles(case):
        if dims.precision_aware and not dims.distributed_optimizer:
            path += "megatron.distributed_optimizer"
            yield Fault(path, "the precision-aware optimizer needs the distributed one", {path: True})


@RULES.add(
    fix="Beside recompute_granularity=full, set recompute_method=uniform and recompute_num_layers=1.",
    prints="when using recompute_granularity: full",
)
def incomplete_recomputation(case: Setup) -> Iterator[Fault]:
    for path, _, _, _ in _roles(case):
        section = ("critic." if "critic" in path else ACTOR) + TRANSFORMER + "recompute_"
        needed = {section + "method": "uniform", section + "num_layers": 1}
        unset = {key: value for key, value in needed.items() if not case.options.has(key)}
        if unset and case.word(section + "granularity") == "full":
            yield Fault(section + "method", f"{next(iter(unset))} is not set", settings=unset)


@RULES.add(fix="Remove the option, or use a release of verl that has it.", prints="")
def megatron_option_absent(case: Setup) -> Iterator[Fault]:
    for key, setting in case.options.given.items() if case.whole and case.job.at(_LAYOUT) else ():
        option = MEGATRON_OPTIONS.get(key)
        typed = option and isinstance(setting.value, Unparsed) and not setting.prefix
        if option and typed and option.listed < NEVER and case.release >= option.unlisted:
            yield Fault(key, f"{case.options.owner} no longer has {key}")
