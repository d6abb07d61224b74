"""Measure, update, and stop: the loop of `vrambench tune`. A trial is the user's input, with overrides."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from vrambench.catalog.workloads import profile_of
from vrambench.dataset.model import short_id
from vrambench.errors import InputError
from vrambench.fitting.gather import distinct, run_of
from vrambench.fitting.profiles import LocalProfile
from vrambench.fitting.realised import SHORTEST, has_known_lengths, longest_profile, with_profile
from vrambench.frameworks.inputs import SourcedReading
from vrambench.frameworks.overrides import inputs_of
from vrambench.frameworks.request import parse_overrides
from vrambench.measure.campaign import measure_once
from vrambench.measure.jobs import folder_name, request_for
from vrambench.measure.outcome import TORN
from vrambench.measure.preflight import preview
from vrambench.measure.progress import SILENT, Observer
from vrambench.measure.request import SYNTHETIC, Request
from vrambench.measure.store import StoredRun, find_runs
from vrambench.memory.constants import shipped
from vrambench.memory.forecast import at_caps, forecast_once
from vrambench.memory.validate import validate
from vrambench.spec import Job, Reading, Run, State
from vrambench.tuning.candidates import Candidate, candidates_of, describe, family_of, sizes_of
from vrambench.tuning.policy import Basis, Belief, Outlook, outlook

_CUT_SHORT = (TORN, "interrupted")
_TRIES = 2  # of a setting whose trial gives no outcome, before the search goes on without it


class Stop(StrEnum):
    """Why a search ended."""

    SURE = "sure"  # no larger setting is in doubt
    BUDGET = "budget_spent"
    NO_OUTCOME = "trial_without_outcome"
    UNDECIDED = "undecided"  # larger settings are in doubt, and running them again would not tell
    DRY_RUN = "dry_run"


@dataclass(frozen=True, slots=True)
class TuneOptions:
    """What the user asks of a search. `settings` are fields of `Request` that all trials share."""

    output: Path
    batches: Sequence[int] = ()
    utilizations: Sequence[float] = ()
    worst_case: bool = False
    confirm: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class TuneSearch:
    """What is searched, and how a candidate is run."""

    candidates: Sequence[Candidate]
    request_for: Callable[[Candidate], Request]
    folder: Path  # this search's own runs; those anywhere in its parent count as evidence
    earlier: Sequence[Run] = ()  # a profile's
    worst_case: bool = False
    confirm: bool = False

    def candidate_of(self, belief: Belief) -> Candidate:
        """The candidate that a belief is about."""
        return next(each for each in self.candidates if sizes_of(each.job) == sizes_of(belief.job))


@dataclass(frozen=True, slots=True)
class Tuned:
    """A search as it ended. `at_caps` judges the same candidates as if every sequence reached its cap."""

    search: TuneSearch
    stop: Stop
    budget: int
    trials: tuple[StoredRun, ...]  # oldest first, with those of earlier calls
    fresh: int  # how many of them this call made
    outlook: Outlook
    next_trial: Belief | None
    at_caps: Outlook | None


def tune(search: TuneSearch, budget: int, observer: Observer = SILENT, *, dry_run: bool = False) -> Tuned:
    """Run trials until no larger setting is in doubt, or the search has `budget` of them with an outcome."""
    fresh, broken = 0, None
    while True:
        trials, own, runs = _runs(search, broken)
        jobs = _jobs(search, own)
        known = outlook(jobs, runs, shipped(), confirm=search.confirm)
        trial = known.next_trial
        if not (trial or search.worst_case or has_known_lengths(jobs[0]) or any(r.completed for r in own)):
            trial = _first_look(known)
        spent = max(fresh, sum(run.state is not State.UNRESOLVED for run in own))
        if broken or trial is None or spent >= budget or dry_run:
            break
        observer.note(f"Trial {spent + 1} of at most {budget}: {describe(trial.job)}")
        request = search.request_for(search.candidate_of(trial))
        record = measure_once(request, "unresolved", observer).stored.record
        fresh += 1
        broken = record.run_id if record.state is State.UNRESOLVED else None
    if broken:
        stop = Stop.NO_OUTCOME
    elif trial is None:
        stop = Stop.UNDECIDED if known.doubtful else Stop.SURE
    else:
        stop = Stop.BUDGET if spent >= budget else Stop.DRY_RUN
    capped = [at_caps(job) for job in jobs]
    worst = None if capped == jobs else outlook(capped, runs, shipped(), confirm=search.confirm)
    return Tuned(search, stop, budget, tuple(trials), fresh, known, trial, worst)


def rehearse(search: TuneSearch, trial: Belief, observer: Observer = SILENT) -> StoredRun:
    """Go through a trial's motions with a tiny model on the CPU. The search learns nothing from it."""
    asked = search.request_for(search.candidate_of(trial))
    request = Request(
        search.folder / "rehearsal", asked.job, device="cpu", steps=asked.steps, timeout_s=asked.timeout_s
    )
    return measure_once(request, "always", observer).stored


