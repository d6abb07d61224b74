"""Where modules and names went, so that programs and pickles that say the old place keep working.

An old module is the new module itself under a second name. Nothing is imported until it is asked for.
"""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# `module` or `module:Name`, under `vrambench.`. A package takes its modules along, and moves chain.
MOVED = {
    "advice.options:Asker": "advice.options:PlanContext",
    "advice.pressure": "advice.search",
    "advice.search:Gauge": "advice.search:Overshoot",
    "advice.search:Search": "advice.search:LeverSearch",
    "advice.tuning": "tuning",
    "api.load_dataset": "api.evaluate",
    "api.plan": "api.question",
    "api.predict": "api.question",
    "bench.figures": "bench.suite",
    "bench.importing:Imported": "bench.importing:ImportedRelease",
    "bench.inputs": "bench.benchmark",
    "bench.matching": "bench.tracks",
    "bench.plugins": "bench.rules",
    "bench.replay.cases:Candidate": "bench.replay.cases:ReplayCandidate",
    "bench.replay.cases:Case": "bench.replay.cases:ReplayCase",
    "bench.replay.cases:Option": "bench.replay.cases:CandidateView",
    "bench.replay.charging": "bench.replay.rules",
    "bench.replay.policies:Sources": "bench.replay.policies:SourceRuns",
    "bench.replay.rules:Rule": "bench.replay.rules:Policy",
    "bench.replay.stored": "bench.replay.curves",
    "bench.rules.proxies": "bench.rules.learned",
    "bench.rules.timeline:Timeline": "bench.rules.timeline:TimelineRule",
    "bench.tasks:Question": "bench.tasks:QueryIds",
    "catalog.behaviour:release_of": "catalog.versions:release_of",
    "catalog.families": "spec.families",
    "catalog.versions:resolve_versions": "frameworks.request:resolve_versions",
    "cli.bench_options": "cli.benchmark",
    "config.documents:nearby_file": "files.locations:nearby_file",
    "config.spelling": "frameworks.unsupported",
    "dataset.manifest": "dataset.stored",
    "dataset.margin": "dataset.model",
    "dataset.summary": "dataset.model",
    "fitting.design": "fitting.equations",
    "fitting.equations:Setting": "fitting.equations:Repeats",
    "fitting.shipping": "fitting.fit",
    "frameworks.dialects": "frameworks.base",
    "frameworks.documents": "config.documents",
    "frameworks.hydra_syntax": "config.hydra_syntax",
    "frameworks.launch": "frameworks.launching.user_command",
    "frameworks.launching.user_command:Launch": "frameworks.launching.user_command:UserCommand",
    "frameworks.lengths.observed": "frameworks.lengths.history",
    "frameworks.logs": "logs",
    "frameworks.options": "config.options",
    "frameworks.pasted": "config.pasted",
    "frameworks.printed": "frameworks.verl.printed",
    "frameworks.settings": "config.settings",
    "frameworks.shell": "shell",
    "frameworks.spelling": "config.spelling",
    "frameworks.stored": "frameworks.base",
    "frameworks.trl.distribution": "frameworks.trl.reader",
    "frameworks.trl.launch_files": "frameworks.trl.config",
    "frameworks.trl.leftovers": "frameworks.trl.unsupported",
    "frameworks.trl.reader:Batch": "frameworks.trl.reader:BatchSizes",
    "frameworks.values": "config.values",
    "frameworks.verl.batches": "frameworks.verl.actor",
    "frameworks.verl.defaults:Option": "frameworks.verl.defaults:Default",
    "frameworks.verl.leftovers": "frameworks.verl.unsupported",
    "frameworks.verl.rollout": "frameworks.verl.reader",
    "frameworks.verl.study": "frameworks.verl.writer",
    "logs.account:Finding": "logs.account:Sighting",
    "logs.launch": "logs.scanner",
    "logs.lines:Line": "logs.lines:LogLine",
    "logs.progress:Progress": "logs.progress:LogProgress",
    "logs.sharing:Card": "logs.sharing:CardUsage",
    "measure.commands:Launch": "frameworks.launching.launcher:Launch",
    "measure.ending": "measure.record",
    "measure.environment": "measure.machine",
    "measure.grid": "measure.jobs",
    "measure.jobs:Grid": "measure.jobs:RunGrid",
    "measure.launch:check_requirements": "measure.preflight:check_requirements",
    "measure.launch:missing_requirements": "measure.preflight:missing_requirements",
    "measure.preview": "measure.preflight",
    "measure.random_model": "frameworks.launching.random_model",
    "measure.ray_nodes": "measure.slurm",
    "measure.record:Outcome": "measure.record:RunOutcome",
    "measure.rehearsal:TINY_MODEL": "frameworks.trl.launcher:TINY_MODEL",
    "measure.reward": "frameworks.verl.reward",
    "measure.sampler:Orders": "measure.sampler:SamplerOptions",
    "measure.sources": "measure.prompts",
    "measure.supervisor:Plan": "measure.supervisor:SupervisorOptions",
    "memory.allocator": "memory.trainers.allocator",
    "memory.spread": "memory.uncertainty",
    "memory.wrapping": "memory.trainers.wrapping",
    "release.checks:Check": "release.checks:ReleaseCheck",
    "release.checks:Verification": "release.checks:CheckedRelease",
    "release.document": "release.manifest",
    "release.manifest:Entry": "release.manifest:FileHash",
    "release.scrub:Wishes": "release.scrub:ScrubOptions",
    "release.sources:Sources": "release.sources:ReleaseInputs",
    "release.study_checks": "release.studies",
    "report.forecast:VERDICTS": "report.words:VERDICTS",
    "report.forecast:describe_job": "report.words:describe_job",
    "report.forecast:headline": "report.words:headline",
    "report.forecast:percent": "report.words:chance",
    "report.forecast:print_plan": "report.plans:print_plan",
    "report.forecast:verdict_sentence": "report.words:verdict_sentence",
    "report.forecast_rows": "report.forecast",
    "report.growth": "report.words",
    "report.html.budget_chart": "report.html.benchmark",
    "report.html.pens": "report.html.drawing",
    "report.html.saved": "report.html.forecast",
    "report.html.settings": "report.html.text",
    "report.leaderboard": "report.scores",
    "report.plan": "report.plans",
    "report.progress": "report.run",
    "report.terms:Group": "report.terms:TermGroup",
    "shell.braces": "shell.fields",
    "shell.commands": "shell.statements",
    "shell.cursor": "shell.words",
    "shell.escapes": "shell.words",
    "shell.launchers:variables_of": "shell.launchers:slurm_variables",
    "shell.leaves": "shell.parser",
    "shell.merging": "shell.branching",
    "shell.notes": "shell.result",
    "shell.operators": "shell.expansion",
    "shell.result:Line": "shell.result:IncludedLine",
    "shell.slurm": "shell.launchers",
    "shell.splitting": "shell.fields",
    "shell.state:State": "shell.state:ShellState",
    "shell.syntax:Case": "shell.syntax:CaseClause",
    "spec.model:_Layers": "spec.layers:LayerGroup",
    "spec.validate": "memory.validate",
    "study.checks.findings": "study.checks",
    "study.checks:Finding": "study.checks:Discrepancy",
    "study.code": "study.seal",
    "study.design:Grid": "study.design:DesignGrid",
    "study.design:Imported": "study.design:ImportedStudy",
    "study.ledger:Entry": "study.ledger:LedgerEntry",
    "study.ledger:Launch": "study.ledger:SlotLaunch",
    "study.policy": "study.accounting",
    "study.running:Orders": "study.running:StudyRunOptions",
    "study.scoring": "study.collecting",
    "study.stamping": "study.amending",
    "study.verifying:Verification": "study.verifying:CheckedStudy",
    "tuning.beliefs": "tuning.policy",
    "tuning.launching": "tuning.session",
    "tuning.session:Search": "tuning.session:TuneSearch",
    "tuning.session:Wishes": "tuning.session:TuneOptions",
    "tuning.sizes": "tuning.candidates",
}
# Modules whose dataclasses have gained fields, at their end, which an old pickle lacks.
GROWN = (
    "bench.predictor",
    "advice.options",
    "advice.plan",
    "advice.sizing",
    "logs.diagnosis",
    "measure.request",
    "spec.forecast",
    "spec.job",
    "spec.run",
    "study.design",
)

