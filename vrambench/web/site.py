"""The page's files, by their address: what the server serves, and what an export holds besides."""

import json
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vrambench._version import __version__
from vrambench.catalog import registry
from vrambench.catalog.devices import NAMES
from vrambench.catalog.workloads import WORKLOADS
from vrambench.errors import InputError, MissingRequirementError
from vrambench.files.atomic import write_bytes
from vrambench.files.locations import bundled
from vrambench.frameworks.base import DEFAULT, frameworks
from vrambench.memory.constants import SHIPPED_FILE
from vrambench.web.calls.request import MAX_FILE_BYTES

Files = dict[str, Callable[[], bytes]]

PYODIDE_VERSION = "314.0.8"  # as in package.json, whose copy the tests run
PYODIDE_CDN = f"https://cdn.jsdelivr.net/pyodide/v{PYODIDE_VERSION}/full/"
_PYODIDE_FILES = (
    "pyodide.mjs",
    "pyodide.asm.mjs",
    "pyodide.asm.wasm",
    "python_stdlib.zip",
    "pyodide-lock.json",
)
_PACKAGE = Path(__file__).resolve().parent.parent
_NOT_IN_A_BROWSER = {"_data", "bench", "cli", "release", "study", "tuning"}
# For a job that starts from a model, the overrides without which a framework would not start.
_STARTERS = {
    "easyr1": "worker.rollout.n=4",
    "openrlhf": "vllm.num_engines=8 train.colocate_all=True vllm.enable_sleep=True ds.enable_sleep=True "
    "vllm.gpu_memory_utilization=0.5 algo.advantage.estimator=group_norm rollout.n_samples_per_prompt=8 "
    "reward.remote_url=reward.py",
    "slime": "rollout-batch-size=32 n-samples-per-prompt=8 rollout-max-response-len=1024 colocate=True",
}
_FROM_MODEL = {"framework": DEFAULT, "model": "Qwen/Qwen2.5-7B-Instruct", "gpu": "H100-80GB", "gpus": "8"}
# The first is what a first visit shows.
_EXAMPLES: tuple[tuple[str, str | None, dict[str, str]], ...] = (
    ("verl: GRPO of a 7B model on eight H100", "train.sh", {"gpu": "H100-80GB"}),
    ("verl: a job that does not fit", "too_big.sh", {"gpu": "A100-80GB"}),
    ("TRL: LoRA on one RTX 4090", "grpo.yaml", {"gpu": "RTX 4090", "gpus": "1"}),
    ("A log of a crash", "crash.log", {}),
    ("A job that RLVRAMBench measured", None, {"config": "c2"}),
)


def page_files(pyodide: str | None = None) -> Files:
    """Each is made when it is first wanted. `pyodide` is its address, where no server answers the page."""
    files: Files = {path.name: path.read_bytes for path in (_PACKAGE / "web" / "static").glob("[!.]*")}
    return files | {
        "catalog.json": cache(lambda: _json(_catalog(pyodide))),
        "benchmark.json": cache(_benchmark),
        "plotly.min.js": lambda: (_folder_of("plotly") / "package_data" / "plotly.min.js").read_bytes(),
    }


def export(folder: Path, pyodide: Path | None = None) -> list[str]:
    """Write the page for a static host, and give the names of its files."""
    if (folder / "index.html").exists() and not (folder / "python.json").exists():
        raise InputError(f"{folder} has another index.html, which would be lost. Name an empty folder.")
    files = {"python.json": _python} | page_files("pyodide/" if pyodide else PYODIDE_CDN)
    files[".nojekyll"] = bytes
    if pyodide:
        for name in (name for name in _PYODIDE_FILES if not (pyodide / name).is_file()):
            raise InputError(
                f"{pyodide} has no {name}. Give the folder that `npm install pyodide@{PYODIDE_VERSION}` "
                "makes, node_modules/pyodide."
            )
        files |= {f"pyodide/{name}": (pyodide / name).read_bytes for name in _PYODIDE_FILES}
    for name, data in [(name, make()) for name, make in files.items()]:
        write_bytes(folder / name, data)
    return sorted(files)


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def _catalog(pyodide: str | None) -> dict[str, Any]:
    examples = [
        {"title": title, "flags": flags, "name": name, "text": name and bundled("examples", name).read_text()}
        for title, name, flags in _EXAMPLES
    ]
    return {
        "version": __version__,
        "pyodide": pyodide,
        "max_file_bytes": MAX_FILE_BYTES,
        "models": sorted(registry.entries(), key=str.lower),
        "gpus": NAMES,
        "frameworks": {each.name: each.title for each in frameworks()},
        "workloads": list(WORKLOADS),
        "examples": examples,
        "from_model": _FROM_MODEL,
        "starters": _STARTERS,
    }


def _benchmark() -> bytes:
    from vrambench.web.benchmark import benchmark  # which brings pandas

    return _json(benchmark())


def _python() -> bytes:
    """By path, the sources that the browser's Python imports. PyYAML works without its compiled part."""
    own = [path for path in sorted(_PACKAGE.rglob("*")) if path.suffix in (".py", ".json")]
    paths = {
        f"vrambench/{path.relative_to(_PACKAGE).as_posix()}": path
        for path in own
        if path.relative_to(_PACKAGE).parts[0] not in _NOT_IN_A_BROWSER
    }
    paths |= {f"yaml/{path.name}": path for path in sorted(_folder_of("yaml").glob("*.py"))}
    paths["/".join(("vrambench/_data", *SHIPPED_FILE))] = bundled(*SHIPPED_FILE)
    return _json({name: path.read_text("utf-8") for name, path in paths.items()})


def _folder_of(package: str) -> Path:
    """Without importing it."""
    if (found := find_spec(package)) is None or found.origin is None:
        raise MissingRequirementError(f"the page needs {package}. `pip install {package}` brings it.")
    return Path(found.origin).parent
