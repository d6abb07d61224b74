"""A bundle, and its slices on machines that may be fresh each time."""

import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tarfile
import time
import venv
import zipfile
from importlib import metadata
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement

from tests.needs import need_modules
from tests.standins.offline import isolated
from tests.study.conftest import edit_json
from tests.study.machine import CRASHES, FITS, INTERRUPTED, write_attempt
from vrambench.errors import InputError
from vrambench.files.locations import bundled
from vrambench.study.matrix import Slot
from vrambench.study.offline import slices
from vrambench.study.offline.archive import pack_study
from vrambench.study.offline.slices import STOPPING_S, SliceOptions, in_order, run_slice
from vrambench.study.offline.start import PROVIDED
from vrambench.study.sealing import reseal_study

SHIPPED = bundled("protocols", "h100-trainer")
PYTHON = ".".join(platform.python_version_tuple()[:2])
RESULTS = "h100-trainer-results.tar.gz"


@pytest.fixture
def study(protocol, tmp_path):
    """The shipped design's first three settings."""
    folder = tmp_path / "home" / "h100-trainer"
    folder.mkdir(parents=True)
    shutil.copy(SHIPPED / "protocol.json", folder)
    edit_json(
        folder / "protocol.json", lambda it: it.update(jobs=it["jobs"][:3], predictors=["always_approve"])
    )
    protocol("seal", folder)
    return folder


@pytest.fixture
def run(study, machine, monkeypatch, tmp_path):
    """One slice, by default on a fresh machine with an empty output folder. Gives its results."""
    monkeypatch.setattr(slices, "_check_machine", lambda *_: None)
    (tmp_path / "study.tar.gz").write_bytes(pack_study(study, study.name))
    numbers = count()

    def one(resume=None, *, on=None, seconds=540, limit=None, begun_s_ago=0, code=0):
        number = next(numbers)
        options = SliceOptions(tmp_path / f"out{number}", seconds, resume=resume, limit=limit)
        folder = tmp_path / (on or f"machine{number}") / study.name
        assert run_slice(tmp_path / "study.tar.gz", folder, options, time.monotonic() - begun_s_ago) == code
        return options.output / RESULTS

    return one


def at_home(protocol, archive, folder):
    with tarfile.open(archive) as opened:
        opened.extractall(folder.parent, filter="data")
    results = protocol("collect", folder, "--json").json
    protocol("verify", folder)
    return results


def test_slices_on_fresh_and_warm_machines_run_each_slot_once(run, protocol, study, machine, capsys):
    results = run(limit=2)
    assert "Run this command again" in capsys.readouterr().out
    run(results, on="warm", limit=2)
    results = run(results, on="warm", limit=2)  # the machine has come further than the results given
    results = run(results)
    assert "The study has ended." in capsys.readouterr().out
    assert [name[-3:] for name in machine.ran] == ["151"] * 3 + ["152", "153"] * 3
    collected = at_home(protocol, run(results), study)
    assert (collected["recorded_attempts"], collected["counts"]["resolved_configurations"]) == (9, 3)


@given(st.integers(1, 6), st.lists(st.integers(0, 99), min_size=1, max_size=4, unique=True))
def test_every_setting_runs_before_any_is_repeated(settings, seeds):
    slots = [Slot(f"{key}-s{seed}", str(key), seed) for seed in seeds for key in range(settings)]
    ordered = in_order(slots)
    assert ordered[:settings] == slots[:settings] and set(ordered) == set(slots)
    repeats = [slot.configuration_id for slot in ordered[settings:]]
    assert repeats == sorted(repeats)


