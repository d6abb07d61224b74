"""A search's result as JSON values."""

from dataclasses import asdict
from typing import Any

from vrambench.advice.options import brief
from vrambench.catalog.workloads import profile_of
from vrambench.fitting.gather import gather
from vrambench.spec import Job, Run, codec
from vrambench.spec.forecast import gib
from vrambench.tuning.candidates import batch_name, batch_of, describe, size_of, uses_utilization
from vrambench.tuning.policy import Belief
from vrambench.tuning.session import Tuned


def summary_of(tuned: Tuned) -> dict[str, Any]:
    """`best` is null unless a setting is sure to fit. Candidates come largest first."""
    known, job = tuned.outlook, tuned.outlook.beliefs[0].job
    profile = profile_of(job.lengths)
    measure = f"{batch_name(job)} times gpu_memory_utilization" if uses_utilization(job) else batch_name(job)
    return {
        "format_version": 1,
        "stop": tuned.stop.value,
        "budget": tuned.budget,
        "largest_means": f"the greatest {measure} whose peak leaves {gib(job.margin_mib)} GiB free",
        "best": _setting(tuned, known.best),
        "best_at_caps": _setting(tuned, (tuned.at_caps or known).best),
        "next": _setting(tuned, tuned.next_trial),
        "larger_in_doubt": len(known.doubtful),
        "lengths": profile and codec.encode(profile),
        "folder": str(tuned.search.folder),
        "new_trials": tuned.fresh,
        "trials": [
            _run(run) | {"reason": stored.record.reason, "folder": str(stored.folder)}
            for stored in tuned.trials
            if (run := stored.run)
        ],
        "left_out": [asdict(each) for each in gather(stored.folder for stored in tuned.trials)[1]],
        "candidates": [
            _sizes(belief.job)
            | {
                "standing": belief.standing.value,
                "basis": belief.basis.value,
                "peak_mib": belief.forecast.peak_mib,
                "chance_within_margin": belief.chance,
            }
            for belief in sorted(known.beliefs, key=lambda belief: size_of(belief.job), reverse=True)
        ],
    }


def _sizes(job: Job) -> dict[str, Any]:
    return {"setting": describe(job), "batch": batch_of(job), "reservation": job.rollout.utilization}


def _setting(tuned: Tuned, belief: Belief | None) -> dict[str, Any] | None:
    if belief is None:
        return None
    candidate = tuned.search.candidate_of(belief)
    return _sizes(belief.job) | {
        "overrides": list(candidate.overrides),
        "changes": candidate.changes,
        "basis": belief.basis.value,
        "runs": [_run(run) for run in belief.runs],
        "limit_mib": belief.job.limit_mib,
        "chance_within_margin": belief.chance,
        "forecast": brief(belief.forecast),
    }


def _run(run: Run) -> dict[str, Any]:
    return _sizes(run.job) | {
        "run_id": run.run_id,
        "state": run.state.value,
        "observed_peak_mib": run.observed_peak_mib,
        "failure_kind": run.failure_kind,
    }
