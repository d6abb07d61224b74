"""What every framework answers, and how the one that a file belongs to is found."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from vrambench.catalog.versions import Release, release_of
from vrambench.config.hydra_syntax import format_value
from vrambench.config.options import Config, Options
from vrambench.config.settings import ShippedFiles, Source, flatten, merged, setting_from
from vrambench.errors import InputError
from vrambench.frameworks.inputs import Inputs
from vrambench.frameworks.unsupported import UNKNOWN
from vrambench.memory.behaviour import FRAMEWORKS, UNMEASURED, Behaviour, ExtrapolationError
from vrambench.spec import Job, ModelShape, Reading, Versions

if TYPE_CHECKING:
    from vrambench.config.python import Program
    from vrambench.frameworks.refusals import EngineUse, Rule
    from vrambench.shell import Command

C = TypeVar("C", bound=Config)
Values = dict[str, Any]  # by option
Written = dict[str, Values]  # by the path of a job's field

DEFAULT = "verl"  # where nothing tells
# Words for which a framework is asked first, which saves importing the others. None needs a row here.
_HINTS: dict[str, tuple[str, ...]] = {"verl": ("verl", "actor_rollout_ref", "overrides:")}
_HINTS["unsloth"] = ("FastLanguageModel", "FastModel", "FastVisionModel", "FastTextModel")  # before TRL
_HINTS["trl"] = ("trl", "GRPOConfig")
_HINTS["easyr1"] = ("worker.actor", "verl.trainer.main ", "(Runner pid=")
_HINTS["swift"] = ("swift", "rlhf_type")
_HINTS |= {"openrlhf": ("openrlhf",), "slime": ("--hf-checkpoint",)}


class Match(IntEnum):
    """How well a source fits a framework. The best match wins, and `SURE` ends the search."""

    NO = 0
    POSSIBLE = 1
    LIKELY = 2
    SURE = 3


class Framework(ABC, Generic[C]):
    """A trainer's options, read into a job and written back. `C` is its view of one set of options.

    The defaults are those of a framework that takes `key=value` arguments and refuses nothing.
    """

    name: str  # as in `FRAMEWORKS`, `Job.framework` and `--framework`
    title: str
    current: str  # its newest release
    extrapolation_error: ExtrapolationError | None = UNMEASURED  # None: the constants were made for it
    defaults: Mapping[str, Any] = {}
    engine_versions: Mapping[str, Mapping[Release, str]] = {}  # what its releases ask for, newest first
    derived: tuple[str, ...] = ()  # fields that follow from others and have no option of their own
    rules: Sequence["Rule"] = ()  # the settings at which it or its engine stops, in the order to clear them
    shipped_files: ShippedFiles | None = None  # for Hydra's defaults lists
    option_names: Mapping[str, str] = {}  # for the `{names}` in fixes and in `logs.remedies`
    command_mark = ""  # a regular expression that finds its command among other text
    log_mark = ""  # one that finds its frames or settings in a log
    config_files: tuple[str, ...] = ()  # in its package, with every option; the first that exists counts
    progress_bar = ""  # `titled` or `untitled`, as in `logs.progress`
    processes_per_gpu = 1  # at most
    built_on = ""  # the framework whose frames and names its logs hold too
    base_versions: Mapping[Release, str] = {}  # of that one, as `engine_versions`, if the job depends on it
    package = ""  # the folder of its source, and
    distribution = ""  # what pip calls it, where those are not `name`
    removed_options: Mapping[str, str] = {}  # the last release that has each, which dates a file that uses it

    @abstractmethod
    def detect(self, source: Source) -> Match:
        """Whether a file's settings are its own; or, where the source has a command, whether that is."""

    @abstractmethod
    def read(self, inputs: Inputs) -> tuple[Job, C]:
        """The job, and the options with their record of how it was read."""

    @abstractmethod
    def options_for(self, job: Job, config: C) -> Written:
        """For each field of the job, the options that set it."""

    @abstractmethod
    def behaviour(self, versions: Versions) -> Behaviour:
        """What it does with memory."""

    def read_text(self, text: str, name: str) -> Source | None:
        """The settings in a form of its own, such as what it prints in a log."""
        return None

    def read_python(self, program: "Program", file: Source) -> Source | None:
        """The settings in the calls that a script or notebook makes; None if it builds no trainer of its."""
        return None

    def version_of(self, keys: Collection[str]) -> str | None:
        """The release that the keys of a whole configuration belong to, where they tell."""
        return None

    def read_command(self, source: Source) -> Source:
        """The source with the settings that its command's arguments give."""
        settings, notes, unmodelled = [], [], []
        for word in source.arguments:
            cause = word.unknown[0] if word.unknown else None
            place = f"{source.name}, line {word.line}"
            setting = setting_from(word.text, place, cause.describe() if cause else "")
            if setting and ".." not in setting.key and not setting.key.endswith("."):
                settings.append(setting)
            elif cause and cause.kind.name == "UNSET" and not word.text:
                notes.append(f"{cause.source} on line {word.line} is taken as empty.")
            elif cause and (not word.text or "=" in word.text) and not word.text.startswith("-"):
                why = f"An argument on line {word.line} is ignored: it depends on {cause.describe()}."
                unmodelled.append(f"arguments=unknown: {why}")
        return source.extended(settings, notes, unmodelled)

    def read_companions(self, source: Source, commands: Sequence["Command"]) -> Source:
        """The source with what the script's other commands add to the job, such as a server."""
        return source

    def configure(self, source: Source, version: str | None) -> C:
        """A source's settings over the defaults of a version."""
        options = Options(merged(source.settings), self.defaults, f"{self.title} {version}")
        options.environment = source.environment
        return Config(options, release_of(version))  # type: ignore[return-value]

    def note_unsupported(self, job: Job, config: C, ran: bool) -> None:
        """Record the options that `read` has no field for. `ran`: it accepted them, so none is misspelt.

        A framework that does not know which of them bear on memory has to list them all.
        """
        for key in config.options.given:
            if key not in config.options.defaults and key != config.model_key:
                config.options.leave_out(key, UNKNOWN)

    def format_override(self, key: str, value: Any, config: C) -> str | None:
        """One override; None if the release has no such option."""
        return f"{key}={format_value(value)}"

    def as_argument(self, override: str) -> str:
        """An override as it is appended to the framework's own command."""
        return override

    def model_in(self, config: C) -> tuple[ModelShape, tuple[str, ...]] | None:
        """The model and notes on it, where options give its dimensions."""
        return None

    def overrides(self, reading: Reading, changes: dict[str, Any]) -> list[str] | None:
        """What to append to the reading's input for these changes; None if it cannot run that job."""
        from vrambench.frameworks.overrides import search_overrides

        return search_overrides(reading, changes)

    def values_of(self, job: Job) -> Values:
        """The options of a whole job."""
        config = self.configure(Source(), job.versions.of(self.name))
        parts = self.options_for(job, config).values()
        return {config.model_key: job.model.name} | {key: part[key] for part in parts for key in part}

    def settings_of(self, job: Job, place: str) -> Source:
        """A job that vrambench already holds, as settings, so that overrides apply to it."""
        return Source(self.name, tuple(flatten(self.values_of(job), place)), stored=job)

    def asks_for(self, version: str) -> dict[str, str]:
        """By name, the version of each engine that installing a release brings."""
        return {
            engine: next(asked for since, asked in rows.items() if release_of(version) >= since)
            for engine, rows in self.engine_versions.items()
        }

    def release_for(self, base_version: str) -> str | None:
        """Its release for a version of what it is built on, if the current one no longer takes that."""
        return None

    def engine_in(self, config: C) -> str | None:
        """Which of `engine_versions` the options choose; None for the first."""
        return None

    def engine_use(self, job: Job, options: Options, release: Release) -> "EngineUse | None":
        """How it drives its engine; None if the engine's rules do not apply."""
        return None

    def fork_of(self, source: Source) -> tuple[str, str] | None:
        """The fork whose own options a source has, and the release that it was made from."""
        return None

    def is_whole_launch(self, source: Source) -> bool:
        """Whether a command starts its own trainer, so that what the command leaves out is unset."""
        return False

    def fix_of(self, rule: "Rule") -> str:
        """A rule's fix, in its own option names."""
        return re.sub(r"\{(\w+)\}", lambda name: self.option_names.get(name[1], name[1]), rule.fix)


def framework_named(name: str) -> Framework[Any]:
    """Raises `InputError` for a name that is not registered."""
    framework = FRAMEWORKS[name]
    if not isinstance(framework, Framework):
        raise InputError(f"the framework {name!r} is registered, but is no subclass of Framework.")
    return framework


def hinted(text: str) -> list[str]:
    """The frameworks that a text mentions."""
    return [name for name, words in _HINTS.items() if any(word in text for word in words)]


def frameworks(*first: str) -> Iterator[Framework[Any]]:
    """All of them, each imported when its turn comes."""
    yield from map(framework_named, dict.fromkeys((*first, DEFAULT)))
    yield from (framework_named(name) for name in FRAMEWORKS.names() if name not in (*first, DEFAULT))


def detect(source: Source, named: str | None = None) -> str | None:
    """The framework that fits best. One that the user `named` need only fit at all."""
    if named and framework_named(named).detect(source):
        return named
    found, best = None, Match.NO
    for framework in frameworks(*hinted(source.entry)):
        if (match := framework.detect(source)) > best:
            found, best = framework.name, match
        if match is Match.SURE:
            break
    return found
