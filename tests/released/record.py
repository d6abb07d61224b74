"""Record a release's interface, and files that it wrote, for the tests beside this file.

    cd RELEASE_CHECKOUT && PYTHONPATH=. python PATH/TO/record.py OUTPUT_DIR

The runs are of stand-ins for NVML and verl. None is a GPU measurement.
"""

import json
import os
import pickle
import pkgutil
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import interface

import vrambench
from vrambench.spec import Job

EXPORTING = [
    "",
    ".spec",
    *(f".frameworks.{name}" for name in ["verl", "trl", "shell", "logs", "lengths", "request"]),
]
# Those of the manual and the examples, then those that a package's docstring presents.
NAMED = """
    bench.predictor:Prediction,TaskView,Predictor bench.replay.stored:budget_rows bench.replay.cases:Option
    bench.replay.policies:Sources catalog.devices:resolve_device catalog.models:resolve_model
    frameworks.trl.marks:mark_trainer measure.request:Request measure.runner:measure measure.slurm:Slurm
    measure.campaign:measure_all,Local measure.store:load_run,find_runs,gpu_runs,rebuild_outcome
    measure.trace:read_trace measure.stages:read_spans cli.main:run,main
    study.opening:open_study study.collecting:results_of
    study.drafting:fresh_design,copied_design,write_design study.sealing:seal_study study.axes:Axes
    study.running:run_study,Orders bench.rules:RULES,load_rule report.html.page:Page
"""
MODULES = """
    report.html:forecast,run,benchmark,study,page,kinds advice.tuning:candidates,beliefs,policy,session
    bench.replay:design,cases,rules,charging,scores,panels,policies,curves,stored frameworks.verl:plugin
"""

TRAINER = """
import sys, time
from board import Board
from vrambench.frameworks.marks import stage, step_done

given = dict(word.lstrip("+").split("=", 1) for word in sys.argv[1:] if "=" in word)
need_mib = int(float(given["actor_rollout_ref.rollout.gpu_memory_utilization"]) * 40460) + 9500
for step in (1, 2):
    stage("weight_sync")
    if need_mib > 40460:
        sys.exit("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.")
    Board().use(need_mib); time.sleep(0.25); Board().use(0)
    step_done(step, {"mean_prompt": 100, "mean_response": 200})
"""
TOKENIZER = """
class AutoTokenizer:
    chat_template = "plain"
    from_pretrained = classmethod(lambda cls, name: cls())
    def apply_chat_template(self, chat, **_): return " ".join(turn["content"] for turn in chat).split()
"""
SCRIPT = """python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo trainer.n_gpus_per_node=2 \\
  trainer.val_before_train=False data.train_batch_size=16 \\
  data.max_prompt_length=256 data.max_response_length=512 \\
  actor_rollout_ref.model.path=Qwen/Qwen2.5-1.5B-Instruct actor_rollout_ref.actor.ppo_mini_batch_size=16 \\
  actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2 actor_rollout_ref.rollout.n=4 \\
  actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=2 actor_rollout_ref.rollout.name=vllm \\
  actor_rollout_ref.rollout.tensor_model_parallel_size=1 \\
  actor_rollout_ref.rollout.gpu_memory_utilization=0.5 "$@"
"""
PINNED = "--gpu A100-40GB --verl-version 0.9.1 --vllm-version 0.24.0"
TRL = "--trl-version 1.20.0 --vllm-version 0.24.0"
WRITING = f"""
    measure --config c2 --seed 151 --data synthetic --output runs/level
    measure train.sh --output runs/script
    measure train.sh actor_rollout_ref.rollout.gpu_memory_utilization=0.9 --output runs/crash
    measure --output runs/command -- python -c "import board, time; board.Board().use(900); time.sleep(0.2)"
    calibrate runs --profile lab.json
    protocol new finished --config c2 --prompts synthetic {PINNED}
    protocol seal finished
    protocol amend finished stopping.timeout_s=7200 --reason "A slow disk"
    protocol run finished
    protocol collect finished
    protocol new begun train.sh --predictor timeline {PINNED}
    protocol seal begun
    protocol run begun --limit 1
    protocol new draft train.sh --gpus 2,4 --predictor always_approve {PINNED}
    protocol new trl --from example
    protocol seal trl
    release build --output release --data SAMPLE finished runs/script runs/crash --credit "Example Lab"
    baseline --rule donor_copy --track size_transfer --output predictions.jsonl
    predict train.sh {PINNED} --json > forecast.json
    predict examples/grpo.yaml --gpu 4090 {TRL} --json > trl-forecast.json
    plan examples/too_big.sh {PINNED} --json > plan.json
"""
ASKING = f"""
    predict train.sh {PINNED}
    predict --config c2
    predict --config c5 --workload math --lengths examples/crash.log
    predict train.sh {PINNED} --profile lab.json
    predict --table table.csv
    plan examples/too_big.sh {PINNED}
    plan train.sh {PINNED} --min-gpus
    plan train.sh {PINNED} --compare H100
    diagnose examples/crash.log
    diagnose runs/crash/train-qwen2.5-1.5b-instruct-2gpu/attempt-1/log.txt train.sh {PINNED}
    measure --config c2 --seed 151 --dry-run
    calibrate runs finished --profile again.json
    calibrate runs/level --profile lab.json
    tune train.sh --gpu A100-40GB --dry-run
    inputs --track size_transfer --output inputs.json
    baseline --rule vrambench.bench.rules.copying:DonorCopy --track size_transfer
    evaluate predictions.jsonl --track size_transfer
    leaderboard predictions.jsonl --track size_transfer
    replay
    protocol verify finished
    protocol verify begun
    protocol verify trl
    protocol status finished
    protocol status begun
    protocol status draft
    protocol inputs begun
    protocol collect finished
    protocol collect begun
    protocol run begun --dry-run
    protocol amend begun --reason note
    protocol seal draft
    protocol new copy --from begun
    release verify release
    release extract release --output unpacked
    release build --output larger --data release runs/level begun
    release export --output exported --data release
    baseline --data release --track horizon_transfer
    report runs/level --output run.html
    report finished --output study.html
    report forecast.json --output forecast.html
    report trl-forecast.json --output forecast.html
    report predictions.jsonl --track size_transfer --output benchmark.html
"""
TABLE = """run_id,model,gpu,gpus,workload,lora_rank,actor_micro_batch,gpu_memory_utilization
small,Qwen/Qwen2.5-3B-Instruct,MI250X,2,gsm8k,64,4,0.45
"""


