"""The share of launch scripts that are forecast whole, and the reasons for the rest.

Run as `python benchmarks/coverage.py FOLDER... [--verbose] [--failures]`. Shell scripts, Python, notebooks
and recipes are read, never run. A file is whole when it gives a forecast with nothing unmodelled, from a card
alone. Its own words decide whether it is in scope, so that refusing a file cannot raise the share. A file
that leaves its model to the user, or names one that is not found, is not whole; it is tried with `--model`.
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import vrambench
from vrambench.errors import VrambenchError
from vrambench.spec import Forecast, State

USUAL_GPU, USUAL_MODEL = "H100", "Qwen/Qwen2.5-7B-Instruct"
_CARD = re.compile(
    r"(?<![A-Za-z0-9])(GB200|B[23]00|H[128]00|H20|A[18]00|L40S|MI3\d\dX|(?-i:T4|L4))(?![A-Za-z0-9])", re.I
)
_COMMENT = re.compile(r"(?m)^[ \t]*#.*")
_RL_COMMAND = (
    r"actor_rollout_ref|verl\.trainer\.main\b|rlhf_type[ =]+[\"']?(?:grpo|ppo)|train_ppo_ray"
    r"|--rollout-batch-size|trl (?:grpo|rloo)|--num_generations"
)
_RL_PYTHON = r"(?:GRPO|RLOO|PPO)Trainer\("
_RL_RECIPE = r"(?ms)^rlhf_type: *(?:grpo|ppo)\b|\A(?=.*^learning_rate:)(?=.*^num_generations:)"
_RL = {
    ".sh": _RL_COMMAND,
    ".slurm": _RL_COMMAND,
    ".py": _RL_PYTHON,
    ".ipynb": _RL_PYTHON,
    ".yaml": _RL_RECIPE,
}
_SUPERVISED = re.compile(r"sft_trainer|sft_loss|main_generation|main_eval")
_OTHER_ACCELERATOR = re.compile(r"ascend|(?<![a-z])npu|mindspeed", re.I)
_OTHER_TRAINER = re.compile(r"veomni|torchtitan|automodel|megatron_lite|megatron_fsdp|fsdp_turbo")
_MOST_REASONS = 12


@dataclass(frozen=True)
class Result:
    name: str
    missing: tuple[str, ...] = ()
    failure: str | None = None
    crashed: bool = False
    lacks_only_model: bool = False


def code_of(path: Path) -> str:
    """Without comments, and of a notebook its code cells alone."""
    text = path.read_text(encoding="utf-8", errors="replace")
    if path.suffix == ".ipynb":
        cells = json.loads(text).get("cells", [])
        text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    return _COMMENT.sub("", text)


def launch_scripts(folder: Path, pattern: str) -> Iterator[tuple[Path, str | None]]:
    """Each file that starts RL training, and why it does not count, if it does not."""
    for path in sorted(folder.rglob(pattern)):
        if path.suffix not in _RL or not path.is_file():
            continue
        name, code = path.relative_to(folder).as_posix(), code_of(path)
        if not re.search(_RL[path.suffix], code) or _SUPERVISED.search(code):
            continue
        if path.suffix == ".py" and not re.search(r"(?m)^\s*(?:from|import) (?:trl|unsloth)", code):
            continue  # a framework's own source
        if _OTHER_ACCELERATOR.search(name) or re.search(r"trainer\.device=[\"']?npu", code):
            yield path, "another accelerator"
        else:
            yield path, "another trainer" if _OTHER_TRAINER.search(name) else None


def failure_of(result: Forecast) -> str | None:
    if result.state is not State.MEMORY_FAILURE and not result.refusals:
        return None
    worst = [pool for pool in result.pools[1:] if pool.state is State.MEMORY_FAILURE]
    why = f"{worst[0].name}: {worst[0].unsafe_because[0]}" if worst else result.unsafe_because[0]
    lengths = result.fits_while
    return why + (f" It fits at responses of {lengths.mean_response_tokens:,}." if lengths else "")


def is_whole_with_model(path: Path, card: str, version: str | None) -> bool:
    try:
        return not vrambench.predict(path, gpu=card, framework_version=version, model=USUAL_MODEL).unmodelled
    except VrambenchError:
        return False


def forecast(path: Path, name: str, gpu: str | None, version: str | None) -> Result:
    """On the card that the file names, else the usual one."""
    named = _CARD.search(f"{name}\n{path.read_text(encoding='utf-8', errors='replace')}")
    card = gpu or (named[1].upper() if named else USUAL_GPU)
    try:
        result = vrambench.predict(path, gpu=card, framework_version=version)
    except VrambenchError as error:
        cause = re.sub(r"^.*?, (?:cell \d+, )?line \d+: ", "", str(error)).replace(str(path), "it")
        return Result(
            name, (f"not read: {cause}",), lacks_only_model=is_whole_with_model(path, card, version)
        )
    except Exception as error:
        return Result(name, (f"CRASHED: {error!r}",), crashed=True)
    place = f"{result.job.gpus} x {card}{'' if named or gpu else ', assumed'}"
    why = failure_of(result)
    return Result(name, result.unmodelled, why and f"{name} ({place}): {why}")


def share(results: list[Result]) -> str:
    whole = sum(not result.missing for result in results)
    crashes = sum(result.crashed for result in results)
    failures = sum(bool(result.failure) for result in results)
    more = sum(result.lacks_only_model for result in results)
    return (
        f"{whole} of {len(results)} whole ({whole / max(len(results), 1):.0%}), {more} more with --model, "
        f"{crashes} crash(es), "
        f"{failures} called failures at the length caps or refused"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--verbose", action="store_true", help="print each script's reasons")
    parser.add_argument("--failures", action="store_true", help="list those that are called failures")
    parser.add_argument("--only", default="*", help="a pattern for the files' names")
    parser.add_argument("--gpu", help="in place of the card that each file names")
    parser.add_argument("--framework-version", help="in place of the one that its repository shows")
    arguments = parser.parse_args()
    everything = []
    for folder in arguments.folders:
        if not (scripts := list(launch_scripts(folder, arguments.only))):
            parser.error(f"{folder} holds no script that starts RL training.")
        results = [
            forecast(path, path.relative_to(folder).as_posix(), arguments.gpu, arguments.framework_version)
            for path, aside in scripts
            if not aside
        ]
        everything += results
        print(f"{folder}: {share(results)}")
        for why, count in Counter(aside for _, aside in scripts if aside).items():
            print(f"{count:4} left aside: {why}")
        kinds = (
            {re.split("=|: (?<!not read: )", part)[0][:100] for part in each.missing} for each in results
        )
        for reason, count in Counter(kind for own in kinds for kind in sorted(own)).most_common(
            _MOST_REASONS
        ):
            print(f"{count:4} {reason}")
        for result in results:
            if arguments.verbose and result.missing:
                print(result.name, *result.missing, sep="\n    ")
            if arguments.failures and result.failure:
                print(result.failure)
    if len(arguments.folders) > 1:
        print(f"In all: {share(everything)}")


if __name__ == "__main__":
    main()
