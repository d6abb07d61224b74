"""What a measurement survives."""

import json
import os
import shutil
import signal
import sys

import psutil
import pytest

from tests.standins.offline import isolated
from vrambench.measure.store import find_runs, load_run

# A worker as Ray leaves them: in a session of its own, orphaned, and with none of the job's environment.
DAEMON = """
if not os.fork():
    os.setsid()
    say("daemon", subprocess.Popen(["/bin/sleep", "600"], env={}).pid)
    os._exit(0)
os.wait()
"""
WAITING = """
vrambench.stage("rollout"); gpu.use(7000)
while ",7500," not in open("out/attempt-1/trace.csv").read(): time.sleep(0.05)
say("tmp", os.environ["TMPDIR"]); say("job", os.getpid()); time.sleep(600)
"""


def gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_job_that_hangs_after_an_oom_and_ignores_sigterm_is_ended(bench):
    script = 'signal.signal(signal.SIGTERM, signal.SIG_IGN); say("job", os.getpid())'
    record = bench.record(script + '; print(OOM, end=""); time.sleep(600)', "--grace", 0.3)
    assert (record["state"], record["exit_code"]) == ("memory_failure", -9)
    assert gone(bench.heard("job"))


def test_a_job_that_catches_an_oom_and_goes_on_is_left_alone(bench):
    record = bench.record('print(OOM)\nfor _ in range(30): print("on"); time.sleep(0.05)', "--grace", 1)
    assert record["state"] == "within_margin"
    assert "reports that memory ran out" in record["warnings"][0]


def test_workers_left_behind_end_and_no_others(bench):
    bystander = bench.spawn(["/bin/sleep", "600"])
    record = bench.record(DAEMON)
    assert record["state"] == "within_margin"
    assert record["warnings"] == ["Processes that the job left behind were ended: 1."]
    assert gone(bench.heard("daemon"))
    assert bystander.poll() is None


def test_a_timeout_is_unresolved(bench):
    record = bench.record("time.sleep(600)", "--timeout", 0.3)
    assert (record["state"], record["failure_kind"]) == ("unresolved", "timeout")


def test_ctrl_c_ends_the_job_and_keeps_what_was_recorded(bench):
    runner = bench.start(DAEMON + WAITING)
    job = bench.heard("job")
    os.killpg(runner.pid, signal.SIGINT)
    assert bench.finish(runner).returncode == 130
    record = bench.stored()
    assert (record["state"], record["failure_kind"]) == ("unresolved", "interrupted")
    assert record["stages"]["rollout"]["peak_mib"] == 7500
    assert gone(job)
    assert gone(bench.heard("daemon"))


def test_after_kill_9_of_the_runner_the_job_ends_and_is_recorded(bench):
    runner = bench.start(DAEMON + WAITING)
    job = bench.heard("job")
    assert load_run(bench.output / "attempt-1").running
    os.killpg(runner.pid, signal.SIGKILL)
    bench.until(lambda: bench.stored()["ended_at"])
    assert (bench.stored()["state"], bench.stored()["observed_peak_mib"]) == ("unresolved", 7500)
    assert gone(job)
    assert gone(bench.heard("daemon"))
    assert not os.path.lexists(bench.heard("tmp"))


@pytest.mark.parametrize(("helper", "kind"), [("supervisor", "torn"), ("sampler", "sampler_failed")])
def test_if_a_helper_is_killed_the_job_ends_unresolved(bench, helper, kind):
    runner = bench.start(WAITING, "--json")
    job = bench.heard("job")
    below = psutil.Process(runner.pid).children(recursive=True)
    (victim,) = (process for process in below if f"vrambench.measure.{helper}" in process.cmdline())
    victim.kill()
    record = json.loads(bench.finish(runner).stdout)
    assert (record["state"], record["failure_kind"]) == ("unresolved", kind)
    assert gone(job)


