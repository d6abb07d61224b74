"""The variables that Slurm would set from a batch script's `#SBATCH` lines."""

import re

from vrambench.frameworks.shell import variables
from vrambench.frameworks.shell.state import Shell

# From "Output environment variables" in sbatch's manual.
_DIRECTIVES = {
    r"(?:--nodes[= ]|-N ?)([0-9]+)": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    r"--gpus-per-node[= ]((?:[\w-]+:)?[0-9]+)": ("SLURM_GPUS_PER_NODE",),
    r"(?:--gpus-per-node[= ]|--gres[= ]gpu:)(?:[\w-]+:)?([0-9]+)": ("SLURM_GPUS_ON_NODE",),
    r"(?:--gpus[= ]|-G ?)([0-9]+)": ("SLURM_GPUS",),
    r"(?:--ntasks[= ]|-n ?)([0-9]+)": ("SLURM_NTASKS",),
    r"--ntasks-per-node[= ]([0-9]+)": ("SLURM_NTASKS_PER_NODE",),
    r"(?:--cpus-per-task[= ]|-c ?)([0-9]+)": ("SLURM_CPUS_PER_TASK",),
}


def apply_directives(shell: Shell, text: str) -> None:
    # Slurm stops looking at the first command.
    header = re.match(r"(?:\s++|#[^\n]*+)*+", text[:20_000])
    options = " ".join(re.findall(r"(?m)^#SBATCH([^#\n]*)", header[0])) if header else ""
    for pattern, names in _DIRECTIVES.items() if options else ():
        values = re.findall(rf"\s{pattern}(?!\S)", options)
        for name in names:
            if values and name not in shell.env:
                variables.store(shell, name, {"0": values[-1]}, "x")
                shell.notes.gather("Taken from the #SBATCH lines: {}.", f"{name}={values[-1]}")
