"""Run or resume this sealed study for one slice. Repeat the command until the study has ended."""

# This file is a bundle's `__main__.py`, and runs before anything is unpacked: it needs the standard library.

import argparse
import json
import os
import platform
import sys
import tarfile
import tempfile
import time
import zipfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

MANIFEST, LIBRARIES, STUDY = "bundle.json", "libraries.tar.xz", "study.tar.gz"
PROVIDED = {name: name for name in ("torch", "transformers", "accelerate", "peft")} | {
    "pynvml": "nvidia-ml-py"
}
SLICE_MINUTES = 9.0


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path(), metavar="DIR", help="where the results go, as one archive")
    add("--resume", type=Path, metavar="FILE", help="the results of the last slice, on a fresh machine")
    add("--minutes", type=float, default=SLICE_MINUTES, help="the slice ends within so many (%(default)s)")
    add("--limit", type=int, metavar="N", help="make at most so many runs now")
    add("--device", choices=("gpu", "cpu"), default="gpu", help="cpu rehearses with a tiny model")
    add("--work", type=Path, metavar="DIR", help="where to unpack and run (~/.cache/vrambench/bundles)")
    return parser.parse_args()


def _problems(manifest: dict[str, str]) -> list[str]:
    here = f"{sys.version_info.major}.{sys.version_info.minor} on {sys.platform} {platform.machine()}"
    wanted = f"{manifest['python']} on linux {manifest['machine']}"
    problems = [] if here == wanted else [f"this bundle is for Python {wanted}, and this is {here}."]
    if absent := [package for module, package in PROVIDED.items() if find_spec(module) is None]:
        problems.append(f"{sys.executable} lacks {', '.join(absent)}. Use the Python that has PyTorch.")
    return problems


def _unpack(bundle: zipfile.ZipFile, folder: Path) -> None:
    """The folder appears whole or not at all."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        with bundle.open(LIBRARIES) as stream, tarfile.open(fileobj=stream, mode="r|xz") as archive:
            archive.extractall(draft, filter="data")
        bundle.extract(STUDY, draft)
        with suppress(FileExistsError):
            draft.rename(folder)


def _use(libraries: Path, work: Path) -> None:
    """For this process and the runs. What one run compiles is kept for the next."""
    sys.path.insert(0, str(libraries))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(libraries), os.environ.get("PYTHONPATH"))))
    os.environ |= {
        "VRAMBENCH_HOME": str(work),
        "TRITON_CACHE_DIR": str(work / "triton"),
        "HF_HUB_OFFLINE": "1",
    }
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    torch = find_spec("torch")
    if torch and torch.origin and not Path(torch.cached or "").is_file():
        os.environ.setdefault("PYTHONPYCACHEPREFIX", str(work / "bytecode"))


def main() -> int:
    """The exit codes are vrambench's."""
    started_s, given = time.monotonic(), _arguments()
    try:
        work = (given.work or Path.home() / ".cache/vrambench/bundles").resolve()
        with zipfile.ZipFile(Path(__file__).parent) as bundle:
            manifest = json.loads(bundle.read(MANIFEST))
            libraries = work / manifest["contents_sha256"][:16]
            if not (problems := _problems(manifest)) and not libraries.is_dir():
                _unpack(bundle, libraries)
    except (OSError, EOFError, zipfile.BadZipFile, tarfile.TarError) as error:
        problems = [f"the bundle cannot be unpacked: {error}. Copy it again, or give another --work DIR."]
    if not problems:
        _use(libraries, work)
        from vrambench.errors import VrambenchError
        from vrambench.study.offline.slices import SliceOptions, run_slice

        folder = work / f"{manifest['seal_sha256'][:16]}-{given.device}" / manifest["name"]
        try:
            options = SliceOptions(given.output, given.minutes * 60, given.device, given.resume, given.limit)
            return run_slice(libraries / STUDY, folder, options, started_s)
        except VrambenchError as error:
            problems = [str(error)]
    print("\n".join(f"error: {problem}" for problem in problems), file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
