"""Whether the `verl` extra resolves, and whether its verl finds in its vLLM all that it uses.

Run as `python benchmarks/verl_extra.py PYTHON...`, with the interpreters to resolve for. It needs uv,
pip 25.3 or later and a package index; it installs nothing and runs no code of verl's or vLLM's.
`--pair VERL VLLM` checks two versions of your choice instead. Exits with 1 if anything is missing.
"""

import argparse
import ast
import json
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from packaging.version import Version

PROJECT = Path(__file__).parent.parent
SHOWN = ("verl", "vllm", "torch", "transformers", "transferqueue")
# What a colocated FSDP job with unquantised weights runs of verl's side of vLLM.
USERS = (
    "verl/third_party/vllm/__init__.py",
    "verl/utils/vllm/__init__.py",
    "verl/utils/vllm/utils.py",
    "verl/workers/rollout/vllm_rollout/__init__.py",
    "verl/workers/rollout/vllm_rollout/utils.py",
    "verl/workers/rollout/vllm_rollout/vllm_async_server.py",
    "verl/workers/rollout/vllm_rollout/vllm_rollout.py",
)
# Their optional features are imported within functions, so only what runs on import counts.
IMPORTED = ("verl/utils/vllm/", "verl/workers/rollout/vllm_rollout/")
# verl's variables that hold an object of vLLM's, and the file of its class.
OBJECTS = {
    "self.engine": "v1/engine/async_llm.py",
    "engine_client": "v1/engine/async_llm.py",
    "engine_args": "engine/arg_utils.py",
    "hf_to_vllm_mapper": "model_executor/models/utils.py",
    "mapper": "model_executor/models/utils.py",
    "peft_helper": "lora/peft_helper.py",
    "PEFTHelper": "lora/peft_helper.py",
    "self._lora_model_cls": "lora/lora_model.py",
}


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))}\n{done.stderr[-2000:]}")
    return done.stdout


def with_uv(python: str) -> dict[str, str]:
    pins = run("uv", "pip", "compile", PROJECT / "pyproject.toml", "--extra=verl", "--python", python)
    return dict(re.findall(r"^([\w.-]+)==(\S+)", pins, re.MULTILINE))


def with_pip(python: str) -> dict[str, str]:
    dry = ("--dry-run", "--quiet", "--ignore-installed", "--use-feature=fast-deps", "--report=-")
    report = json.loads(
        run(sys.executable, "-m", "pip", "--python", python, "install", *dry, f"{PROJECT}[verl]")
    )
    return {item["metadata"]["name"].lower(): item["metadata"]["version"] for item in report["install"]}


@cache
def sources(package: str, version: str) -> dict[str, str]:
    """A wheel's Python files by path."""
    with tempfile.TemporaryDirectory() as folder:
        options = ("--no-deps", "--only-binary=:all:", "--ignore-requires-python", "--dest", folder)
        run(sys.executable, "-m", "pip", "download", *options, f"{package}=={version}")
        with zipfile.ZipFile(next(Path(folder).iterdir())) as wheel:
            return {name: wheel.read(name).decode() for name in wheel.namelist() if name.endswith(".py")}


def reached(node: ast.AST, vllm: str, *, functions: bool) -> Iterator[ast.AST]:
    """The nodes that can run with this vLLM, less those of which verl expects that they may fail."""
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and not functions:
        children = []
    elif isinstance(node, ast.Try) and any(not isinstance(it.body[-1], ast.Raise) for it in node.handlers):
        children = [it for it in node.body if not isinstance(it, ast.Import | ast.ImportFrom)]
    elif isinstance(node, ast.If):
        test = ast.unparse(node.test)
        if gate := re.fullmatch(r"(?:is_version_ge\(.*minver=|_VLLM_VERSION >= \w+\.parse\()'(.+)'\)", test):
            children = list(node.body if Version(vllm) >= Version(gate[1]) else node.orelse)
        elif test.startswith(tuple(f"hasattr({name}," for name in OBJECTS)):
            children = []
    for child in children:
        yield from reached(child, vllm, functions=functions)


def defined(source: str) -> dict[str, ast.AST]:
    """Every name that a module or one of its classes binds, with lazy exports, which are strings."""
    names: dict[str, ast.AST] = {}
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                names[name] = node
            case ast.Name(name, ast.Store()) | ast.Attribute(_, name, ast.Store()):
                names.setdefault(name, node)
            case ast.alias(name, alias):
                names.setdefault(alias or name, node)
    return names


def uses(node: ast.AST, vllm: dict[str, str]) -> Iterator[tuple[str, bool]]:
    """What one node of verl's asks of vLLM, and whether that is there."""

    def module(name: str) -> str | None:
        path = name.replace(".", "/")
        return vllm.get(f"{path}.py", vllm.get(f"{path}/__init__.py"))

    match node:
        case ast.Import(aliases):
            yield from (
                (it.name, module(it.name) is not None) for it in aliases if it.name.startswith("vllm")
            )
        case ast.ImportFrom(str(origin), aliases, 0) if origin.partition(".")[0] == "vllm":
            for name in (alias.name for alias in aliases):
                found = name in defined(module(origin) or "") or module(f"{origin}.{name}") is not None
                yield f"{origin}.{name}", found
        case ast.Call(ast.Attribute(owner, name), _, keywords) if file := OBJECTS.get(ast.unparse(owner)):
            method = defined(vllm.get(f"vllm/{file}", "")).get(name)
            yield f"{file}: {name}()", method is not None
            if isinstance(method, ast.FunctionDef | ast.AsyncFunctionDef) and not method.args.kwarg:
                accepted = {argument.arg for argument in (*method.args.args, *method.args.kwonlyargs)}
                yield from ((f"{file}: {name}({it.arg}=)", it.arg in accepted) for it in keywords if it.arg)
        case ast.Assign([ast.Name("args" | "lora_args")], ast.Dict(keys)):
            options = defined(vllm["vllm/engine/arg_utils.py"])
            yield from ((f"--{it.value}", it.value in options) for it in keys if isinstance(it, ast.Constant))


@cache
def works_together(verl_version: str, vllm_version: str) -> bool:
    verl, vllm = sources("verl", verl_version), sources("vllm", vllm_version)
    found = {
        use: there
        for path, source in verl.items()
        if path.startswith(USERS + IMPORTED) and not re.search("npu|rocm|delta|_pd_", path)
        for node in reached(ast.parse(source), vllm_version, functions=path in USERS)
        for use, there in uses(node, vllm)
    }
    missing = [use for use, there in found.items() if not there]
    lacks = ", ".join(missing) or "none"
    print(f"verl {verl_version} on vLLM {vllm_version}: {len(found)} uses, missing: {lacks}")
    return not missing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="*", default=[sys.executable])
    parser.add_argument("--pair", nargs=2, action="append", metavar=("VERL", "VLLM"), default=[])
    arguments = parser.parse_args()
    pairs = list(map(tuple, arguments.pair))
    for python in () if pairs else arguments.pythons:
        for name, resolve in (("uv", with_uv), ("pip", with_pip)):
            pins = resolve(python)
            shown = ", ".join(f"{package} {pins[package]}" for package in SHOWN)
            print(f"{run(python, '--version').strip()}, {name}: {shown}", flush=True)
            pairs.append((pins["verl"], pins["vllm"]))
    sys.exit(False in [works_together(*pair) for pair in pairs])


if __name__ == "__main__":
    main()
