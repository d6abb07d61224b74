"""The checks of Megatron's options as verl spells them."""

from collections.abc import Iterator

from vrambench.config.settings import Unparsed
from vrambench.frameworks.megatron import LAYOUT, roles, rules_for
from vrambench.frameworks.refusals import Fault, Setup
from vrambench.frameworks.verl.defaults import ACTOR, MEGATRON, MEGATRON_OPTIONS, NEVER, TRANSFORMER

RULES = rules_for("verl")


@RULES.add(
    fix=f"Set {ACTOR}{MEGATRON}use_distributed_optimizer=True.",
    prints="use-precision-aware-optimizer only supported with distributed optimizer",
)
def precision_aware_optimizer(case: Setup) -> Iterator[Fault]:
    for path, dims, _, _ in roles(case):
        if dims.precision_aware and not dims.distributed_optimizer:
            path += "megatron.distributed_optimizer"
            yield Fault(path, "the precision-aware optimizer needs the distributed one", {path: True})


@RULES.add(
    fix="Beside recompute_granularity=full, set recompute_method=uniform and recompute_num_layers=1.",
    prints="when using recompute_granularity: full",
)
def incomplete_recomputation(case: Setup) -> Iterator[Fault]:
    for path, _, _, _ in roles(case):
        section = ("critic." if "critic" in path else ACTOR) + TRANSFORMER + "recompute_"
        needed = {section + "method": "uniform", section + "num_layers": 1}
        unset = {key: value for key, value in needed.items() if not case.options.has(key)}
        if unset and case.word(section + "granularity") == "full":
            yield Fault(section + "method", f"{next(iter(unset))} is not set", settings=unset)


@RULES.add(fix="Remove the option, or use a release of verl that has it.", prints="")
def megatron_option_absent(case: Setup) -> Iterator[Fault]:
    for key, setting in case.options.given.items() if case.whole and case.job.at(LAYOUT) else ():
        option = MEGATRON_OPTIONS.get(key)
        typed = option and isinstance(setting.value, Unparsed) and not setting.prefix
        if option and typed and option.listed < NEVER and case.release >= option.unlisted:
            yield Fault(key, f"{case.options.owner} no longer has {key}")
