"""All rules of a framework, and those that a job breaks."""

from dataclasses import dataclass
from functools import cache

from vrambench.catalog.versions import CURRENT, TITLES, Release, release_of, vllm_asked_by
from vrambench.config.options import Options
from vrambench.config.settings import Source
from vrambench.frameworks.fields import explicit
from vrambench.frameworks.refusals import vllm
from vrambench.frameworks.refusals.rule import Case, Fault, Rule
from vrambench.spec import Job
from vrambench.spec.reading import REFUSED

_NO_OPTIONS = Options({}, {}, "")
_ROLLOUT = "actor_rollout_ref.rollout."
# In a fix that both frameworks share: verl's name for an option, and TRL's.
_NAMES = {
    "max_model_len": (_ROLLOUT + "max_model_len", "vllm_max_model_length"),
    "batched_tokens": (_ROLLOUT + "max_num_batched_tokens", "vLLM's max_num_batched_tokens"),
    "sequences": (_ROLLOUT + "max_num_seqs", "steps_per_generation"),
    "tensor_parallel": (_ROLLOUT + "tensor_model_parallel_size", "vllm_tensor_parallel_size"),
    "lora_rank": ("actor_rollout_ref.model.lora_rank", "lora_r"),
    "dtype": (_ROLLOUT + "dtype", "dtype"),
}


@dataclass(frozen=True, slots=True)
class Refusal:
    """A rule that a job breaks, and where."""

    rule: Rule
    fault: Fault
    framework: str

    @property
    def key(self) -> str:
        """Its place in `Reading.assumed`."""
        return REFUSED + self.fault.subject

    @property
    def sentence(self) -> str:
        """What stops, why, and what to do."""
        library, fix = TITLES[self.rule.library], fix_of(self.rule, self.framework)
        return f"{library} itself would stop, whatever the memory: {self.fault.reason}. {fix}"


@cache
def rules_of(framework: str) -> tuple[Rule, ...]:
    """The rules of a framework and its engine. The other framework is not imported."""
    if framework == "trl":
        from vrambench.frameworks.refusals import trl

        return (*trl.RULES.listed, *vllm.RULES.listed)
    from vrambench.frameworks.refusals import verl_batches, verl_workers

    return (*verl_batches.RULES.listed, *verl_workers.RULES.listed, *vllm.RULES.listed)


def fix_of(rule: Rule, framework: str) -> str:
    """A rule's fix, in a framework's own option names."""
    return rule.fix.format_map({name: keys[framework == "trl"] for name, keys in _NAMES.items()})


def find_refusals(job: Job, options: Options | None = None, source: Source | None = None) -> list[Refusal]:
    """The rules that a job breaks. Without the settings it was read from, those that its fields decide."""
    framework = job.framework
    rules, release, engine = _stack(framework, getattr(job.versions, framework), job.versions.vllm)
    case = Case(explicit(job), release, engine, options or _NO_OPTIONS, bool(source and _is_whole(source)))
    runs_vllm = case.runs_vllm
    found: dict[str, Refusal] = {}
    for rule in rules:
        for fault in rule.find(case) if rule.find and (runs_vllm or rule.library != "vllm") else ():
            found.setdefault(fault.subject, Refusal(rule, fault, framework))
    return list(found.values())


def refusals_of(job: Job, options: Options | None = None, source: Source | None = None) -> dict[str, str]:
    """The same as entries of `Reading.assumed`, from which `Reading.refusals` takes them."""
    return {refusal.key: refusal.sentence for refusal in find_refusals(job, options, source)}


@cache
def _stack(framework: str, version: str | None, engine: str | None) -> tuple[list[Rule], Release, Release]:
    version = version or CURRENT[framework]
    releases = {
        framework: release_of(version),
        "vllm": release_of(engine or vllm_asked_by(framework, version)),
    }
    rules = [rule for rule in rules_of(framework) if rule.holds_in(releases[rule.library])]
    return rules, releases[framework], releases["vllm"]


def _is_whole(source: Source) -> bool:
    """A command that starts the framework's own trainer, with no file behind it that was not read."""
    if source.command is None or source.unmodelled or source.ran:
        return False
    words = source.command.words
    if source.framework == "trl":
        return source.entry.endswith(("trl grpo", "trl.scripts.grpo"))
    hidden = any(
        word.text.startswith(("--config", "-c")) or (word.unknown and "=" not in word.text) for word in words
    )
    return source.entry.replace("/", ".").removesuffix(".py").endswith("verl.trainer.main_ppo") and not hidden
