"""Time and peak memory of archiving: `python benchmarks/archive.py [FILES [MEGABYTES]]`.

Made-up runs, by default 21,000 files and 1 GB, are archived with `tar | zstd` and hashed with `sha256sum`.
Then vrambench builds and verifies their archive, which must take at most twice as long. Last, the commands
make and verify a whole release of them, which also checks every record and searches every byte for names.
"""

import os
import random
import subprocess
import sys
import time
from dataclasses import replace
from multiprocessing import Process
from pathlib import Path
from tempfile import TemporaryDirectory

from vrambench.files.atomic import json_text

FILES_PER_RUN = 5
ARCHIVE = """
import sys
from pathlib import Path
from vrambench.release.archive import Member, read_archive, write_archive
from vrambench.release.folders import contents
from vrambench.release.manifest import MANIFEST, FileHash, manifest_bytes
runs, archive = Path("runs"), Path("ours.tar.zst")
entries, written = write_archive(archive, {name: Member(runs / name) for name in contents(runs)})
assert read_archive(archive, entries | {MANIFEST: FileHash.of(manifest_bytes(entries))}) == written
"""
REFERENCE = "tar -cf - runs | zstd -q -o theirs.tar.zst && find runs -type f -exec sha256sum {} + > sums"
VRAMBENCH = (sys.executable, "-m", "vrambench", "release")


def log_line(draw: random.Random) -> str:
    """As verl prints a step; now and then, a warning with a path."""
    if draw.random() < 0.02:
        return f"/home/ada/venv/lib/torch/cuda/memory.py:{draw.randrange(999)}: UserWarning on gpu-017\n"
    figures = " - ".join(
        f"{name}:{draw.random():.6f}" for name in ["actor/pg_loss", "perf/time_per_step"] * 4
    )
    return f"\x1b[36m(TaskRunner pid={draw.randrange(10**5)})\x1b[0m {figures}\n"


def trace_line(draw: random.Random) -> str:
    """One row of samples."""
    time_s = 1.79e9 + draw.random() * 1e4
    return f"{time_s:.4f},{time_s + 0.2:.4f},5,{draw.randrange(10**5)},{draw.randrange(40000)}\n"


def make_runs(folder: Path, count: int, run_bytes: int) -> None:
    """Each has its own draw of lines, so that no two files are alike."""
    from vrambench.dataset.load import load_dataset
    from vrambench.measure.record import Environment, Record
    from vrambench.spec import State

    draw = random.Random(0)
    logs, rows = [log_line(draw) for _ in range(200_000)], [trace_line(draw) for _ in range(200_000)]
    first = Record(
        state=State.WITHIN_MARGIN,
        observed_peak_mib=1000,
        run_id="",
        request_id="made-up",
        attempt=1,
        rehearsal=False,
        job=load_dataset().runs[0].job,
        command=("/home/ada/venv/bin/python", "train.py"),
        interval_ms=50,
        margin_mib=2048,
        started_at="2026-01-01T00:00:00.000000+00:00",
        ended_at="2026-01-01T00:05:00.000000+00:00",
        environment=Environment("gpu-017", "Linux", "3.11", 8, 65536, {}, {}, {}),
    )
    log_count, row_count = (round(run_bytes / 2 * len(part) / sum(map(len, part))) for part in (logs, rows))
    for number in range(count):
        run = folder / f"run-{number}"
        run.mkdir(parents=True)
        (run / "run.json").write_text(json_text(replace(first, run_id=run.name, seed=number).to_dict()))
        size = (run / "log.txt").write_text("".join(draw.choices(logs, k=log_count)))
        (run / "trace.csv").write_text("".join(draw.choices(rows, k=row_count)))
        (run / "marks.jsonl").write_text(f'{{"stage": "rollout", "time_s": {number}}}\n')
        (run / "exit.json").write_text(json_text({"format_version": 1, "cause": "exited", "log_bytes": size}))


def timed(name: str, folder: Path, *command: str) -> float:
    """Run a command in a fresh process, print its row, and give its seconds."""
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - started
    if status:
        raise SystemExit(f"{name} failed")
    print(f"{name:<32}{seconds:8.1f}{usage.ru_utime + usage.ru_stime:8.1f}{usage.ru_maxrss / 1024:10.0f}")
    return seconds


def main() -> None:
    files = int(sys.argv[1]) if len(sys.argv) > 1 else 21_000
    megabytes = int(sys.argv[2]) if len(sys.argv) > 2 else 1000
    runs = max(1, files // FILES_PER_RUN)
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # In a child, since every later one would inherit this process's peak memory.
        maker = Process(target=make_runs, args=(folder / "runs", runs, megabytes * 10**6 // runs))
        maker.start()
        maker.join()
        os.sync()
        sizes = [path.stat().st_size for path in folder.glob("runs/*/*")]
        print(f"{f'{len(sizes):,} files, {sum(sizes) / 1e6:,.0f} MB':<32}  wall s   CPU s  peak MiB")
        reference = timed("tar | zstd, and sha256sum", folder, "sh", "-c", REFERENCE)
        ours = timed("build and verify the archive", folder, sys.executable, "-c", ARCHIVE)
        whole = timed("release build", folder, *VRAMBENCH, "build", "--output", "release", "runs")
        whole += timed("release verify", folder, *VRAMBENCH, "verify", "release")
    print(f"The archive takes {ours / reference:.2f} times as long; the release, {whole / reference:.2f}.")
    if ours > 2 * reference:
        raise SystemExit("the archive took more than twice as long")


if __name__ == "__main__":
    main()