@pytest.mark.parametrize("number", [signal.SIGALRM, signal.SIGTERM])
def test_a_run_that_is_cut_is_on_record_and_runs_again(run, protocol, study, machine, capsys, number):
    def cut(request):
        try:
            if number == signal.SIGALRM:
                assert 0 < signal.getitimer(signal.ITIMER_REAL)[0] <= 540 - STOPPING_S
            signal.raise_signal(number)
        finally:
            write_attempt(request, INTERRUPTED)

    machine.script["bf16-4k-s151"] = [cut, FITS]
    results = run()
    assert len(machine.ran) == 2 and "bf16-4k-s151 was cut short" in capsys.readouterr().out
    collected = at_home(protocol, run(results), study)
    assert [row["attempts"] for row in collected["slots"]] == [1, 2, *[1] * 7]
    assert collected["counts"]["eligible_processes"] == 9


def test_a_machine_that_vanishes_in_a_run_leaves_its_launch_and_is_charged(
    run, protocol, study, machine, monkeypatch, tmp_path
):
    def vanishing(requests, redo, observer):
        observer.note("Measuring")
        shutil.copy(tmp_path / "out1" / RESULTS, tmp_path / "last.tar.gz")
        raise KeyboardInterrupt

    results = run(limit=1)
    with monkeypatch.context() as patch:
        patch.setattr(machine, "run", vanishing)
        run(results)
    collected = at_home(protocol, run(tmp_path / "last.tar.gz"), study)
    assert (collected["recorded_attempts"], collected["counts"]["eligible_processes"]) == (9, 9)
    assert "Launched without leaving a run" in protocol("verify", study).out
    assert json.loads((study / "slices.json").read_text())[1] >= 180


def test_no_run_starts_that_would_outlast_the_slice_or_the_total(run, machine, capsys):
    results = run(begun_s_ago=540 - STOPPING_S - 10)
    assert not machine.ran and "Run this command again" in capsys.readouterr().out
    results = run(results, begun_s_ago=470, limit=1)
    results = run(results, begun_s_ago=490)
    assert len(machine.ran) == 1 and "its 25 minutes leave room for no further run" in capsys.readouterr().out
    run(results)
    assert len(machine.ran) == 1


def test_a_broken_setup_costs_three_runs_and_no_slot(run, protocol, study, machine, capsys):
    machine.script["s151"] = [CRASHES, FITS]
    results = run(code=1)
    assert len(set(machine.ran)) == 3 and "ValueError: no such data" in capsys.readouterr().out
    assert at_home(protocol, run(results), study)["counts"]["eligible_processes"] == 9


def test_results_that_cannot_be_continued_are_refused_and_nothing_is_lost(run, study, protocol, tmp_path):
    ours, forked = run(on="here", limit=1), run(limit=1)
    (cut := tmp_path / "cut.tar.gz").write_bytes(ours.read_bytes()[:-200])
    protocol("seal", study, "--again")
    (resealed := tmp_path / "resealed.tar.gz").write_bytes(pack_study(study, study.name))
    (other := tmp_path / "other.tar.gz").write_bytes(pack_study(study, "other"))
    (study / "sealed/matrix.json").write_text("{}")
    (edited := tmp_path / "edited.tar.gz").write_bytes(pack_study(study, study.name))
    ledger = (tmp_path / "here" / study.name / "ledger.jsonl").read_bytes()
    for archive, message in {
        forked: "have gone on separately",
        cut: "is damaged",
        resealed: "another seal",
        other: "does not hold the study",
        edited: "was altered",
        tmp_path / "absent": "No such file",
    }.items():
        with pytest.raises(InputError, match=message):
            run(archive, on="here")
    assert (tmp_path / "here" / study.name / "ledger.jsonl").read_bytes() == ledger


def test_a_clock_that_is_behind_the_seal_is_refused(study, monkeypatch, tmp_path):
    monkeypatch.setattr("vrambench.study.layout.now_utc", lambda: "2999-01-01T00:00:00.000000+00:00")
    reseal_study(study)
    (tmp_path / "study.tar.gz").write_bytes(pack_study(study, study.name))
    with pytest.raises(InputError, match="before the seal"):
        run_slice(
            tmp_path / "study.tar.gz",
            tmp_path / "m" / study.name,
            SliceOptions(tmp_path, 540),
            time.monotonic(),
        )


