from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vrambench.bench.benchmark import open_suite
from vrambench.bench.replay.cases import CandidateView, ReplayCandidate, ReplayCase, gather_cases
from vrambench.bench.replay.rules import RULES, Decision, DirectScreen, walk
from vrambench.bench.replay.scores import case_scores
from vrambench.dataset.load import load_dataset
from vrambench.dataset.model import assemble
from vrambench.errors import InputError
from vrambench.files.schema import check
from vrambench.spec import Run, State

WITHIN, ABOVE, FAILURE, UNRESOLVED = State


def case(*candidates):
    """Each candidate is the states of its screen's attempts, and those of its hidden seeds."""
    donor = next(each for each in load_dataset().configurations if each.state is WITHIN)

    def attempts(states):
        return tuple(Run("r", donor.job, state) for state in states)

    return ReplayCase(
        "case",
        tuple(
            ReplayCandidate(
                CandidateView(f"c{n}", donor.job, donor),
                attempts(screen),
                tuple(attempts([s]) for s in hidden),
            )
            for n, (screen, hidden) in enumerate(candidates)
        ),
    )


def test_the_command(cli):
    report = cli("replay", "--json").json
    check(report, "replay", "the replay")
    assert [len(report[part]) for part in ("summary", "per_case", "references")] == [12, 48, 8]
    assert "headroom_guard" in cli("replay").out


def test_a_replacement_is_read_next_and_charged():
    two = case(([UNRESOLVED, WITHIN], [WITHIN] * 3), ([FAILURE], [FAILURE] * 3))
    decided = [list(walk(two, DirectScreen(), budget).decisions.values()) for budget in (1, 2, 3)]
    assert decided == [["abstain", "abstain"], ["approve", "abstain"], ["approve", "reject"]]


def test_a_screen_that_never_started_is_free_and_ends_the_walk():
    walked = walk(case(([], [WITHIN] * 3), ([FAILURE], [FAILURE] * 3)), RULES["source_copy"](), 3)
    assert (walked.attempts, list(walked.decisions.values())) == ((), ["abstain", "approve"])
    assert len(walked.donors) == 1


def test_an_unresolved_approval_is_never_scored_as_right():
    doubtful = case(([WITHIN], [WITHIN, WITHIN, UNRESOLVED]), ([WITHIN], [FAILURE, UNRESOLVED, WITHIN]))
    scores = case_scores(doubtful, walk(doubtful, DirectScreen(), 2))
    counts = ("approved_unresolved", "approved_within_margin", "approved_known_memory_failure")
    assert [scores[name] for name in counts] == [2, 0, 1] and scores["within_margin_recall"] is None
    assert list(scores["missing_outcome_sensitivity"].values()) == [1, 1, 2, 1, 2]


STATES = st.sampled_from(State)
CANDIDATE = st.tuples(st.lists(STATES, max_size=2), st.lists(STATES, min_size=3, max_size=3))


@given(st.lists(CANDIDATE, min_size=1, max_size=4), st.sampled_from(list(RULES)), st.integers(0, 4))
def test_a_rule_keeps_to_its_budget_and_cannot_see_the_hidden_seeds(candidates, rule, budget):
    walked = walk(case(*candidates), RULES[rule](), budget)
    other_truth = case(*((screen, [FAILURE] * 3) for screen, _ in candidates))
    assert len(walked.attempts) <= budget and len(walked.decisions) == len(candidates)
    assert walked.decisions == walk(other_truth, RULES[rule](), budget).decisions
    assert rule != "direct_screen" or list(walked.decisions.values()).count(Decision.APPROVE) <= budget


@pytest.fixture(scope="module")
def gather():
    """Gathers the bundled cases with the first screen changed, and perhaps followed by a replacement."""
    dataset, suite = open_suite(None)
    slot = suite.design.cases[0].candidates[0].screen_slot
    screen = next(run for run in dataset.runs if run.run_id == slot)

    def gathered(changes, number=None):
        runs = [replace(run, **changes) if run is screen else run for run in dataset.runs]
        if number:
            runs.append(replace(screen, run_id="again", details={"slot_id": slot, "attempt_number": number}))
        return gather_cases(suite.design, assemble(runs))

    return gathered


SETUP_FAILURE = {"state": UNRESOLVED, "failure_kind": "port_binding_collision"}


def test_a_setup_failure_may_be_replaced(gather):
    assert [run.state for run in gather(SETUP_FAILURE, "2")[0].candidates[0].screen] == [UNRESOLVED, WITHIN]


@pytest.mark.parametrize(
    ("changes", "number", "message"),
    [
        ({}, "2", "run again against the design"),
        (SETUP_FAILURE, "3", "without gaps"),
        ({"observed_peak_mib": 40000.0}, None, "contradicts"),
        ({"details": {"role": "evaluation"}}, None, "another role"),
        ({"run_id": "stray"}, None, "belongs to no slot"),
    ],
)
def test_attempts_against_the_design_are_refused(gather, changes, number, message):
    with pytest.raises(InputError, match=message):
        gather(changes, number)
