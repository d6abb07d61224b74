import csv
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vrambench.dataset.load import load_dataset
from vrambench.dataset.model import assemble, label, with_margin
from vrambench.errors import InputError
from vrambench.spec import PREDICTABLE, Run, State

WITHIN, ABOVE, FAILURE, UNRESOLVED = State


def runs(*states, **fields):
    job = load_dataset().runs[0].job
    return [Run(f"r{seed}", job, state, **{"seed": seed} | fields) for seed, state in enumerate(states)]


@given(st.lists(st.sampled_from(State), max_size=6))
def test_three_eligible_seeds_and_the_worst_decides(states):
    eligible = [PREDICTABLE.index(state) for state in states if state is not UNRESOLVED]
    assert label(runs(*states)) is (PREDICTABLE[max(eligible)] if len(eligible) >= 3 else UNRESOLVED)


def test_repeats_of_one_seed_are_one_seed():
    assert label(runs(WITHIN, WITHIN, WITHIN, seed=1)) is UNRESOLVED


def test_studies_are_never_pooled():
    first, *rest = runs(WITHIN, WITHIN, WITHIN)
    assert [each.state for each in assemble([first, *rest]).configurations] == [WITHIN]
    assert not assemble([replace(first, study="other"), *rest]).labelled


def test_a_failed_runs_peak_is_not_the_configurations():
    assert assemble(runs(FAILURE, FAILURE, FAILURE, observed_peak_mib=9.0)).configurations[0].peak_mib is None


def test_runs_that_do_not_belong_together_are_refused():
    first, second = runs(WITHIN, WITHIN, configuration_id="c")
    with pytest.raises(InputError, match="repeated: r0"):
        assemble([first, first])
    with pytest.raises(InputError, match="r1 has another job"):
        assemble([first, replace(second, job=replace(second.job, gpus=64))])


def test_computed_labels_equal_the_published(shared):
    computed = assemble(load_dataset().runs).by_id
    with (shared / "rlvrambench/benchmark/outcomes.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    assert sum(row["observed_state"] in PREDICTABLE for row in rows) == 200
    for row in rows:
        ours = computed[row["configuration_id"]]
        assert ours.state == row["observed_state"].replace("not_repeated", "unresolved")
        assert str(ours.peak_mib or "") == row["max_completed_run_peak_mib"]


def test_the_studys_own_margin_changes_no_label():
    dataset = load_dataset()
    assert [run.state for run in with_margin(dataset, 2048).runs] == [run.state for run in dataset.runs]


@pytest.mark.parametrize("margin_mib", [0, 4096])
def test_another_margin_moves_only_completed_configurations(margin_mib):
    dataset = load_dataset()
    for old, new in zip(dataset.configurations, with_margin(dataset, margin_mib).configurations, strict=True):
        above = old.completed and old.peak_mib > old.job.device.capacity_mib - margin_mib
        assert new.state is (old.state if not old.completed else ABOVE if above else WITHIN)
