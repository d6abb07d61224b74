import pytest

from vrambench.shell import evaluate_script, unwrap

LAUNCH = "python3 -m verl.trainer.main_ppo a.b=1"


def launched(script):
    return unwrap(evaluate_script(script, "train.sh").commands[-1])


def text(command):
    return " ".join(word.text for word in command.words)


@pytest.mark.parametrize(
    "form",
    [
        "%s",
        "nohup %s > log 2>&1 &",
        "srun --overlap -N 1 -J python -w $NODE %s",
        "env -u X A=1 /usr/bin/time -p timeout -s KILL 2h stdbuf -oL nice -n 5 %s",
        "uv run --python python3.12 --extra vllm %s",
        "conda run --no-capture-output -n trl %s",
        "ray job submit --no-wait --runtime-env=e.yaml --working-dir . -- %s",
        "docker run --gpus all -v /a:/opt/python python:3.12 %s",
        "docker exec -it trl %s",
        "apptainer exec --nv x.sif %s",
        "exec %s </dev/null 2>&1",
        "$LAUNCHER %s",
        'srun singularity exec x.sif bash -lc "cd /w && %s"',
        "bash -euo pipefail -c '%s'",
        "bash <<EOF\n%s\nEOF",
        "sbatch --wrap='%s'",
        "cat > j.sh <<'EOF'\n%s\nEOF\nsbatch -N 1 j.sh",
    ],
)
def test_launchers_come_off(form):
    assert text(launched(form % LAUNCH)) == LAUNCH


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("torchrun --standalone --nproc_per_node 4 -m pkg.train a=1", "python -m pkg.train a=1"),
        ("torchrun -m --nproc_per_node 4 pkg.train a=1", "python -m pkg.train a=1"),
        ("python -m torch.distributed.run --nproc-per-node=4 t.py -m 1", "python t.py -m 1"),
        ("accelerate launch --config_file z.yaml --multi_gpu t.py --x", "python t.py --x"),
        ("uv run -m verl.trainer.main_ppo", "python -m verl.trainer.main_ppo"),
        ("uv run trl grpo --config c.yaml", "trl grpo --config c.yaml"),
        ("srun $PYTHON -m x", "python -m x"),
        ("srun pip install trl peft", "srun pip install trl peft"),
        ("ray start --head", "ray start --head"),
        ("echo python -m x", "echo python -m x"),
        ("command -v python", "command -v python"),
    ],
)
def test_what_is_left(script, expected):
    assert text(launched(script)) == expected
    assert unwrap(launched(script)) == launched(script)


def test_options_of_launchers_stay_available():
    script = "srun -N2 accelerate launch --num-processes=$N --config_file z.yaml t.py"
    srun, accelerate = launched(script).launchers
    assert (srun.name, accelerate.name) == ("srun", "accelerate")
    assert accelerate.option("--config_file").text == "z.yaml"
    assert accelerate.option("--num_processes").unknown[0].variable == "N"
    assert accelerate.option("--num_machines") is None


def test_variables_that_launchers_set_reach_the_environment():
    command = launched("A=1 srun --export=ALL,B=2,C=0,1 docker run -e D=4 i env E=5 python t.py")
    texts = {name: word.text for name, word in command.environment.items()}
    assert texts == {"A": "1", "B": "2", "C": "0,1", "D": "4", "E": "5"}


def test_an_inner_shell_sees_only_exported_variables():
    command = launched("export A=1; B=2; srun bash -c 'python t.py $A ${B:-none} $1' name 3")
    assert text(command) == "python t.py 1 none 3"
    assert [launcher.name for launcher in command.launchers] == ["srun", "bash"]
