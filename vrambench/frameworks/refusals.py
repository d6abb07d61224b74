"""Settings at which a framework or its engine stops, whatever the memory: rules, and those a job breaks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from vrambench.catalog.versions import Release, release_of
from vrambench.config.options import Config, Options
from vrambench.config.settings import Source
from vrambench.config.values import flag, word
from vrambench.frameworks.base import Framework, framework_named
from vrambench.frameworks.fields import explicit
from vrambench.memory.engines import ENGINES
from vrambench.spec import Job, Versions
from vrambench.spec.reading import REFUSED


class EngineUse(NamedTuple):
    """How a framework drives its engine, as far as the engine's checks depend on it."""

    sleep_pool: bool  # it turns on the engine's sleep mode, even if it never sleeps
    serves: bool = False  # as a server, and not inside its workers
    checks_context: bool = False  # against the model's positions itself, with no way round
    bounds_prompts: bool = True  # prompts are known to reach their cap, and the context is passed on
    passes_limits: bool = True  # both of sequences and of batched tokens
    passes_rank: bool = False  # an adapter's rank, unrounded
    passes_dtype: bool = False
    unchunked_tokens: str = ""  # the option of the batched tokens, where it turns chunked prefill off


@dataclass(frozen=True, slots=True, eq=False)
class Setup:
    """What the rules look at. For a job that came without settings, `options` is empty."""

    job: Job  # explicit: no field stands for another
    release: Release  # of the framework
    engine_release: Release
    options: Options
    use: EngineUse | None
    whole: bool = False  # a launch as it will be made, so what it leaves out is unset; else a sketch

    def is_on(self, key: str, otherwise: bool = False) -> bool:
        return self.options.value(key, flag, otherwise)

    def word(self, key: str, otherwise: str = "") -> str:
        return self.options.value(key, word, otherwise)

    @property
    def engine_runs(self) -> bool:
        """Whether the job's own engine starts on its GPUs, and so makes its checks."""
        return self.use is not None


@dataclass(frozen=True, slots=True)
class Fault:
    """One place at which a job breaks a rule. With neither `changes` nor `settings`, no override helps."""

    subject: str  # the field or option at fault; only its first fault is reported
    reason: str
    changes: dict[str, Any] = field(default_factory=dict)  # as for `Job.changed`
    settings: dict[str, Any] = field(default_factory=dict)  # by option, where the job stays as it is
    changes_training: bool = False


Finder = Callable[[Setup], Iterable[Fault]]


@dataclass(frozen=True, slots=True)
class Rule:
    """It holds from `since` up to, and without, `before`."""

    name: str
    library: str
    since: Release
    before: Release | None
    fix: str  # `{name}` stands for an option that the frameworks call differently
    prints: str  # regular expressions over lower-case text, one a line
    find: Finder

    def holds_in(self, release: Release) -> bool:
        return self.since <= release and (self.before is None or release < self.before)


@dataclass(frozen=True, slots=True)
class Rules:
    """One library's rules, in the order in which they are reported and cleared."""

    library: str
    listed: list[Rule] = field(default_factory=list)

    def add(
        self, since: Release = (), before: Release | None = None, *, fix: str, prints: str
    ) -> Callable[[Finder], None]:
        """A decorator for a rule's condition. The function's name is the rule's, and a diagnosis's `kind`."""
        phrases = "\n".join(line.strip() for line in prints.splitlines())
        return lambda find: self.listed.append(
            Rule(find.__name__, self.library, since, before, fix, phrases, find)
        )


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
        framework, name = framework_named(self.framework), self.rule.library
        library, fix = ENGINES[name] if name != framework.name else framework, framework.fix_of(self.rule)
        return f"{library.title} itself would stop, whatever the memory: {self.fault.reason}. {fix}"


def find_refusals(job: Job, config: Config | None = None, source: Source | None = None) -> list[Refusal]:
    """The rules that a job breaks. Without the settings it was read from, those that its fields decide."""
    framework, engine = framework_named(job.framework), job.rollout.engine
    rules, bare, engine_release = _stack(framework, engine, job.versions)
    config = config or bare
    complete = source and source.command and not (source.unmodelled or source.ran)
    whole = bool(source and complete and framework.is_whole_launch(source))
    use = framework.engine_use(job, config.options, bare.release) if job.rollout.colocated else None
    case = Setup(explicit(job), bare.release, engine_release, config.options, use, whole)
    found: dict[str, Refusal] = {}
    for rule in rules:
        for fault in rule.find(case) if use or rule.library != engine else ():
            found.setdefault(fault.subject, Refusal(rule, fault, framework.name))
    outlived = source.outlived if source else ()
    return [refusal for refusal in found.values() if not outlived or refusal.sentence not in outlived]


def refusals_of(job: Job, config: Config | None = None, source: Source | None = None) -> dict[str, str]:
    """The same as entries of `Reading.assumed`, from which `Reading.refusals` takes them."""
    return {refusal.key: refusal.sentence for refusal in find_refusals(job, config, source)}


@lru_cache(maxsize=256)
def _stack(framework: Framework[Any], engine: str, versions: Versions) -> tuple[list[Rule], Config, Release]:
    """The rules that hold, the framework's release with no options, and the engine's release."""
    version = versions.of(framework.name) or framework.current
    own, engines = (
        release_of(version),
        release_of(versions.of(engine) or framework.asks_for(version).get(engine)),
    )
    releases = {framework.name: own, engine: engines}
    rules = [
        rule for rule in framework.rules if rule.library in releases and rule.holds_in(releases[rule.library])
    ]
    return rules, Config(Options({}, {}, ""), own), engines


def largest_divisor(number: int, at_most: int) -> int:
    """The largest size up to a limit that divides a number."""
    return next(size for size in range(max(1, min(number, at_most, 1 << 16)), 0, -1) if number % size == 0)


def nearest_multiple(unit: int, near: int) -> int:
    """The positive multiple of a unit that is nearest to a number."""
    return max(1, (near + unit // 2) // unit) * unit