@pytest.fixture
def bundle(protocol, study, monkeypatch, tmp_path):
    """With one small wheel in the place of the libraries, so that no package index is needed."""
    need_modules("pip")
    with zipfile.ZipFile(tmp_path / "carried-1-py3-none-any.whl", "w") as wheel:
        for name, text in {
            "carried/__init__.py": "",
            "carried/tests/test_all.py": "",
            "carried-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: carried\nVersion: 1\n",
            "carried-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "carried-1.dist-info/RECORD": "",
        }.items():
            wheel.writestr(name, text)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setattr("vrambench.study.offline.bundle._MACHINE", platform.machine())
    (study / "requirements.txt").write_text("carried==1\n")

    def build(python=PYTHON, code=0):
        return protocol("bundle", study, "-o", tmp_path / "b.pyz", "--python", python, "--json", code=code)

    return build


def test_a_bundle_is_refused_with_its_cause(bundle, protocol, study, sealed, monkeypatch, tmp_path):
    assert "needs vLLM or real weights" in protocol("bundle", sealed, "-o", tmp_path / "b.pyz", code=2).err
    monkeypatch.setattr("vrambench.study.offline.bundle.LIMIT_MIB", 0.1)
    assert "must stay under" in bundle(code=2).err
    (study / "requirements.txt").write_text("carried==2\n")
    assert "pip could not fetch" in bundle(code=2).err
    (study / "requirements.txt").unlink()
    assert "must list the packages" in bundle(code=2).err
    assert not (tmp_path / "b.pyz").exists()


def test_a_machine_that_lacks_what_the_bundle_needs_is_told_all_of_it(bundle, tmp_path):
    command = [sys.executable, "-I", "-S", bundle("3.99").json["path"], "--work", tmp_path / "work"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "is for Python 3.99" in done.stderr
    assert "lacks torch, transformers, accelerate, peft, nvidia-ml-py" in done.stderr


def bare_python(folder, names):
    """An environment that has only these of the installed packages, and what they require."""
    venv.create(folder, symlinks=True)
    site, seen = next(folder.glob("lib/python*/site-packages")), set()
    while names:
        package = metadata.distribution(names.pop())
        if package.name not in seen:
            seen.add(package.name)
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(package.locate_file(top))
            needs = map(Requirement, package.requires or ())
            names += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return folder / "bin" / "python"


@pytest.mark.slow
def test_the_whole_path_on_two_bare_offline_machines(bundle, protocol, study, tmp_path):
    need_modules("torch", "trl", "peft")
    pinned = [line for line in (SHIPPED / "requirements.txt").read_text().splitlines() if line[0] != "#"]
    installed = [name for pin in pinned if any(metadata.distributions(name=(name := Requirement(pin).name)))]
    python, built = bare_python(tmp_path / "bare", [*PROVIDED.values(), *installed]), bundle().json
    resume = []
    for machine in (tmp_path / "first", tmp_path / "second"):
        machine.mkdir()
        done = subprocess.run(
            isolated(python, built["path"], "--device", "cpu", "--limit", 1, *resume),
            cwd=machine,
            env={"PATH": os.environ["PATH"], "HOME": str(machine)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 and "s151: within_margin" in done.stdout, done.stdout + done.stderr
        resume = ["--resume", machine / "h100-trainer-rehearsal.tar.gz"]
    assert [path.name for path in machine.rglob("carried/*")] == ["__init__.py"]
    results = at_home(protocol, resume[1], study)
    assert [row["attempts"] for row in results["slots"]] == [1, 1, *[0] * 7]
    assert results["rehearsal"] and results["counts"]["completed_processes"] == 2
    protocol("verify", study, "--expect", built["seal_sha256"])
