"""The variables that Slurm would set from a batch script's `#SBATCH` lines."""

import re

from vrambench.shell import variables
from vrambench.shell.state import Shell

_SIZE = r"([0-9]{1,9}(?:\.[0-9]{1,3})?(?:[KMGTkmgt]i?[Bb]?)?)"
# From "Output environment variables" in sbatch's manual.
_DIRECTIVES = {
    r"(?:--nodes[= ]|-N ?)([0-9]+)": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    r"--gpus-per-node[= ]((?:[\w-]+:)?[0-9]+)": ("SLURM_GPUS_PER_NODE",),
    r"(?:--gpus-per-node[= ]|--gres[= ]gpu:)(?:[\w-]+:)?([0-9]+)": ("SLURM_GPUS_ON_NODE",),
    r"(?:--gpus[= ]|-G ?)(?:[\w-]+:)?([0-9]+)": ("SLURM_GPUS",),
    r"(?:--ntasks[= ]|-n ?)([0-9]+)": ("SLURM_NTASKS",),
    r"--ntasks-per-node[= ]([0-9]+)": ("SLURM_NTASKS_PER_NODE",),
    r"(?:--cpus-per-task[= ]|-c ?)([0-9]+)": ("SLURM_CPUS_PER_TASK",),
    r"--cpus-per-gpu[= ]([0-9]+)": ("SLURM_CPUS_PER_GPU",),
    rf"--mem[= ] *{_SIZE}": ("SLURM_MEM_PER_NODE",),
    rf"--mem-per-gpu[= ] *{_SIZE}": ("SLURM_MEM_PER_GPU",),
    rf"--mem-per-cpu[= ] *{_SIZE}": ("SLURM_MEM_PER_CPU",),
}


def size_mib(text: str) -> int:
    """Slurm's sizes are in powers of 1,024, and in MiB without a suffix."""
    found = re.fullmatch(_SIZE, text)
    if found is None:
        raise ValueError(text)
    digits = text.rstrip("KMGTkmgtiBb")
    return int(float(digits) * 1024.0 ** ("KMGT".index((text[len(digits) :] or "M")[0].upper()) - 1))


def variables_of(options: str) -> dict[str, str]:
    """What Slurm would set for these options of `sbatch`, `salloc` or `srun`."""
    options = " " + re.sub("[\"']", "", options)
    found: dict[str, str] = {}
    for pattern, names in _DIRECTIVES.items():
        for value in re.findall(rf"\s{pattern}(?!\S)", options)[-1:]:
            found |= dict.fromkeys(names, str(size_mib(value)) if "--mem" in pattern else value)
    return found


def apply_directives(shell: Shell, text: str) -> None:
    # Slurm stops looking at the first command.
    header = re.match(r"(?:\s++|#[^\n]*+)*+", text[:20_000])
    options = " ".join(re.findall(r"(?m)^[ \t]*#SBATCH([^#\n]*)", header[0])) if header else ""
    for name, value in variables_of(options).items() if options else ():
        if name not in shell.env:
            variables.store(shell, name, {"0": value}, "x")
            shell.notes.gather("Taken from the #SBATCH lines: {}.", f"{name}={value}")
