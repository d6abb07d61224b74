"""A user's own log as a field record, with nothing in it that names them, their machine or their work."""

import hashlib
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vrambench.catalog import registry
from vrambench.catalog.devices import resolve_device
from vrambench.dataset.field import FieldRecord, load_field, records_text
from vrambench.dataset.field_jobs import bundled_name, model_of, reading_of
from vrambench.errors import InputError, VrambenchError
from vrambench.frameworks import shown
from vrambench.frameworks.base import framework_named
from vrambench.frameworks.request import JobRequest, read_job
from vrambench.logs import Outcome, Owner
from vrambench.logs.run import RunLog
from vrambench.spec import Job

HIDDEN = "hidden"  # in place of a value that only had to be set, and of a private model's name
_WORD = re.compile(r"[A-Za-z][\w-]{0,23}", re.ASCII)
_RELEASE = re.compile(r"\d+(?:\.\d+)*(?:\.?(?:rc|post|dev)\d*)*", re.ASCII)
_MODEL_WORDS = re.compile(r"model_type|architectures|.*dtype|.*_types?|hidden_act.*|quant_method")


def record_of(
    run: RunLog,
    *,
    gpu: str | None = None,
    model: str | None = None,
    source: str = "anonymous",
    url: str | None = None,
    flags: Iterable[str] = (),
) -> FieldRecord:
    """The record of a log. `gpu` and `model` state what it does not show; `flags` are the record's own."""
    if run.framework is None:
        raise InputError(shown.no_settings(run))
    framework = framework_named(run.framework)
    seen = shown.versions_of(framework, run.source, run, None)
    versions = {name: found[0] for name, each in seen.items() if (found := _RELEASE.match(each.version))}
    named = model or bundled_name(run.model or "") or HIDDEN
    config = framework.configure(run.source, versions.get(framework.name))
    settings = run.settings | {f"env.{name}": value for name, value in run.source.environment.items()}
    settings.pop(config.model_key, None)
    own = _own_job(run, named)
    for key in [key for key in settings if key.endswith("model.path")]:
        path = str(settings.pop(key))
        if not (key.startswith("critic.") and own and own.trainer and own.trainer.critic is None):
            same = path == run.model or config.model_key in path
            settings[key] = named if same else bundled_name(path) or f"another-{HIDDEN}"
    sharing = run.diagnosis.other_processes
    told = {
        "agent": any(key.endswith("multi_turn.enable") and value is True for key, value in settings.items()),
        "other_vendor": run.other_vendor,
        "other_process": sharing and sharing.owner is Owner.OUTSIDE,
        "one_step": run.step_count == 1,
        "version_inferred": framework.name not in run.versions,
        "whole_configuration": run.told_versions,
    }
    outcome = _outcome(run)
    record = FieldRecord(
        "new",
        source,
        "rl",
        framework.name,
        outcome,
        url,
        versions=versions,
        gpu=resolve_device(gpu)[0].name if gpu else _card(run.gpu),
        gpu_basis="stated" if gpu else run.gpu_basis,
        gpu_total_gib=run.gpu_total_gib,
        model=named,
        model_config=_dimensions(run.model_config),
        flags=tuple(sorted({*flags, *(flag for flag, holds in told.items() if holds)})),
        stage=run.diagnosis.stage.value if outcome != "ran" and run.diagnosis.stage else None,
        steps=run.step_count,
        lengths=run.lengths,
        measured=run.measured,
        timing=run.timing,
        settings=settings,
    )
    if model_of(record) is None:
        raise InputError(
            f"{run.name} names no bundled model and prints no dimensions. Name the model that yours was "
            f"trained from with --model, like --model {next(iter(registry.entries()))}."
        )
    if own:
        trainer = own.trainer.strategy if own.trainer else None
        record = replace(record, gpus=own.gpus, nodes=own.nodes, trainer=trainer, engine=own.rollout.engine)
    record = _anonymous(record, config.options.defaults)
    record = replace(record, id="log-" + hashlib.sha256(records_text([record]).encode()).hexdigest()[:12])
    return FieldRecord.from_dict(record.to_dict(), f"the record of {run.name}")


def _outcome(run: RunLog) -> Any:
    outcome = run.diagnosis.outcome
    if outcome is Outcome.UNDETERMINED and run.step_count:
        return Outcome.RAN.value
    if outcome in (Outcome.UNDETERMINED, Outcome.OTHER_FAILURE):
        raise InputError(
            f"{run.name} shows neither a run that went well nor one that lacked memory, so it is no "
            "evidence of either. See vrambench diagnose; a log that is cut before another error will do."
        )
    return outcome.value


def _card(printed: str | None) -> str | None:
    with suppress(InputError):
        return resolve_device(printed)[0].name if printed else None
    return None


def _own_job(run: RunLog, model: str) -> Job | None:
    with suppress(VrambenchError):
        name = model if model in registry.entries() else None
        return read_job(JobRequest(run=run, model=name, gpu_memory="80GB")).job
    return None


def _dimensions(config: dict[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            kept |= {key: _dimensions(value)} if key.endswith(("_config", "_scaling", "_parameters")) else {}
        elif _is_figure(value) or _MODEL_WORDS.fullmatch(key):
            kept[key] = value
    return kept


def _anonymous(record: FieldRecord, defaults: Collection[str]) -> FieldRecord:
    """Keep what is public already. Of the rest, keep only what the job cannot do without."""
    published = [each.settings for each in load_field() if each.framework == record.framework]
    keys = {*defaults, *(key for each in published for key in each)}
    words = {value for each in published for value in each.values() if isinstance(value, str)}
    words |= {record.model or "", *registry.entries()}

    def job(settings: dict[str, Any]) -> object:
        reading = reading_of(_on_any_card(replace(record, settings=settings)))
        return reading and (
            replace(reading.job, unmodelled=(), uncounted_savings=()),
            [part.partition("=")[0] for part in reading.unmodelled],
        )

    kept, whole = dict(record.settings), job(record.settings)

    def drop(group: list[str]) -> None:
        if job({key: value for key, value in kept.items() if key not in group}) == whole:
            for key in group:
                del kept[key]
        elif len(group) > 1:
            drop(group[: len(group) // 2])
            drop(group[len(group) // 2 :])
        elif not _is_figure(value := kept[key := group[0]]):
            plain = all(
                _WORD.fullmatch(str(each)) for each in (value if isinstance(value, list) else [value])
            )
            if not plain or job(kept | {key: HIDDEN}) == whole:
                kept[key] = HIDDEN

    drop(
        [
            key
            for key, value in kept.items()
            if key not in keys or not (_is_figure(value) or (isinstance(value, str) and value in words))
        ]
    )
    return replace(record, settings=kept)


def _on_any_card(record: FieldRecord) -> FieldRecord:
    flags = tuple(flag for flag in record.flags if flag != "other_vendor")
    return replace(record, gpu=None, gpu_total_gib=80, flags=flags, trainer=None, engine=None)


def _is_figure(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_is_figure, value))
    return value is None or (isinstance(value, int | float) and abs(value) < 1e18)
