"""One file that holds a sealed study, this vrambench, and the libraries that an offline machine lacks."""

import io
import json
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

from vrambench.errors import InputError, MissingRequirementError
from vrambench.files.atomic import replacing
from vrambench.files.locations import bundled
from vrambench.study.design import read_protocol
from vrambench.study.hashing import bytes_digest
from vrambench.study.layout import PROTOCOL, files_under
from vrambench.study.offline import start
from vrambench.study.offline.archive import pack_study
from vrambench.study.opening import sealed_matrix
from vrambench.study.verifying import check_study

REQUIREMENTS = "requirements.txt"
LIMIT_MIB = 60
_MACHINE = "x86_64"
_GLIBC = ("2_28", "2_27", "2_24", "2_17", "2014")  # pip takes only the tags that are named
_PACKAGE = Path(__file__).resolve().parents[2]
# Bytecode is made where it runs. Of Arrow, its headers and its RPC library are never loaded.
_UNUSED = ("*/__pycache__/*", "bin/*", "*/tests/*", "pyarrow/include/*", "pyarrow/*flight*", "_data/*")


def build_bundle(folder: Path, output: Path, python: str) -> dict[str, object]:
    """Write the bundle, for that version of CPython on Linux, and give its manifest and size."""
    seal, protocol = check_study(folder).without_results().sealed(), read_protocol(folder / PROTOCOL)
    jobs = [target.job for target in sealed_matrix(folder).targets]
    if not protocol.measuring.random_weights or any(job.rollout.engine != "transformers" for job in jobs):
        raise InputError(f"{folder} needs vLLM or real weights, and a bundle has neither. See h100-trainer.")
    if output.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{output} is inside the study, and would be packed into the next bundle.")
    with tempfile.TemporaryDirectory() as installed:
        _install(folder / REQUIREMENTS, Path(installed), python)
        contents = {start.LIBRARIES: _libraries(Path(installed))}
    contents[start.STUDY] = pack_study(folder, protocol.name)
    manifest = {
        "name": protocol.name,
        "seal_sha256": seal.sha256,
        "python": python,
        "machine": _MACHINE,
        "contents_sha256": bytes_digest(b"".join(contents.values())),
    }
    contents |= {
        start.MANIFEST: json.dumps(manifest).encode(),
        "__main__.py": Path(start.__file__).read_bytes(),
    }
    with replacing(output) as stream:
        with zipfile.ZipFile(stream, "w") as bundle:
            for name, data in contents.items():
                bundle.writestr(name, data)
        if (size_mib := stream.tell() / 2**20) >= LIMIT_MIB:
            raise InputError(
                f"the bundle would take {size_mib:.0f} MiB, and must stay under {LIMIT_MIB}. "
                f"Take from {folder / REQUIREMENTS} what the machine has."
            )
    return {"path": str(output), "size_mib": round(size_mib, 1), **manifest}


def _install(requirements: Path, target: Path, python: str) -> None:
    if not requirements.is_file():
        example = bundled("protocols", "h100-trainer", REQUIREMENTS)
        raise InputError(f"{requirements} must list the packages that the machine lacks, as {example} does.")
    if find_spec("pip") is None:
        raise MissingRequirementError(f"pip fetches the libraries. Run: {sys.executable} -m ensurepip")
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--only-binary=:all:"]
    command += [f"--platform=manylinux{'_' * ('_' in tag)}{tag}_{_MACHINE}" for tag in _GLIBC]
    command += [f"--python-version={python}", f"--target={target}", f"--requirement={requirements}"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise InputError(
            f"pip could not fetch {requirements} for Python {python}: {done.stderr.strip()[-400:]}\n"
            "  Build the bundle where a package index can be reached, or set PIP_FIND_LINKS to the wheels."
        )


def _libraries(installed: Path) -> bytes:
    """Unpacked and compressed together, since the wheels alone are over the limit."""
    roots = {"": installed, "vrambench/": _PACKAGE, "vrambench/_data/baselines/": bundled("baselines")}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz", preset=1) as archive:
        for prefix, root in roots.items():
            for name in files_under(root):
                if not any(fnmatchcase(path, unused) for path in (name, f"/{name}") for unused in _UNUSED):
                    archive.add(root / name, prefix + name)
    return packed.getvalue()