def listed(text, joint):
    entries = [entry.split(":") for entry in text.split()]
    return [f"vrambench.{place}{joint}{name}" for place, names in entries for name in names.split(",")]


def python_names():
    places = (
        listed(NAMED, ":")
        + listed(MODULES, ".")
        + list(pkgutil.resolve_name("vrambench.bench.rules:RULES").values())
    )
    for package in (f"vrambench{name}" for name in EXPORTING):
        places += [f"{package}:{name}" for name in pkgutil.resolve_name(package).__all__]
    things = {place: pkgutil.resolve_name(place) for place in places}
    named = {place: interface.describe(thing) for place, thing in things.items()}
    waiting = list(things.values())
    for thing in waiting:
        if isinstance(thing, type) and f"{thing.__module__}:{thing.__name__}" not in named:
            # Programs read these, and pickles name them, but only vrambench makes them.
            described = interface.describe(thing)
            described.pop("parameters", None)
            named[f"{thing.__module__}:{thing.__name__}"] = described
        waiting += [kind for kind in interface.handed_out(thing) if kind not in waiting]
    return dict(sorted(named.items()))


def stand_ins(folder):
    sys.path.append("tests/standins")
    import board

    for name in ("verl", "verl/trainer", "vllm", "ray", "torch"):
        (folder / name).mkdir(parents=True)
        (folder / name / "__init__.py").touch()
    (folder / "verl/trainer/main_ppo.py").write_text(TRAINER)
    (folder / "transformers.py").write_text(TOKENIZER)
    shutil.copy(board.__file__, folder)
    return os.environ | {
        "LD_LIBRARY_PATH": str(board.build_library(folder)),
        "NVML_STANDIN_STATE": str(board.Board.create(folder / "state").path),
        "PYTHONPATH": f"{folder}{os.pathsep}{Path.cwd()}",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "VRAMBENCH_HOME": str(folder / "home"),
        "HF_HUB_OFFLINE": "1",
    }


def run(line, folder, variables):
    line, _, saved = line.replace("SAMPLE", str(Path("tests/samples/release/v1").resolve())).partition(" > ")
    command = [sys.executable, "-m", "vrambench", *shlex.split(line)]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, f"{line}\n{done.stdout}\n{done.stderr[-1500:]}"
    if saved:
        (folder / saved).write_text(done.stdout)
    return done.stdout


def pickles(folder):
    from vrambench.frameworks.logs import diagnose_file

    from vrambench.measure.request import Request
    from vrambench.measure.store import load_run

    forecast = vrambench.predict(config="c2")
    things = {
        "job": forecast.job,
        "forecast": forecast,
        "diagnosis": diagnose_file("examples/crash.log"),
        "request": Request(Path("runs/level"), forecast.job, seed=151),
        "run": load_run(next(folder.glob("runs/script/*/attempt-1"))).record.to_run(),
    }
    for name, thing in things.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(thing))


def anonymous(member):
    hidden = Path(member.name).name.startswith(".") or "__pycache__" in member.name
    return None if hidden else member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(output):
    with tempfile.TemporaryDirectory() as scratch:
        folder, variables = Path(scratch, "stored"), stand_ins(Path(scratch, "stand-ins"))
        shutil.copytree("examples", folder / "examples")
        (folder / "train.sh").write_text(SCRIPT)
        (folder / "table.csv").write_text(TABLE)
        for line in WRITING.strip().splitlines():
            run(line.strip(), folder, variables)
        pickles(folder)
        saved = {path.name: json.loads(path.read_text())["job"] for path in folder.glob("*forecast.json")}
        ids = {name: Job.from_dict(job).id for name, job in saved.items()}
        (folder / "job-ids.json").write_text(json.dumps(ids))
        answers = {}
        for line in map(str.strip, ASKING.strip().splitlines()):
            copy = shutil.copytree(folder, Path(scratch, str(len(answers))))
            answers[line] = json.loads(run(f"{line} --json", copy, variables))
        (folder / "answers.json").write_text(json.dumps(answers))
        with tarfile.open(output / "stored.tar.xz", "w:xz") as archive:
            archive.add(folder, "stored", filter=anonymous)
    parts = {"names": python_names(), "commands": interface.commands()}
    for name, part in parts.items():
        rows = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in part.items())
        (output / f"{name}.json").write_text(f"{{\n{rows}\n}}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
