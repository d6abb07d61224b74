"""What lies around the command: sourced files, other scripts, Slurm, variables and notebooks."""

import json
import os
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.frameworks.readers.inputs import FIXED, ROLLOUT, job_of, read, said, script
from tests.frameworks.readers.test_hydra_defaults import write
from vrambench.errors import InputError

JOB = script(*FIXED, ROLLOUT + "n=${N:-2}")
PLAIN = script(*FIXED)
GIB = 1024


@pytest.mark.parametrize(
    ("before", "files"),
    [
        ("source ./a.env", {"a.env": "export N=8\r\n"}),
        ("set -a; . .env; set +a", {".env": "N=8"}),
        ('source "$(dirname "$0")/lib/a.sh"', {"lib/a.sh": "N=8"}),
        ('D=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd); . $D/a.sh', {"../a.sh": "N=8"}),
        ('. "$(dirname "$(readlink -f "$0")")/a.sh"', {"a.sh": "N=8"}),
        ('cd "$(dirname "$0")/lib"; . ./a.sh', {"lib/a.sh": "N=8", "a.sh": "N=1"}),
        (". $SLURM_SUBMIT_DIR/a.sh", {"a.sh": "N=8"}),
        ("[ -f a.env ] && source a.env", {"a.env": "N=8"}),
        (". lib/a.sh", {"lib/a.sh": '. "${BASH_SOURCE%/*}/b.sh"', "lib/b.sh": "N=8", "b.sh": "N=1"}),
        (". a.sh 8", {"a.sh": "N=$1; return; N=1"}),
        (". a.sh; large", {"a.sh": "large() { N=8; }"}),
        (". a.sh", {"a.sh": '[ -n "$SEEN" ] && return; SEEN=1; . a.sh; N=8'}),
        (". profiles/secondary.sh", {"profiles/secondary.sh": "N=8"}),
    ],
)
def test_a_sourced_file_is_read(tmp_path, before, files):
    write(tmp_path / "job", {"run.sh": f"{before}\n{JOB}"} | files)
    reading = read(source=tmp_path / "job/run.sh")
    assert (reading.job.rollout.samples, reading.unmodelled) == (8, ())


@pytest.mark.parametrize(
    "before",
    [
        "source absent.env",
        "source set_env.sh",
        "[ -f absent.env ] && . absent.env",
        "source broken.sh",
        "source pipe",
        "source /dev/zero",
        "source <(python settings.py)",
        'eval "$(python settings.py)"',
        "export $(grep -v '^#' .env | xargs)",
        "source ~/.bashrc",
    ],
)
def test_settings_that_cannot_be_read_are_unmodelled(tmp_path, before):
    write(tmp_path, {"run.sh": f"{before}\n{JOB}", "broken.sh": "if then"})
    os.mkfifo(tmp_path / "pipe")
    (sentence,) = read(source=tmp_path / "run.sh").unmodelled
    assert "(line 1)" in sentence


@pytest.mark.parametrize(
    "before",
    [
        "source ~/.bashrc; export PYTHONPATH=${PYTHONPATH:-.}",
        "source activate verl",
        ". $VENV/bin/activate",
        'source "$(conda info --base)/etc/profile.d/conda.sh"',
        'eval "$(conda shell.bash hook)"',
        "source /usr/share/lmod/lmod/init/bash; module load cuda",
        "while sleep 5; do nvidia-smi >> log; done &",
        "while sleep $EVERY; do free; done > log &",
        "( while true; do nvidia-smi; done | tee log ) &",
        "watch() { until false; do free; done; }; watch &",
        "for ((i=0; i<999999; i++)); do free; done &",
    ],
)
def test_tools_and_monitors_change_nothing(before):
    reading = read(f"{before}\n{PLAIN}")
    assert (reading.job, reading.unmodelled) == (job_of(PLAIN), ())


def test_a_sourced_file_is_named_bounded_and_not_run(tmp_path):
    write(
        tmp_path, {"run.sh": f". a.sh\n{JOB}", "a.sh": f"touch {tmp_path}/ran\nN=$(nproc)", "b.sh": ". b.sh"}
    )
    with pytest.raises(InputError, match=r"on line 2 of \S*a\.sh; set it with --env N"):
        read(source=tmp_path / "run.sh")
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match="too deeply"):
        read(source=tmp_path / "b.sh")


def test_a_script_that_starts_the_job_is_followed(tmp_path):
    write(tmp_path, {"run.sh": f"N=8 bash inner.sh {ROLLOUT}max_num_seqs=7", "inner.sh": JOB[:-1] + ' "$@"'})
    rollout = job_of(source=tmp_path / "run.sh").rollout
    assert (rollout.samples, rollout.max_num_seqs) == (8, 7)
    assert "absent.sh" in read(f"bash absent.sh {' '.join(FIXED)}").unmodelled[0]


def test_a_script_may_resubmit_itself_or_run_a_sweep(tmp_path):
    again = 'if [ -z "$SLURM_JOB_ID" ]; then sbatch "$0"; exit; fi\nbash odd.sh\n'
    sweep = "for n in {8..200}; do N=$n bash run.sh; done"
    write(tmp_path, {"run.sh": again + JOB, "odd.sh": "if grpo", "sweep.sh": sweep})
    assert job_of(source=tmp_path / "run.sh") == job_of(JOB)
    reading = read(source=tmp_path / "sweep.sh")
    assert reading.job.rollout.samples == 8
    assert "more jobs" in reading.unmodelled[0]


