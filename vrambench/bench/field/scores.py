"""Scores on the field tracks. A query without an answer is a miss, and counts against the method."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import permutations
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vrambench.bench.field.tasks import (
    CACHE_TRACK,
    OUTCOME,
    OUTCOME_TRACK,
    STEP,
    FieldBenchmark,
    FieldQuery,
    source_of,
)
from vrambench.bench.predictions import Submission, prediction_row
from vrambench.bench.predictor import Prediction
from vrambench.bench.scoring.answers import grouped, one_each
from vrambench.bench.scoring.labels import average, ratio
from vrambench.bench.scoring.resampling import interval_of, resampled
from vrambench.bench.tasks import TIME_TRACK
from vrambench.dataset.field import ALLOCATED, KV_CACHE, FieldRecord
from vrambench.dataset.field_jobs import reading_of
from vrambench.spec import State

PEAK_TOLERANCE = 0.05
CACHE_TOLERANCE_GIB = 0.5
TIME_TOLERANCE = 0.3
_CLEARLY_SLOWER = 1.2
_ERROR_OF_A_MISS = 1.0  # as if it had said zero


@dataclass(frozen=True, slots=True)
class FieldAnswer:
    """One scored query."""

    track: str
    query: FieldQuery
    target: FieldRecord
    prediction: Prediction

    @property
    def answered(self) -> bool:
        """A fallback is a stand-in, and no answer."""
        given = self.prediction
        complete = (
            given.state is not State.UNRESOLVED if self.query.asks == OUTCOME else self.figure is not None
        )
        return complete and not given.fallback

    @property
    def unit(self) -> str:
        """Of `figure`, `observed` and `error`."""
        return "s" if self.query.asks == STEP else "gib"

    @property
    def figure(self) -> float | None:
        given = self.prediction
        return given.step_s if self.query.asks == STEP else given.peak_mib and given.peak_mib / 1024

    @property
    def observed(self) -> float | None:
        return (self.target.timing if self.query.asks == STEP else self.target.measured).get(self.query.asks)

    @property
    def error(self) -> float | None:
        """Predicted minus observed."""
        figure, observed = self.figure, self.observed
        return None if figure is None or observed is None or not self.answered else figure - observed

    @property
    def relative_error(self) -> float | None:
        error, observed = self.error, self.observed
        return None if error is None or not observed else abs(error) / observed

    @property
    def covered(self) -> bool | None:
        given, observed = self.prediction, self.observed
        interval, scale = (given.interval_s, 1) if self.query.asks == STEP else (given.interval_mib, 1024)
        if interval is None or observed is None or not self.answered:
            return None
        return interval[0] <= scale * observed <= interval[1]

    @property
    def hit(self) -> bool:
        """Whether the outcome is right, or the figure within its track's tolerance."""
        if self.query.asks == OUTCOME:
            return self.answered and self.said(State.MEMORY_FAILURE) != self.target.ran
        if (error := self.error) is None:
            return False
        if self.query.asks == KV_CACHE:
            return abs(error) <= CACHE_TOLERANCE_GIB
        tolerance = TIME_TOLERANCE if self.query.asks == STEP else PEAK_TOLERANCE
        return abs(error) <= tolerance * (self.observed or 0)

    @property
    def stock(self) -> bool:
        """Whether vrambench's own targets are about it: RL runs' peaks and steps, and vLLM's caches."""
        target = self.target
        if self.track == CACHE_TRACK:
            meant = target.engine == "vllm"
        else:
            meant = (
                target.task == "rl"
                and target.engine is not None
                and self.query.asks in (OUTCOME, ALLOCATED, STEP)
            )
        return meant and target.stock and target.card_known

    @property
    def modelled(self) -> bool:
        """Whether vrambench has a job for it that leaves nothing out, such as a vision tower."""
        reading = reading_of(self.query.record)
        return reading is not None and not (reading.unmodelled or reading.job.model.unmodelled)

    def said(self, state: State) -> bool:
        return self.prediction.state is state and not self.prediction.fallback


def match_field(submission: Submission, benchmark: FieldBenchmark) -> list[FieldAnswer]:
    """One answer for each selected query. Predictions for any other track are passed over."""
    queries = [(task.track, query) for task in benchmark.tasks for query in task.queries]
    given = one_each(
        submission, [query.query_id for _, query in queries], benchmark.query_tracks, benchmark.selection
    )
    return [
        FieldAnswer(track, query, benchmark.targets[query.query_id], prediction)
        for (track, query), prediction in zip(queries, given, strict=True)
    ]


def field_score(answers: Sequence[FieldAnswer], benchmark: FieldBenchmark) -> dict[str, Any]:
    """The score document: for each track, all its queries, the stock ones, and each source's."""
    return {
        "format_version": 1,
        "selected_track": benchmark.selection,
        "evaluation_warning": "The records are public: this is not a blind test.",
        "saw_targets": any(answer.prediction.saw_targets for answer in answers),
        "overall": _counts(answers),
        "per_track": {
            track: track_block(part)
            | {"stock_modelled": _block([each for each in part if each.stock and each.modelled], track)}
            | {"per_source": {name: _block(own, track) for name, own in _by_source(part)}}
            for track, part in grouped(answers, lambda answer: answer.track).items()
        },
    }


def track_block(answers: Sequence[FieldAnswer]) -> dict[str, Any]:
    """One track's `score`, with a 95% interval from resampling whole sources, and the figures behind it."""
    scores, track = _scores(answers), answers[0].track
    stock = _block([answer for answer in answers if answer.stock], track)
    head = {"score": float(scores[0]), "score_interval": interval_of(scores)}
    return head | _block(answers, track) | {"stock": stock}


