import tarfile
from pathlib import Path

import pytest


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The working folder holds what edbfa65 wrote; see record.py."""
    with tarfile.open(Path(__file__).with_name("stored.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / "stored")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path / "stored"