@pytest.mark.parametrize(
    ("before", "mib"),
    [
        ("#SBATCH --mem=200G\n", 200 * GIB),
        ("#SBATCH --mem 1T  # all\n", 1024 * GIB),
        ('#SBATCH --mem="64gb"\n', 64 * GIB),
        ("#SBATCH --mem=64000\n", 64000),
        ("#SBATCH --mem=0\n", None),
        ("##SBATCH --mem=1G\n", None),
        ("set -e\n#SBATCH --mem=1G\n", None),
        ("#SBATCH --mem-per-gpu=50G\n", 200 * GIB),
        ("#SBATCH --mem-per-gpu=50G --gres=gpu:h100:8\n", 400 * GIB),
        ("#SBATCH --mem-per-cpu=2G -c 8 --ntasks-per-node=4\n", 64 * GIB),
        ("#SBATCH --mem-per-cpu=2G --cpus-per-gpu=8\n", 64 * GIB),
        ("#SBATCH --mem=200G\nsrun --mem-per-gpu 10G ", 40 * GIB),
        ("#SBATCH --mem=200G\nsrun ray start --head &\nsrun --mem=1G ", 200 * GIB),
        ("srun --mem=90G ray start --head &\nsrun --mem=1G ", 90 * GIB),
        ("docker run --memory=32g image ", 32 * GIB),
    ],
)
def test_the_memory_that_is_asked_for_is_the_hosts(before, mib):
    assert job_of(before + PLAIN).host_memory_mib == mib
    assert job_of(before + PLAIN, host_memory="3GB").host_memory_mib == 3 * GIB


@pytest.mark.parametrize(
    ("variable", "takes_more"),
    [
        ("PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", False),
        ("PYTORCH_ALLOC_CONF=expandable_segments:True,roundup_power2_divisions:1", True),
        ("NCCL_BUFFSIZE=33554432", True),
        ("CUDA_MODULE_LOADING=EAGER", True),
    ],
)
def test_a_variable_counts_however_it_is_given(variable, takes_more):
    name, value = variable.split("=")
    ray = f"ray job submit --runtime-env-json='{json.dumps({'env_vars': {name: value}})}' -- "
    for reading in (
        read(f"export {variable}\n{PLAIN}"),
        read(None, *FIXED, env={name: value}),
        read(PLAIN, f"+ray_kwargs.ray_init.runtime_env.env_vars.{name}='{value}'"),
        read(ray + PLAIN),
    ):
        assert (variable in " ".join(reading.unmodelled), variable in said(reading)) == (
            takes_more,
            not takes_more,
        )


CELL = "!python3 -m verl.trainer.main_ppo \\\n" + "\\\n".join(FIXED)


def notebook(*cells):
    listed = [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "It's"}, *listed], "nbformat": 4})


@pytest.mark.parametrize(
    "text",
    [
        f"{CELL}\\\n{ROLLOUT}n=8",
        f"import os\nn = 8  # it's enough\n!pip install verl\n{CELL} {ROLLOUT}n={{n}}\nprint('done')",
        f"%env N=8\n{CELL} {ROLLOUT}n=$N",
        f"%%bash\nN=8\n{JOB}",
        notebook("import os\nos.environ['N'] = '8'", f"%%bash\n{JOB}", "print('it\\'s done')"),
    ],
)
def test_a_notebook_is_read_as_ipython_would(text):
    assert job_of(text) == job_of(PLAIN, f"{ROLLOUT}n=8")


def test_what_python_computes_is_not_guessed():
    with pytest.raises(InputError, match="--env n=VALUE"):
        read(f"n = 2\nn *= count()\n{CELL} {ROLLOUT}n={{n}}")
    started = f"import subprocess\nsubprocess.run(['python', '-m', 'verl.trainer.main_ppo', *{list(FIXED)}])"
    assert job_of(started) == job_of(CELL)


_PIECES = [
    "!",
    "%env ",
    "%%bash",
    "%cd ",
    "\\",
    "\n",
    " ",
    "{",
    "}",
    "a",
    "=",
    "'",
    ". ",
    "cd ",
    "$(pwd)",
    "/",
    "\0",
]
_PIECES += ["#SBATCH --mem", "-per-cpu", "9", "G", "&", "realpath ", "srun ", "~"]


@settings(max_examples=100, deadline=None)
@given(st.lists(st.sampled_from(_PIECES), max_size=10).map("".join))
def test_any_preamble_gives_a_job_or_an_input_error(before):
    with suppress(InputError):
        assert job_of(f"{before}\n{PLAIN}").framework == "verl"


@pytest.mark.parametrize(
    ("variable", "vllm", "v1_engine"),
    [
        ("VLLM_USE_V1=1", "0.7.3", True),
        ("VLLM_USE_V1=0", "0.8.5", False),
        ("VLLM_ATTENTION_BACKEND=XFORMERS", "0.8.5", False),
        ("VLLM_USE_V1=1", "0.11.0", None),
    ],
)
def test_the_variables_choose_vllms_engine(variable, vllm, v1_engine):
    job = job_of(f"export {variable}\n{PLAIN}", verl_version="0.4.1", vllm_version=vllm)
    assert job.rollout.v1_engine is v1_engine
