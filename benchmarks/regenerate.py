"""Regenerate what the repository derives from the memory model, in the order in which it depends on itself.

Run as `python -m benchmarks.regenerate [STEP...]`. Without a step, all but `release` run: that one is needed
only when the data changes. With `--check` nothing is written, and the exit status is 1 if anything is stale.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.markdown import block_names, with_blocks
from vrambench.files.atomic import write_json, write_text

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
PAGES = ("docs/figures.md", "docs/planning.md", "README.md")

# A step gets an empty folder and whether only to check, and returns the files that were stale.
Step = Callable[[Path, bool], list[str]]


def _vrambench(*arguments: object, may_be_stale: bool = False) -> str:
    """In a process of its own, which reads what the steps before it wrote."""
    words = ["vrambench", *map(str, arguments)]
    done = subprocess.run([sys.executable, "-m", *words], cwd=ROOT, capture_output=True, text=True)
    if done.returncode and not (may_be_stale and done.returncode == 1 and done.stdout):
        sys.exit(f"`{' '.join(words)}` failed, so no later step ran:\n{done.stdout}{done.stderr}")
    return done.stdout


def _command(command: tuple[str, ...], _: Path, check: bool) -> list[str]:
    """These commands compare by themselves, with room for another processor's rounding."""
    report = json.loads(_vrambench(*command, *["--check"] * check, "--json", may_be_stale=check))
    return list(report["stale"])


def _sync(made: Path, check: bool) -> list[str]:
    """Each file under `made` that differs from the repository's takes its place."""
    stale = []
    for new in sorted(filter(Path.is_file, made.rglob("*"))):
        old = ROOT / new.relative_to(made)
        if not old.is_file() or old.read_bytes() != new.read_bytes():
            stale.append(new.relative_to(made).as_posix())
            if not check:
                old.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(new, old)
    return stale


def _release(scratch: Path, check: bool) -> list[str]:
    if not (SHARED / "rlvrambench").is_dir():
        sys.exit(f"The step `release` needs the study's tables in {SHARED / 'rlvrambench'}.")
    published, made = scratch / "published", scratch / "made"
    for file in filter(Path.is_file, (SHARED / "rlvrambench").rglob("*")):
        copy = published / file.relative_to(SHARED / "rlvrambench")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)  # and not its folder's mode, which may be read-only
    shutil.copyfile(SHARED / "rlvrambench-more/mi250x_7b.csv", published / "panels/mi250x_7b.csv")
    _vrambench(
        "release", "import", published, "--output", made / "releases/rlvrambench", "--tasks", made / "tasks"
    )
    return _sync(made, check)


def _protocols(scratch: Path, check: bool) -> list[str]:
    _vrambench("protocol", "import", scratch / "protocols")
    return _sync(scratch, check)


def _seal(scratch: Path, check: bool) -> list[str]:
    """A seal is dated, so it is replaced only if what it holds has changed, and never once a run is made."""
    from benchmarks.h100_trainer import design

    study = Path("protocols", design().name)
    if json.loads((ROOT / study / "head.json").read_bytes())["entries"]:
        return []
    shutil.copytree(ROOT / study, scratch / study)
    write_json(scratch / study / "protocol.json", design().to_dict())
    _vrambench("protocol", "seal", scratch / study, "--again")
    (scratch / study / ".lock").unlink(missing_ok=True)
    if all(Path(name).name in ("seal.json", "head.json") for name in _sync(scratch, check=True)):
        return []
    if not check:
        shutil.rmtree(ROOT / study / "sealed")
    return _sync(scratch, check)


def _picture(scratch: Path, check: bool) -> list[str]:
    """Its words and figures are compared, since its lines move with matplotlib's version."""
    name = "docs/forecast.svg"
    (scratch / "docs").mkdir()
    _vrambench("report", "--config", "c2", "--profile", "shipped", "--output", scratch / name)
    texts = [
        path.exists() and re.findall(rb">([^<]+)</text>", path.read_bytes())
        for path in (scratch / name, ROOT / name)
    ]
    return [] if check and texts[0] == texts[1] else _sync(scratch, check)


def _figures(module: str, _: Path, check: bool) -> list[str]:
    blocks = import_module(f"benchmarks.{module}").blocks()
    pages = {name: (ROOT / name).read_text(encoding="utf-8") for name in PAGES}
    for lost in sorted(blocks.keys() - {name for page in pages.values() for name in block_names(page)}):
        print(
            f"No page has a line `<!-- generated: {lost} -->`, so that block is not written.", file=sys.stderr
        )
    stale = {name: new for name, old in pages.items() if (new := with_blocks(old, blocks)) != old}
    for name in () if check else stale:
        write_text(ROOT / name, stale[name])
    return list(stale)


STEPS: dict[str, Step] = {
    "release": _release,
    "constants": partial(_command, ("calibrate", "--shipped")),
    "protocols": _protocols,
    "seal": _seal,
    "leaderboard": partial(_command, ("leaderboard", "--output-dir", "baselines")),
    "replay": partial(_command, ("replay", "--output-dir", "baselines")),
    "picture": _picture,
    **{
        module: partial(_figures, module)
        for module in ("field", "accuracy", "calibration", "learning", "ablations", "step_time", "outputs")
    },
}


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regenerate", description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=", ".join(STEPS))
    parser.add_argument(
        "--check", action="store_true", help="write nothing; exit with 1 if anything is stale"
    )
    arguments = parser.parse_args(words)
    if unknown := sorted(set(arguments.steps) - STEPS.keys()):
        parser.error(f"there is no step {unknown[0]!r}; the steps are {', '.join(STEPS)}.")
    chosen, failed = set(arguments.steps or STEPS.keys() - {"release"}), []
    for name in filter(chosen.__contains__, STEPS):
        began = time.monotonic()
        with TemporaryDirectory() as scratch:
            stale = STEPS[name](Path(scratch), arguments.check)
        status = ("stale" if stale else "current") if arguments.check else "done"
        print(f"{name:12} {status} ({time.monotonic() - began:.0f} s)", *stale, sep="\n  ", flush=True)
        failed += [name] * (status == "stale")
    if failed:
        print(f"Regenerate them with: {parser.prog} {' '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
