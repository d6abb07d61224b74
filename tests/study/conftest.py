import json
import shutil
from pathlib import Path

import pytest

from tests.needs import need_programs
from tests.study.authority import Authority
from tests.study.machine import CRASHES, CROWDED, FITS, LOSES_SAMPLER, OUT_OF_MEMORY, Machine
from vrambench.cli.main import main

GRID = ("--gpu", "A100-40GB", "--name", "est", "--predictor", "always_approve")


@pytest.fixture
def protocol(cli):
    """`protocol("seal", folder)`, which must exit with `code`."""

    def run(*arguments, code=0):
        result = cli("protocol", *arguments)
        assert result.code == code, result.out + result.err
        return result

    return run


@pytest.fixture
def machine(monkeypatch):
    return Machine().stand_in(monkeypatch)


@pytest.fixture
def design(protocol, tmp_path):
    """One configuration and three seeds, not yet sealed."""
    protocol("new", tmp_path / "study", *GRID, "--config", "c2")
    return tmp_path / "study"


@pytest.fixture
def sealed(protocol, design):
    protocol("seal", design)
    return design


@pytest.fixture(scope="session")
def authority_of_all(tmp_path_factory):
    need_programs("openssl")
    with Authority(tmp_path_factory.mktemp("authority")).serving() as authority:
        yield authority


@pytest.fixture
def authority(authority_of_all, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    authority_of_all.answer, authority_of_all.queries = authority_of_all.sign, []
    return authority_of_all


@pytest.fixture(scope="session")
def finished_once(tmp_path_factory):
    """c1 fits after a replacement, c2 is above the margin, c3 fails, c4 is unresolved with one failure."""
    home = tmp_path_factory.mktemp("finished")
    folder, mine = home / "study", home / "mine.csv"
    mine.write_text(
        "query_id,predicted_state,predicted_peak_mib\n"
        "est-qwen25-3b-gsm8k-c1,within_margin,29000\nest-qwen25-3b-gsm8k-c2,above_margin,40500\n"
        "est-qwen25-3b-gsm8k-c3,memory_failure,\nest-qwen25-3b-gsm8k-c4,memory_failure,\n"
    )
    script = {"c1-s151": [LOSES_SAMPLER, FITS], "c2-s152": [CROWDED], "c3": [OUT_OF_MEMORY]}
    script |= {"c4-s151": [OUT_OF_MEMORY], "c4": [CRASHES]}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("VRAMBENCH_HOME", str(home))
        Machine(script).stand_in(monkeypatch)
        for arguments in (
            ("new", folder, *GRID, "--config", "c1,c2,c3,c4"),
            ("seal", folder, "--predictions", mine, "--model-file", f"mine={mine}"),
            ("amend", folder, "timeout_s=7200", "--reason", "a slow disk"),
            ("run", folder),
            ("collect", folder),
        ):
            assert main(["protocol", *map(str, arguments)]) == 0
    return folder


@pytest.fixture
def finished(finished_once, tmp_path):
    return Path(shutil.copytree(finished_once, tmp_path / "study"))


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document, indent=2) + "\n")


def ledger_of(folder):
    return [json.loads(line) for line in (folder / "ledger.jsonl").read_text().splitlines()]


def snapshot(folder):
    """The bytes of every file but the locks."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and not path.name.endswith(".lock"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
