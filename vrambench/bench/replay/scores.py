"""Decisions against the hidden seeds, under the study's key names."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product
from statistics import mean
from typing import Any

from vrambench.bench.replay.cases import ReplayCandidate, ReplayCase
from vrambench.bench.replay.rules import RULES, Decision, Policy, Walk, walk
from vrambench.bench.scoring.labels import ratio
from vrambench.spec import PREDICTABLE, State

_WITHIN, _ABOVE, _FAILURE = PREDICTABLE
BUDGET = "budget_target_attempts_per_case"
GPU_SECONDS = ("spent_gpu_seconds", "donor_gpu_seconds", "screen_all_gpu_seconds")
_SUMMED = (
    *("approved", "approved_within_margin", "within_margin_targets", "approved_memory_failure"),
    *("approved_above_margin", "approved_unresolved", "unresolved_targets", "abstentions"),
    *("approved_known_memory_failure", "approved_known_above_margin"),
    *("spent_target_attempts", "donor_attempts", "cold_start_attributed_attempts"),
)
_REFERENCES = {"approve_all": Decision.APPROVE, "abstain_all": Decision.ABSTAIN}


def replay(
    cases: Sequence[ReplayCase], budgets: Sequence[int], rules: Mapping[str, type[Policy]] = RULES
) -> dict[str, Any]:
    """Every rule at every budget: summed over the cases, case by case, and beside two free references."""
    summary, per_case = [], []
    for (name, rule), budget in product(rules.items(), budgets):
        head = {"rule": name, BUDGET: budget}
        rows = [head | case_scores(case, walk(case, rule(), budget)) for case in cases]
        summary.append(head | summarise(rows))
        per_case += rows
    references = [
        {"rule": name}
        | case_scores(case, Walk({each.option.candidate_id: decision for each in case.candidates}))
        for (name, decision), case in product(_REFERENCES.items(), cases)
    ]
    return {"format_version": 1, "summary": summary, "per_case": per_case, "references": references}


def summarise(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Counts and costs summed over cases, and their recalls averaged."""
    recalls = [row["within_margin_recall"] for row in rows if row["within_margin_recall"] is not None]
    return {
        "cases": len(rows),
        "cases_with_defined_recall": len(recalls),
        "macro_case_within_margin_recall": mean(recalls) if recalls else None,
        **{name: sum(row[name] for row in rows) for name in _SUMMED},
    }


def case_scores(case: ReplayCase, walked: Walk) -> dict[str, Any]:
    """One rule on one case. An approval of an unresolved candidate is counted, and never as right."""
    decided = [(walked.decisions[each.option.candidate_id], each) for each in case.candidates]
    count = Counter((decision, each.truth) for decision, each in decided)
    truly = Counter(each.truth for each in case.candidates)
    approved = [each for decision, each in decided if decision is Decision.APPROVE]
    approved_as = Counter(each.truth for each in approved)
    donor_attempts = sum(donor.recorded_attempts for donor in walked.donors)
    return {
        "case_id": case.case_id,
        "decisions": {each.option.candidate_id: decision.value for decision, each in decided},
        "target_configurations": len(decided),
        "approved": len(approved),
        "abstentions": sum(decision is Decision.ABSTAIN for decision, _ in decided),
        "rejected_within_margin": count[Decision.REJECT, _WITHIN],
        "abstained_within_margin": count[Decision.ABSTAIN, _WITHIN],
        **{f"{state}_targets": truly[state] for state in State},
        **{f"approved_{state}": approved_as[state] for state in State},
        **{f"approved_known_{state}": sum(c.ever(state) for c in approved) for state in (_FAILURE, _ABOVE)},
        "within_margin_recall": ratio(approved_as[_WITHIN], truly[_WITHIN]),
        "within_margin_approval_precision": ratio(approved_as[_WITHIN], len(approved)),
        **{f"{s}_among_approved": ratio(approved_as[s], len(approved)) for s in (_ABOVE, _FAILURE)},
        **{f"approval_rate_on_{s}_targets": ratio(approved_as[s], truly[s]) for s in (_ABOVE, _FAILURE)},
        "missing_outcome_sensitivity": _sensitivity(decided),
        "spent_target_attempts": len(walked.attempts),
        "donor_attempts": donor_attempts,
        "cold_start_attributed_attempts": donor_attempts + len(walked.attempts),
        **_gpu_seconds(case, walked),
    }


def _gpu_seconds(case: ReplayCase, walked: Walk) -> dict[str, int]:
    """A run costs its duration on each of its GPUs; one that recorded none, the mean of its case's."""
    screens = [run for each in case.candidates for run in each.screen]
    hidden = [run for each in case.candidates for slot in each.evaluation for run in slot]
    usual_s = mean([run.elapsed_seconds for run in (*screens, *hidden) if run.elapsed_seconds] or [0.0])
    charged = (walked.attempts, [run for donor in walked.donors for run in donor.runs], screens)
    return {
        name: round(sum((run.elapsed_seconds or usual_s) * run.job.gpus for run in runs))
        for name, runs in zip(GPU_SECONDS, charged, strict=True)
    }


def _possible(candidate: ReplayCandidate) -> tuple[State, ...]:
    if candidate.truth is not State.UNRESOLVED:
        return (candidate.truth,)
    if candidate.ever(_FAILURE):
        return (_FAILURE,)
    return (_ABOVE, _FAILURE) if candidate.ever(_ABOVE) else PREDICTABLE


def _sensitivity(decided: Sequence[tuple[Decision, ReplayCandidate]]) -> dict[str, Any]:
    """The range of the scores over every labelling that the unresolved candidates could have."""
    approvals = [decision is Decision.APPROVE for decision, _ in decided]
    recalls, wrong = [], []
    for labelling in product(*(_possible(candidate) for _, candidate in decided)):
        found = sum(yes and state is _WITHIN for yes, state in zip(approvals, labelling, strict=True))
        recalls.append(ratio(found, labelling.count(_WITHIN)))
        wrong.append(sum(approvals) - found)
    defined = [recall for recall in recalls if recall is not None]
    return {
        "minimum_within_margin_recall": min(defined, default=None),
        "maximum_within_margin_recall": max(defined, default=None),
        "labellings_with_undefined_recall": len(recalls) - len(defined),
        "minimum_approved_not_within_margin": min(wrong),
        "maximum_approved_not_within_margin": max(wrong),
    }
