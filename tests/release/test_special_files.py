"""A stored file that is a pipe or a device is refused, and never waited for."""

import os

import pytest

from tests.release.evidence import tree, write_study
from vrambench.errors import InputError
from vrambench.measure.store import load_run


def each_replaced(folder, make):
    for name, data in tree(folder).items():
        if not name.startswith("."):
            (path := folder / name).unlink()
            make(path)
            yield path
            path.unlink()
            path.write_bytes(data)


@pytest.fixture(params=[os.mkfifo, lambda path: path.symlink_to("/dev/zero")], ids=["pipe", "device"])
def make(request):
    return request.param


def test_in_a_study(cli, tmp_path, make):
    folder = write_study(tmp_path / "study", slots=1)
    for path in each_replaced(folder, make):
        result = cli("protocol", "verify", folder)
        assert result.code and path.name in result.out + result.err


def test_in_a_run(cli, tmp_path, make):
    (folder,) = write_study(tmp_path / "study", slots=1).glob("runs/*/attempt-1")
    for path in each_replaced(folder, make):
        with pytest.raises(InputError, match=f"{path.name} is a pipe or a device"):
            load_run(folder)
        for command in ("report", "calibrate"):
            assert "a pipe or a device" in cli(command, folder / "run.json").err


def test_in_a_release(cli, release, make):
    for path in each_replaced(release, make):
        assert cli("release", "verify", release).code, path
