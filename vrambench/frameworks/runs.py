"""What a run leaves behind, read with its settings: a log, a Weights & Biases folder, a trainer's state."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

from vrambench.config.documents import MAX_BYTES
from vrambench.config.hydra_syntax import parse_value
from vrambench.config.settings import Setting, Source, Unparsed, merged
from vrambench.errors import InputError, VrambenchError, first_few
from vrambench.files.pieces import as_utf8, raw_pieces, taken
from vrambench.files.text import decode, display_name, read_text
from vrambench.frameworks import shown
from vrambench.frameworks.base import framework_named, frameworks
from vrambench.frameworks.sources import (
    WANDB_FILES,
    read_source,
    source_of_document,
    wandb_binary,
    wandb_files,
)
from vrambench.logs import wandb
from vrambench.logs.metrics import MEAN_RESPONSE
from vrambench.logs.run import RunLog, scan_log
from vrambench.logs.stream import is_notebook, notebook_outputs

_STATE = "trainer_state.json"
_STATE_START = re.compile(rb'\s*\{(?=[^\[]{0,8192}"log_history")|\s*\[\s*\{\s*"')
_PASTED_BYTES = 1_000_000
_MOST_NEIGHBOURS = 30


def read_run(path: str | PathLike[str]) -> RunLog:
    """All that a run's log shows, with its settings if it has them. `-` is standard input."""
    return run_of(raw_pieces(path), Source(), path)


def run_of(pieces: Iterator[bytes], file: Source, path: str | PathLike[str] | None) -> RunLog:
    """`pieces` are the file's bytes. `file` has the environment, and the framework if the user names one."""
    place = Path(path) if path is not None and str(path) != "-" else None
    file = replace(
        file, name=file.name or display_name(path or "-"), folder=place.parent if place else Path()
    )
    if place and (files := wandb_files(place)):
        return _wandb_folder(files, file)
    if place and place.is_dir():
        place = _state_in(place)
        pieces = raw_pieces(place)
    first = next(pieces, b"")
    if first.startswith(wandb.MAGIC):
        config: dict[str, Any] = {}
        run = scan_log(_joined(wandb.console_of(chain([first], pieces), config)), file.name)
        return _with_settings(run, file, _configured(config, file))
    pieces = as_utf8(chain([first], pieces), file.name)
    head = taken(pieces, MAX_BYTES)
    whole = chain([head], pieces)
    if is_notebook(head):
        run = scan_log(
            (text.encode(errors="replace") for text in notebook_outputs(whole, file.name)), file.name
        )
        if run.diagnosis.line:
            notes = (*run.diagnosis.notes, "Lines are counted through the cells' outputs.")
            run = replace(run, diagnosis=replace(run.diagnosis, notes=notes))
    else:
        run = scan_log(_one_step_a_line(whole) if _STATE_START.match(head) else _sliced(whole), file.name)
    source = _printed(run, file) or _in_text(head, file)
    if source is None and place and run.steps and head.lstrip().startswith(b"{"):
        source = _beside(place, file, "verl" if MEAN_RESPONSE[0] in run.steps[0] else "trl")
    return _with_settings(run, file, source)


def _wandb_folder(files: Path, file: Source) -> RunLog:
    """The binary file has every step, whichever loggers were on; a download from the site lacks it."""
    config: dict[str, Any] = {}
    packages, metadata, output, summary = (files / name for name in WANDB_FILES)

    def text() -> Iterator[bytes]:
        if packages.is_file():
            yield read_text(packages, MAX_BYTES).encode() + b"\n"
        if metadata.is_file() and (card := re.search(r'"gpu": *"([^"]+)"', read_text(metadata, MAX_BYTES))):
            yield f"GPU: {card[1]}\n".encode()
        if binary := wandb_binary(files):
            yield from _joined(wandb.console_of(raw_pieces(binary), config))
        elif output.is_file():
            yield from as_utf8(raw_pieces(output), str(output))
        if summary.is_file():  # the last step
            yield b"\n" + read_text(summary, MAX_BYTES).replace("\n", " ").encode()

    run = scan_log(text(), file.name)
    run = replace(run, diagnosis=replace(run.diagnosis, line=None))
    if (saved := files / "config.yaml").is_file():
        source: Source | None = read_source(read_text(saved, MAX_BYTES), replace(file, name=str(saved)))
    else:
        source = _configured(config, file) or _printed(run, file)
    if source is None and (debug := files.absolute().parent / "logs" / "debug.log").is_file():
        source = _printed(scan_log(raw_pieces(debug), str(debug)), replace(file, name=str(debug)))
    return _with_settings(run, file, source and replace(source, ran=True))


def _configured(config: dict[str, Any], file: Source) -> Source | None:
    config.pop("_wandb", None)
    source = source_of_document(config, file)
    return replace(source, ran=True) if source.framework else None


def _state_in(folder: Path) -> Path:
    """A checkpoint's, or that of the last checkpoint in an output folder."""
    numbered = sorted(folder.glob(f"checkpoint-*/{_STATE}"), key=lambda each: (len(str(each)), each))
    if state := next((each for each in (folder / _STATE, *numbered[-1:]) if each.is_file()), None):
        return state
    raise InputError(
        f"{folder} is a folder, and holds neither a Weights & Biases run nor a {_STATE}; give a file."
    )


def _joined(lines: Iterator[bytes]) -> Iterator[bytes]:
    return iter(lambda: taken(lines, 1 << 20), b"")


