"""Runs in the terminal."""

from tests.measure.evidence import OOM, study_job, write_run
from vrambench.measure.progress import Progress
from vrambench.measure.store import load_run
from vrambench.report.run import live_progress, print_run, print_runs


def test_a_failure_shows_its_evidence_and_what_a_trl_run_left_out(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    asked = {"job": study_job(framework="trl"), "provenance": {"unmodelled": ["load_in_4bit"]}}
    stored = load_run(write_run(tmp_path, code=1, log=OOM, steps_done=1, **asked))
    print_run(stored)
    print_runs([stored])
    out = capsys.readouterr().out
    assert "Ran out of GPU memory (torch_oom, in actor_update): peak 29.30 of 40.00 GiB" in out
    assert OOM in out
    assert "1 of 2 steps done" in out
    assert "Left out of this run: load_in_4bit" in out
    assert out.split()[-3:] == ["memory_failure", "29.30", "torch_oom"]


def test_a_terminal_sees_every_change_and_a_file_each_stage_once(capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for terminal in ("1", "0"):
        monkeypatch.setenv("TTY_COMPATIBLE", terminal)
        with live_progress() as observer:
            for used_mib in (1000, 2000):
                observer.progress(Progress("rollout", 1, 2, used_mib, 3000, 40960, "", ended=False))
        err = capsys.readouterr().err
        assert "rollout  step 2/2  now 1.0 GiB  peak 2.9 of 40.0 GiB" in err
        assert ("now 2.0 GiB" in err) == (terminal == "1")
