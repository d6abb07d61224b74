"""The `timeline` rule may learn from a task's sources, and from nothing that has seen its targets."""

from dataclasses import replace

import pytest

from vrambench.bench.rules import load_rule
from vrambench.memory import constants


@pytest.fixture
def task(every):
    view = every.view(every.narrowed("horizon_transfer").tasks[0])
    return replace(view, queries=view.queries[:2])


@pytest.fixture
def unshipped(monkeypatch):
    """Makes the file of the shipped constants unreadable, however its reader was imported."""

    def remove():
        monkeypatch.setattr(constants, "SHIPPED_FILE", ("baselines", "absent.json"))
        constants.shipped.cache_clear()

    yield remove
    constants.shipped.cache_clear()


@pytest.mark.parametrize("sources", [0, 2])
def test_the_timeline_rule_answers_the_same_without_the_shipped_constants(task, unshipped, sources):
    task = replace(task, sources=task.sources[:sources])
    before = list(load_rule("timeline")().predict(task))
    unshipped()
    assert list(load_rule("timeline")().predict(task)) == before
    with pytest.raises(OSError, match=r"absent\.json"):
        list(load_rule("shipped")().predict(task))