def _runs(search: TuneSearch, broken: str | None) -> tuple[list[StoredRun], list[Run], list[Run]]:
    """This search's trials, their runs, and all the evidence.

    A trial without an outcome is made again by a later call, since its cause may have been put right.
    """
    top = search.folder.parent
    stored = find_runs([top]) if top.is_dir() else []
    found = {each.folder: run for each in stored if isinstance(run := run_of(each), Run)}
    trials = [each for each in stored if search.folder in each.folder.parents and each.folder in found]
    own = [found[each.folder] for each in trials]
    unresolved = [run for run in own if run.state is State.UNRESOLVED and run.failure_kind not in _CUT_SHORT]
    tries = Counter(sizes_of(run.job) for run in unresolved)
    given_up = [run for run in own if run.run_id == broken]
    given_up += [run for run in unresolved if tries[sizes_of(run.job)] >= _TRIES]
    resolved = [run for run in found.values() if run.state is not State.UNRESOLVED]
    return trials, own, distinct([*search.earlier, *resolved, *given_up])


def _jobs(search: TuneSearch, own: Sequence[Run]) -> list[Job]:
    """The candidates with what the trials have shown: the real lengths, and what others hold of the GPU."""
    first = search.candidates[0].job
    used_mib = max([first.already_used_mib, *(run.job.already_used_mib for run in own[-1:])])
    profile = longest_profile(own, profile_of(first.lengths))
    jobs = [replace(with_profile(each.job, profile), already_used_mib=used_mib) for each in search.candidates]
    return [at_caps(job) for job in jobs] if search.worst_case else jobs


def _first_look(known: Outlook) -> Belief | None:
    """A run that should complete and show the real lengths. Until one has, the forecasts are for the caps,
    and a setting that they rule out may well fit."""
    hopeful = [
        each
        for each in known.larger
        if each.basis is Basis.FORECAST
        and not each.tried
        and forecast_once(with_profile(each.job, SHORTEST), known.constants).state is State.WITHIN_MARGIN
    ]
    if hopeful and known.best and not known.best.tried:
        return known.best
    return min(hopeful, key=lambda each: each.forecast.peak_mib, default=None)


def open_search(
    reading: Reading, label: str, profile: LocalProfile, options: TuneOptions
) -> tuple[TuneSearch, list[str]]:
    """The search, and a sentence on each thing that would keep a trial from starting. Nothing is written."""
    validate(reading.job)
    settings = dict(options.settings)
    if options.worst_case:
        if settings.get("data") not in (None, SYNTHETIC):
            raise InputError("--worst-case runs synthetic sequences at the length caps; leave out --data.")
        settings["data"] = SYNTHETIC
    base = request_for(reading, options.output, **settings)
    planned = preview(base)
    assert planned.job is not None
    reading = replace(
        reading, job=replace(reading.job, device=planned.job.device, versions=planned.job.versions)
    )
    # Another script or other data may have other lengths, and so starts a search of its own.
    asked = (family_of(reading.job), base.command, base.data, base.steps, base.random_weights)
    folder = options.output / folder_name("tune", label[:60], short_id("search", *asked)[-8:])

    def request_of(candidate: Candidate) -> Request:
        inputs = inputs_of(reading)
        changed = SourcedReading(
            candidate.job,
            reading.assumed,
            reading.unmodelled,
            reading.spelling,
            replace(inputs, overrides=(*inputs.overrides, *parse_overrides(candidate.overrides))),
        )
        batch, utilization = sizes_of(candidate.job)
        request = request_for(changed, folder / f"batch-{batch}-utilization-{utilization:g}", **settings)
        return replace(request, variables={**options.variables, **request.variables})

    only_caps = bool(planned.job.lengths.forced_response) and not has_known_lengths(reading.job)
    search = TuneSearch(
        candidates=candidates_of(reading, profile.constants, options.batches, options.utilizations),
        request_for=request_of,
        folder=folder,
        earlier=[run for run in profile.runs if run.logged is None],  # logs are in the constants already
        worst_case=options.worst_case or only_caps,
        confirm=options.confirm or bool(reading.unmodelled),
    )
    return search, list(planned.missing)
