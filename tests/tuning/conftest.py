import pytest

from tests.tuning.machine import SCRIPT, Runner
from vrambench.measure import campaign, preview


@pytest.fixture
def runner(monkeypatch, tmp_path):
    """A working folder with train.sh, on a machine that seems to have all that a trial needs."""
    (tmp_path / "train.sh").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(campaign, "measure", standin := Runner())
    monkeypatch.setattr(preview, "find_machine", lambda request: None)
    monkeypatch.setattr(preview, "missing_requirements", lambda request: [])
    return standin
