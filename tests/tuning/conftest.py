import pytest

from tests.tuning.machine import SCRIPT, Runner
from vrambench.measure import campaign, preflight


@pytest.fixture
def runner(monkeypatch, tmp_path):
    """A working folder with train.sh, on a machine that seems to have all that a trial needs."""
    (tmp_path / "train.sh").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(campaign, "measure", standin := Runner())
    monkeypatch.setattr(preflight, "find_machine", lambda request: None)
    monkeypatch.setenv(preflight.SKIP_VARIABLE, ",".join((*preflight.CHECKS, "host_memory,disk,model,data")))
    return standin
