"""Convert the RLVRAMBench study's tables of stage times to the bundled file.

python -m benchmarks.import_times FOLDER    # which holds timing_a100.csv and timing_mi250x.csv
"""

import csv
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from vrambench.catalog.devices import DEVICES
from vrambench.catalog.models import resolve_model
from vrambench.catalog.study import DEFAULT_GPU, study_job
from vrambench.catalog.workloads import WORKLOADS
from vrambench.dataset.load import load_dataset
from vrambench.dataset.times import STUDY_FILE, logged_seconds
from vrambench.files.locations import bundled
from vrambench.spec import Job, codec

_COUNTS = {
    "trainer.micro_batch": "actor_micro_batch",
    "trainer.logprob_micro_batch": "rollout_logprob_micro_batch",
    "trainer.reference_micro_batch": "ref_logprob_micro_batch",
    "schedule.steps": "total_training_steps",
}
_SWITCHES = {"trainer.param_offload": "parameter_offload", "rollout.sleep": "free_cache_engine"}


def _a100_job(row: dict[str, str]) -> Job:
    """These runs are in no other table. They are the study's usual job, but for these columns."""
    model, workload = resolve_model(row["model_id"])[0], WORKLOADS[row["workload"]]
    return study_job("c2", model, DEVICES[DEFAULT_GPU], int(row["gpu_count"]), workload).changed(
        {path: int(row[column]) for path, column in _COUNTS.items()}
        | {path: row[column] == "True" for path, column in _SWITCHES.items()}
        | {"rollout.utilization": float(row["vllm_gpu_memory_utilization"])}
    )


def lines(folder: Path) -> Iterator[str]:
    """One for each job."""
    released = {run.run_id: run.job for run in load_dataset().runs}
    settings: dict[Job, dict[str, dict[str, float]]] = defaultdict(dict)
    for name in ("timing_a100.csv", "timing_mi250x.csv"):
        for row in csv.DictReader((folder / name).read_text(encoding="utf-8").splitlines()):
            job = released.get(row["run_id"]) or _a100_job(row)
            timing = {key: float(cell) for key, cell in row.items() if key.endswith("_s") and cell}
            settings[job][row["run_id"]] = logged_seconds(timing)
    for job, runs in settings.items():
        yield json.dumps({"format_version": 1, "job": codec.encode(job), "runs": runs}, separators=",:")


if __name__ == "__main__":
    bundled(*STUDY_FILE).write_text("\n".join(lines(Path(sys.argv[1]))) + "\n", encoding="utf-8")