def test_when_all_of_vrambench_is_killed_the_job_ends_and_the_torn_run_is_made_again(bench):
    script = 'if os.path.exists("job"): sys.exit()' + WAITING
    runner = bench.start(script)
    job = int(bench.heard("job"))
    everything = [psutil.Process(runner.pid), *psutil.Process(runner.pid).children(recursive=True)]
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in everything:
            if process.pid != job:
                action(process)
    bench.until(lambda: all(gone(process.pid) for process in everything))
    shutil.rmtree(bench.heard("tmp"))

    assert (bench.stored()["state"], bench.stored()["failure_kind"]) == ("unresolved", "torn")
    torn = load_run(bench.output / "attempt-1")
    assert (torn.running, torn.record.state, torn.record.observed_peak_mib) == (False, "unresolved", 7500)
    assert bench.record(script, "--resume")["attempt"] == 2
    assert [run.record.state for run in find_runs([bench.output])] == ["unresolved", "within_margin"]


def test_a_gpu_that_falls_off_the_bus_is_never_a_memory_failure(bench):
    record = bench.record('hold(5000); print(OOM); gpu.set(1, "lost", 1); time.sleep(600)')
    assert (record["state"], record["failure_kind"]) == ("unresolved", "gpu_lost")
    assert record["observed_peak_mib"] == 5500
    done = bench.run("pass")
    assert done.returncode == 2
    assert "GPU 1 does not answer" in done.stderr


def test_on_a_full_disk_the_outcome_is_still_written(bench):
    bench.output.mkdir()
    flood = bench.command('hold(5000)\nwhile True: print("x" * 1000)', "--json")
    shell = 'mount -t tmpfs -o size=1m none out && "$@" && cp -r out kept && cat /dev/zero > out/fill; "$@"'
    done = bench.finish(bench.spawn(isolated("sh", "-c", shell, "sh", *flood)))
    (kept,) = find_runs([bench.folder / "kept"])
    assert (kept.record.state, kept.record.failure_kind) == ("unresolved", "disk_full")
    assert kept.record.observed_peak_mib == 5500
    assert kept.record.ended_at is not None
    # The second run found the disk full from the start.
    assert done.returncode == 2
    assert "No space left on device" in done.stderr.splitlines()[-1]


def test_two_runners_on_one_gpu_take_turns(bench):
    script = 'os.mkdir("busy"); hold(2000, seconds=0.7); os.rmdir("busy")'
    runners = [bench.start(script, "--json") for _ in range(2)]
    records = [json.loads(bench.finish(runner).stdout) for runner in runners]
    assert sorted(record["attempt"] for record in records) == [1, 2]
    assert [record["state"] for record in records] == ["within_margin"] * 2


def test_two_runners_on_two_gpus_have_their_own_folders_and_ports(bench):
    script = """
me = os.environ["CUDA_VISIBLE_DEVICES"]
say("on" + me, os.environ["TMPDIR"] + " " + os.environ["MASTER_PORT"])
while not (os.path.exists("on0") and os.path.exists("on1")): time.sleep(0.02)
"""
    runners = [bench.start(script, CUDA_VISIBLE_DEVICES=device) for device in "01"]
    assert [bench.finish(runner).returncode for runner in runners] == [0, 0]
    assert len({*bench.heard("on0").split(), *bench.heard("on1").split()}) == 4


def test_two_runners_of_one_grid_run_each_seed_once(bench):
    script = 'open("ran", "a").write(os.environ["VRAMBENCH_SEED"])'
    runners = [bench.start(script, "--seed", 1, 2, CUDA_VISIBLE_DEVICES=device) for device in "01"]
    assert [bench.finish(runner).returncode for runner in runners] == [0, 0]
    assert sorted(bench.heard("ran")) == ["1", "2"]
    assert len(find_runs([bench.output])) == 2


def test_a_file_that_is_no_program_is_recorded_as_not_started(bench):
    (script := bench.folder / "train").write_text(f"#!{sys.executable}-absent\n")
    script.chmod(0o755)
    record = bench.record(None, "--", "./train")
    assert (record["state"], record["failure_kind"]) == ("unresolved", "not_started")
