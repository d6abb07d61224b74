"""How many of verl's own RL examples are forecast with nothing unmodelled, and which are called failures.

Run as `python benchmarks/verl_examples.py VERL_CHECKOUT [--verbose]`. The scripts are read, never run. Their
authors ran them, so a failure is ours to explain, unless the script does not name its card.
"""

import argparse
import re
from collections import Counter
from pathlib import Path

import vrambench
from vrambench.errors import VrambenchError
from vrambench.spec import State

USUAL_GPU = "H100"
_CARD = re.compile(r"(?<![A-Za-z0-9])(GB200|B[23]00|H[128]00|H20|A[18]00|L40S|MI3\d\dX)(?![A-Za-z0-9])", re.I)
_OTHER_ACCELERATOR = re.compile(r"ascend|npu|mindspeed")
_OTHER_TRAINER = re.compile(r"veomni|torchtitan|automodel|megatron_lite|megatron_fsdp")
_NOT_RL = re.compile(r"sft_trainer|main_generation|main_eval")
_MOST_REASONS = 15


def left_aside(name: str, text: str) -> str | None:
    """Why a script does not count."""
    if _NOT_RL.search(text) or name.startswith("sft/") or "actor_rollout_ref" not in text:
        return "not RL"
    if _OTHER_ACCELERATOR.search(name):
        return "another accelerator"
    return "another trainer" if _OTHER_TRAINER.search(name) else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--verbose", action="store_true", help="print each script's reasons")
    parser.add_argument("--verl-version", help="in place of the checkout's own")
    arguments = parser.parse_args()
    examples, stated = arguments.checkout / "examples", arguments.checkout / "verl/version/version"
    if not (scripts := sorted(examples.rglob("*.sh"))):
        parser.error(f"{examples} holds no script; give the folder of a verl checkout.")
    version = stated.read_text(encoding="utf-8").strip() if stated.exists() else None
    version = arguments.verl_version or version
    aside, reasons, failures, counted, whole = Counter[str](), Counter[str](), [], 0, 0
    for path in scripts:
        name, text = path.relative_to(examples).as_posix(), path.read_text(encoding="utf-8")
        if why := left_aside(name, text):
            aside[why] += 1
            continue
        counted += 1
        named = _CARD.search(f"{name}\n{text}")
        gpu = named[1].upper() if named else USUAL_GPU
        try:
            result = vrambench.predict(path, gpu=gpu, verl_version=version)
        except VrambenchError as error:
            missing = ["not read: " + re.sub(r"^.*?, line \d+: ", "", str(error))]
        else:
            missing = list(result.unmodelled)
            if result.state is State.MEMORY_FAILURE or result.refusals:
                worst = [pool for pool in result.pools[1:] if pool.state is State.MEMORY_FAILURE]
                why = f"{worst[0].name}: {worst[0].unsafe_because[0]}" if worst else result.unsafe_because[0]
                lengths = result.fits_while
                fits = f" It fits at responses of {lengths.mean_response_tokens:,}." if lengths else ""
                place = f"{result.job.gpus} x {gpu}{'' if named else ', assumed'}"
                failures.append(f"{name} ({place}): {why}{fits}")
        whole += not missing
        reasons.update({re.split("=|: (?<!not read: )", part)[0][:100] for part in missing})
        if arguments.verbose and missing:
            print(name, *missing, sep="\n    ")
    print(f"{whole} of {counted} RL scripts ({whole / max(counted, 1):.0%}) have nothing unmodelled.")
    print("Left aside: " + ", ".join(f"{count} {why}" for why, count in aside.most_common()))
    print("\nThe commonest reasons:")
    for reason, count in reasons.most_common(_MOST_REASONS):
        print(f"{count:4} {reason}")
    print(f"\nCalled failures at the length caps, or refused ({len(failures)}):", *failures, sep="\n  ")


if __name__ == "__main__":
    main()
