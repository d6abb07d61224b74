"""Whole-process time and memory of the commands, at today's size and at ten times the rows.

Run as `python benchmarks/speed.py` in an ordinary install, where the package has its bytecode.
"""

import csv
import itertools
import subprocess
import sys
import tempfile
import time
import timeit
from dataclasses import replace
from functools import partial
from pathlib import Path

import vrambench
from vrambench.bench.benchmark import open_suite
from vrambench.bench.suite import Suite, suite_files
from vrambench.bench.tasks import Task
from vrambench.dataset.model import Dataset
from vrambench.dataset.write import write_dataset
from vrambench.memory.forecast import forecast

_EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
_VRAMBENCH = (sys.executable, "-m", "vrambench")
# A child's peak size starts from its parent's, so a small process stands between.
_TIMER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def measure(title: str, *command: object, repeats: int = 5) -> None:
    """Print the least wall time of some runs, and the largest resident size of that one."""
    timed = [sys.executable, "-S", "-c", _TIMER, *map(str, command)]
    seconds, mib = min(tuple(map(float, subprocess.check_output(timed).split())) for _ in range(repeats))
    print(f"{title:48} {seconds:7.2f} s {mib:6.0f} MiB", flush=True)


def in_library() -> None:
    """One forecast, over every distinct job of the bundled release."""
    jobs = list({run.job for run in vrambench.load_dataset().runs})
    start = time.perf_counter()
    for job in jobs:
        forecast(job)
    print(f"{'one forecast in the library':48} {(time.perf_counter() - start) / len(jobs) * 1e3:7.2f} ms")


def searches() -> None:
    """Each search's CPU time, which a busy machine distorts less; the least of three."""
    prices = {"H100": 2.5, "H200": 3.5, "A100-80GB": 1.5}
    asked = {
        "--objective time": {"objective": "time"},
        "--objective cost": {"objective": "cost"},
        "--objective cost, three prices": {"objective": "cost", "prices": prices},
        "--maximize the response": {"maximize": "data.max_response_length"},
    }
    jobs = {
        "8B": ("qwen3_8b.sh", {}),
        "32B": ("dapo_32b.sh", {}),
        "235B": ("qwen3_30b_a3b.sh", {"model": "Qwen/Qwen3-235B-A22B", "gpus": 256}),
    }
    for (size, (script, flags)), (title, how) in itertools.product(jobs.items(), asked.items()):
        search = partial(vrambench.plan, _EXAMPLES / script, gpu="H100", **flags, **how)
        seconds = min(timeit.repeat(search, "gc.enable()", time.process_time, repeat=3, number=1))
        print(f"{f'plan {title}, {size}':48} {seconds:7.2f} s of CPU", flush=True)


def write_table(path: Path, rows: int) -> Path:
    """A run table in which no two rows are the same job."""
    settings = [
        each.settings for each in vrambench.load_dataset().configurations if each.panel == "benchmark"
    ]
    with path.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, ["run_id", *settings[0]])
        writer.writeheader()
        for number, row in zip(range(rows), itertools.cycle(settings)):
            utilization = float(row["vllm_gpu_memory_utilization"]) + number * 1e-7
            writer.writerow(row | {"run_id": f"run-{number}", "vllm_gpu_memory_utilization": utilization})
    return path


def write_copies(folder: Path, copies: int) -> Path:
    """The bundled measurements and tasks, several times over under new ids."""
    dataset, suite = open_suite(None)
    suffixes = [f"-{copy}" for copy in range(copies)]
    configurations = (
        replace(
            each,
            id=each.id + suffix,
            runs=tuple(
                replace(run, run_id=run.run_id + suffix, configuration_id=each.id + suffix)
                for run in each.runs
            ),
        )
        for each in dataset.configurations
        for suffix in suffixes
    )
    write_dataset(Dataset(tuple(configurations)), folder)
    (folder / "tasks").mkdir()
    tasks = tuple(_renamed(task, suffix) for task in suite.tasks for suffix in suffixes)
    for name, content in suite_files(Suite(tasks, None, ())).items():
        (folder / "tasks" / name).write_bytes(content)
    return folder


def _renamed(task: Task, suffix: str) -> Task:
    queries = tuple(
        replace(
            query,
            query_id=query.query_id + suffix,
            target=query.target + suffix,
            matched_source=query.matched_source and query.matched_source + suffix,
        )
        for query in task.queries
    )
    return replace(
        task,
        task_id=task.task_id + suffix,
        sources=tuple(each + suffix for each in task.sources),
        queries=queries,
    )


def main(folder: Path) -> None:
    """Print one line for each measurement."""
    in_library()
    measure('python -c "import pandas"', sys.executable, "-c", "import pandas", repeats=15)
    measure("predict --config c2", *_VRAMBENCH, "predict", "--config", "c2", repeats=15)
    measure("predict train.sh", *_VRAMBENCH, "predict", _EXAMPLES / "train.sh", "--gpu", "H100", repeats=15)
    plan = (*_VRAMBENCH, "plan", _EXAMPLES / "too_big.sh", "--gpu", "A100-80GB")
    measure("plan too_big.sh", *plan)
    measure("plan too_big.sh --min-gpus", *plan, "--min-gpus")
    searches()
    measure("leaderboard, from the stored predictions", *_VRAMBENCH, "leaderboard")
    for rows in (1444, 14440, 100_000):
        table = write_table(folder / "runs.csv", rows)
        measure(
            f"predict --table --json, {rows:,} rows",
            *_VRAMBENCH,
            "predict",
            "--table",
            table,
            "--json",
            repeats=1,
        )
    for copies in (1, 10):
        data, predictions = write_copies(folder / f"x{copies}", copies), folder / "predictions.jsonl"
        rule = ("baseline", "--rule", "timeline", "--data", str(data), "--output", str(predictions))
        subprocess.run([*_VRAMBENCH, *rule], stdout=subprocess.DEVNULL, check=True)
        measure(f"evaluate, {400 * copies:,} queries", *_VRAMBENCH, "evaluate", predictions, "--data", data)
        measure(
            f"leaderboard, every rule rerun, {copies} x",
            *_VRAMBENCH,
            "leaderboard",
            "--data",
            data,
            repeats=1,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
