"""The files in a run's folder."""

from pathlib import Path

RECORD = "run.json"
LOG = "log.txt"
MARKS = "marks.jsonl"
ENDING = "exit.json"
WORK = ".work"  # only while it runs: what is too large for a temporary folder, such as a checkpoint


def trace_path(folder: Path, node: int = 0) -> Path:
    """Where a node's samples go."""
    return folder / (f"trace-{node}.csv" if node else "trace.csv")


def trace_paths(folder: Path) -> list[Path]:
    """The traces that are there, in the order of their nodes."""
    paths: list[Path] = []
    while (path := trace_path(folder, len(paths))).is_file():
        paths.append(path)
    return paths