_ROOT = "vrambench."
_CHANGED = {*GROWN, *(old.rpartition(":" if ":" in old else ".")[0] for old in MOVED)}


def _current(module: str) -> str:
    head, tail = module, ""
    while head and head not in MOVED:
        head, _, last = head.rpartition(".")
        tail = f".{last}{tail}"
    return _current(MOVED[head] + tail) if head else module


def _forward(module: ModuleType) -> None:
    """Let `module` answer for what left it, after whatever it resolves lazily itself."""
    here = module.__name__.removeprefix(_ROOT)
    own: Callable[[str], object] | None = vars(module).get("__getattr__")

    def __getattr__(name: str) -> object:
        if new := MOVED.get(f"{here}:{name}"):
            place, _, name = new.partition(":")
            return getattr(import_module(_ROOT + place), name)
        if new := MOVED.get(f"{here}.{name}"):
            return import_module(_ROOT + new)
        if own:
            return own(name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = __getattr__


def _set_fields(instance: Any, state: list[object]) -> None:
    from dataclasses import MISSING, fields

    for place, field in enumerate(fields(instance)):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        object.__setattr__(instance, field.name, state[place] if place < len(state) else default)


class AliasFinder:
    """First on `sys.meta_path`, or a moved package's files would be loaded again under their old names."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(_ROOT):
            return None
        old = name.removeprefix(_ROOT)
        if _current(old) != old:
            from importlib.util import find_spec

            spec = find_spec(_ROOT + _current(old))
            return spec and ModuleSpec(name, _AliasLoader(name, spec.origin or ""), origin=spec.origin)
        if old not in _CHANGED:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        # From a zip file or a frozen program, a module's own loader is the only one that can read it.
        if spec.loader is None or type(spec.loader) is SourceFileLoader:
            spec.loader = _AliasLoader(name, spec.origin or "")
        return spec


class _AliasLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        old = self.name.removeprefix(_ROOT)
        if _current(old) != old:
            sys.modules[self.name] = import_module(_ROOT + _current(old))
            return
        if self.path:  # else the module is gone, and only some of its names survive
            super().exec_module(module)
        _forward(module)
        for kind in vars(module).values() if old in GROWN else ():
            if isinstance(kind, type) and vars(kind).keys() >= {"__dataclass_fields__", "__setstate__"}:
                kind.__setstate__ = _set_fields  # type: ignore[attr-defined]