def field_comparison(
    ours: Sequence[FieldAnswer], theirs: Sequence[FieldAnswer], other: str
) -> dict[str, Any]:
    """This method's score minus another's on each track, on the same resamples."""
    tracks = {}
    for track, part in grouped(ours, lambda answer: answer.track).items():
        first, second = _scores(part), _scores([answer for answer in theirs if answer.track == track])
        tracks[track] = {
            "value": float(first[0]),
            "other_value": float(second[0]),
            "difference": float(first[0] - second[0]),
            "interval": interval_of(first - second),
        }
    saw = any(answer.prediction.saw_targets for answer in theirs)
    return {"other": other, "other_saw_targets": saw, "per_track": tracks}


def field_rows(answers: Iterable[FieldAnswer]) -> list[dict[str, Any]]:
    """One flat row for each query, in the order of their ids: prediction, truth and credit."""
    return [
        prediction_row(answer.prediction)
        | {"query_id": answer.query.query_id, "track": answer.track, "asks": answer.query.asks}
        | {"answered": answer.answered, "hit": answer.hit}
        | {f"observed_{answer.unit}": answer.observed, f"error_{answer.unit}": answer.error}
        | {"stock": answer.stock, "modelled": answer.modelled}
        | {"record_id": answer.target.id}
        | {
            name: getattr(answer.target, name)
            for name in ("outcome", "source", "framework", "model", "gpu", "url")
        }
        for answer in sorted(answers, key=lambda answer: answer.query.query_id)
    ]


def _by_source(answers: Iterable[FieldAnswer]) -> Iterable[tuple[str, list[FieldAnswer]]]:
    return grouped(answers, lambda answer: source_of(answer.target)).items()


def _scores(answers: Sequence[FieldAnswer]) -> NDArray[np.float64]:
    """The sample's score, then each resample's.

    Nearly every published run ran, so the two outcomes weigh the same. For figures, the sources do.
    """
    names = [source_of(answer.target) for answer in answers]
    cases, sizes = np.unique(names, return_inverse=True)[1], Counter(names)
    if answers[0].track != OUTCOME_TRACK:
        weights = (1 / sizes[name] for name in names)
        return resampled(
            cases, [(each.hit * weight, weight) for each, weight in zip(answers, weights, strict=True)]
        )
    recalls = [
        resampled(cases, [(each.hit, 1) if each.target.ran is ran else None for each in answers])
        for ran in {each.target.ran for each in answers}
    ]
    scores: NDArray[np.float64] = np.mean(recalls, axis=0)
    return scores


def _counts(answers: Sequence[FieldAnswer]) -> dict[str, Any]:
    answered, hits = sum(each.answered for each in answers), sum(each.hit for each in answers)
    return {
        "queries": len(answers),
        "answered": answered,
        "misses": len(answers) - answered,
        "hits": hits,
        "hit_rate": ratio(hits, len(answers)),
    }


def _block(answers: Sequence[FieldAnswer], track: str) -> dict[str, Any]:
    ran = [each for each in answers if each.target.ran]
    block = _counts(answers) | {
        "sources": len({source_of(each.target) for each in answers}),
        "ran": len(ran),
        "ran_called_failure": sum(each.said(State.MEMORY_FAILURE) for each in ran),
    }
    return block | (_outcomes(answers) if track == OUTCOME_TRACK else _figures(answers, track))


def _outcomes(answers: Sequence[FieldAnswer]) -> dict[str, Any]:
    failed = [each for each in answers if not each.target.ran]
    approved = Counter(each.target.outcome for each in failed if each.said(State.WITHIN_MARGIN))
    briers = [
        (probability - (not each.target.ran)) ** 2
        for each in answers
        if each.answered and (probability := each.prediction.failure_probability) is not None
    ]
    return {
        "failed": len(failed),
        "failures_found": sum(each.hit for each in failed),
        "approved_memory_failure": approved["memory_failure"],
        "approved_host_oom": approved["host_oom"],
        "probabilities": len(briers),
        "brier_score": average(briers),
    }


def _figures(answers: Sequence[FieldAnswer], track: str) -> dict[str, Any]:
    errors = [each.error for each in answers if each.error is not None]
    covered = [each.covered for each in answers if each.covered is not None]
    unit = "s" if track == TIME_TRACK else "gib"
    return (_ranking(answers) if track == TIME_TRACK else {}) | {
        "median_error_over_sources": _over_sources(
            answers, lambda each: _ERROR_OF_A_MISS if each.relative_error is None else each.relative_error
        ),
        "median_error_over_sources_answered": _over_sources(answers, lambda each: each.relative_error),
        f"mean_absolute_error_{unit}": average(map(abs, errors)),
        f"bias_{unit}": average(errors),
        f"worst_underestimate_{unit}": max((max(0.0, -error) for error in errors), default=None),
        f"worst_overestimate_{unit}": max((max(0.0, error) for error in errors), default=None),
        "intervals": len(covered),
        "interval_coverage": average(covered),
    }


def _ranking(answers: Sequence[FieldAnswer]) -> dict[str, Any]:
    """Of two runs of a source that differ clearly, how often the faster is named. A miss is wrong."""
    right = [
        fast.answered and slow.answered and (fast.figure or 0) < (slow.figure or 0)
        for _, own in _by_source(answers)
        for fast, slow in permutations(own, 2)
        if (slow.observed or 0) >= _CLEARLY_SLOWER * (fast.observed or 0)
    ]
    return {"pairs": len(right), "faster_named": average(right)}


def _over_sources(
    answers: Sequence[FieldAnswer], value: Callable[[FieldAnswer], float | None]
) -> float | None:
    """The median of the sources' medians, so that a source with many runs counts once."""
    values = ([found for each in own if (found := value(each)) is not None] for _, own in _by_source(answers))
    medians = [median(own) for own in values if own]
    return median(medians) if medians else None