def _sliced(pieces: Iterable[bytes]) -> Iterator[bytes]:
    return (piece[at : at + (1 << 20)] for piece in pieces for at in range(0, len(piece), 1 << 20))


def _one_step_a_line(pieces: Iterable[bytes]) -> Iterator[bytes]:
    return (piece.translate(None, b"\r\n").replace(b"}", b"}\n") for piece in _sliced(pieces))


def _printed(run: RunLog, file: Source) -> Source | None:
    """The configuration with the overrides of the same attempt on top. It is cut off only if both are."""
    found: list[Source] = []
    for excerpt in run.excerpts:
        with suppress(InputError):
            source = read_source(excerpt.text, file)
            place = f"{file.name}, {'from ' * excerpt.is_whole}line {excerpt.line}"
            source = replace(source, settings=tuple(replace(each, place=place) for each in source.settings))
            if excerpt.is_whole:
                found.clear()
            found.append(source)
    if not found:
        return None
    settings = tuple(setting for source in found for setting in source.settings)
    return replace(found[0], settings=settings, unmodelled=min((each.unmodelled for each in found), key=len))


def _in_text(head: bytes, file: Source) -> Source | None:
    """A command under `set -x`, or a script or notebook that comes with its output."""
    if len(head) <= MAX_BYTES and is_notebook(head):
        texts = [decode(head, file.name)]
    else:
        text = decode(head[:MAX_BYTES].replace(b"\0", b""), file.name)
        texts = [re.sub(r"(?m)^(?!\++ ).*", "", text), *([text] if len(text) < _PASTED_BYTES else [])]
    marks = "|".join(each.command_mark for each in frameworks() if each.command_mark)
    for text in reversed(texts):
        if re.search(f"{marks}|GRPOConfig|num.generations|overrides:", text):
            with suppress(InputError):
                return read_source(text, file)
    return None


def _beside(path: Path, file: Source, framework: str) -> Source | None:
    """The one configuration in the folder of a file of metrics, or above its checkpoint's."""
    from vrambench.frameworks.trl.checkpoint import saved_settings

    folders = [
        path.parent,
        *path.absolute().parents[1 : 1 + path.absolute().parent.name.startswith("checkpoint-")],
    ]
    patterns = ("*.yaml", "*.yml", "*.json", ".hydra/config.yaml", "*.sh")
    near = [each for folder in folders for pattern in patterns for each in sorted(folder.glob(pattern))]
    found: dict[str, tuple[Path, Source]] = {}
    for each in [each for each in near if each.name != _STATE and each.is_file()][:_MOST_NEIGHBOURS]:
        with suppress(VrambenchError):
            source = read_source(
                read_text(each, _PASTED_BYTES), replace(file, name=str(each), folder=each.parent)
            )
            config = framework_named(source.framework or "").configure(source, None)
            if config.options.has(config.model_key) and source.framework == framework and not source.stored:
                found.setdefault(json.dumps(_values(source.settings), default=str), (each, source))
    if len(found) != 1 and (saved := saved_settings(path.parent)):
        found = {"": (path.parent / "training_args.bin", source_of_document(saved, file))}
    if len(found) > 1:
        names = first_few([each.name for each, _ in found.values()])
        raise InputError(
            f"{path} lies beside several configurations: {names}. Give one, with --lengths {path}."
        )
    return next(
        (source.extended(notes=[f"The settings are those of {each}."]) for each, source in found.values()),
        None,
    )


def _values(settings: Iterable[Setting]) -> dict[str, Any]:
    values = {key: setting.value for key, setting in sorted(merged(settings).items())}
    for key, value in values.items():
        with suppress(ValueError, RecursionError):
            values[key] = parse_value(value) if isinstance(value, Unparsed) else value
    return values


def _with_settings(run: RunLog, file: Source, source: Source | None) -> RunLog:
    if source is None or source.framework is None:
        return run
    environment = {**run.source.environment, **file.environment, **source.environment}
    framework, settings = framework_named(source.framework), _values(source.settings)
    source = replace(source, name=file.name, folder=file.folder, environment=environment)
    told = framework.version_of(settings)
    config = framework.configure(source, told)
    model = config.options.given.get(config.model_key)
    run = replace(
        run,
        source=source,
        settings=settings,
        model=str(model.value).strip("'\"") if model else None,
        told_versions={framework.name: told} if told else {},
    )
    return _with_speed(run)


def _with_speed(run: RunLog) -> RunLog:
    """verl's MFU is the update's FLOPs a second over the card's peak, so the peak follows from it."""
    tokens, seconds, mfu = (run.timing.get(key) for key in ("tokens_per_step", "update_actor_s", "mfu_actor"))
    if not (tokens and seconds and mfu and (printed := shown.model_of(run))):
        return run
    try:
        gpus = int(run.settings["trainer.n_gpus_per_node"]) * int(run.settings.get("trainer.nnodes", 1))
        epochs = int(run.settings.get("actor_rollout_ref.actor.ppo_epochs", 1))
    except (KeyError, TypeError, ValueError):
        return run
    model = printed[0]
    if model.experts or gpus < 1:
        return run
    length = run.lengths.get("prompt_mean", 0) + run.timing["response_mean"]
    dense = model.all_layer_parameters + 2 * model.embedding_parameters
    flops = epochs * tokens * (6 * dense + 12 * length * model.query_size * model.layers)
    run = replace(run, timing=run.timing | {"implied_peak_tflops": flops / (seconds * mfu * gpus) / 1e12})
    alike = shown.cards_of_speed(run)
    return replace(run, gpu=alike[0], gpu_basis="inferred") if alike else run
