"""The design, the matrix, the predictions and the models, against the seal."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from vrambench.errors import InputError, first_few
from vrambench.files.schema import parse_json, read_json
from vrambench.files.text import read_text
from vrambench.study.checks import Discrepancy, changed_files, differences
from vrambench.study.hashing import digest
from vrambench.study.layout import MATRIX, PROTOCOL, SEALED, SEALED_PROTOCOL, files_under, predictions_file
from vrambench.study.seal import Seal


def check_sealed(folder: Path, seal: Seal) -> Iterator[Discrepancy]:
    """Files are compared by their bytes. Their content is then read to say what changed."""
    predictions = {predictions_file(name): name for name in seal.predictors}
    changed = list(changed_files(folder, seal.files_sha256, "edited_file", "the seal"))
    for found in changed:
        if found.kind != "missing_file" and found.file == PROTOCOL:
            yield _protocol_change(folder, seal)
        elif found.file not in predictions:
            yield found
    for file, name in predictions.items():
        edits = list(_prediction_changes(folder, name, seal.predictors[name].predictions_sha256))
        yield from edits or (found for found in changed if found.file == file)
    for name, sha256 in ((PROTOCOL, seal.protocol_sha256), (MATRIX, seal.matrix_sha256)):
        if all(found.file != name for found in changed) and _digest(_document(folder / name)) != sha256:
            yield Discrepancy("edited_file", name, f"{name} does not have the hash that the seal states.")
    for name in files_under(folder, SEALED):
        if name not in seal.files_sha256:
            yield Discrepancy("added_file", name, f"{name} was added after the seal.")


def _document(path: Path) -> Any:
    with suppress(InputError):
        return read_json(path) if path.is_file() else None
    return None


def _digest(document: Any) -> str | None:
    with suppress(InputError):
        return digest(document)
    return None


def _protocol_change(folder: Path, seal: Seal) -> Discrepancy:
    now, then = _document(folder / PROTOCOL), _document(folder / SEALED_PROTOCOL)
    if _digest(now) == seal.protocol_sha256:
        what = "its content is the same, but it was saved with other spacing, line ends or encoding"
    elif now is None:
        what = "it is no longer valid JSON"
    elif _digest(then) == seal.protocol_sha256:
        what = first_few(differences(then, now))
    else:
        return Discrepancy("edited_protocol", PROTOCOL, f"{PROTOCOL} was changed after the seal.")
    message = f"{PROTOCOL} was changed after the seal: {what}. The sealed one is {SEALED_PROTOCOL}."
    return Discrepancy("edited_protocol", PROTOCOL, message)


def _prediction_changes(folder: Path, predictor: str, sealed: dict[str, str]) -> Iterator[Discrepancy]:
    name = predictions_file(predictor)
    try:
        rows = [parse_json(line, name) for line in read_text(folder / name, stored=True).split("\n") if line]
        keys = [str(row["query_id"]) for row in rows]
    except (InputError, KeyError, TypeError):
        return
    seen = Counter(keys)
    changes = dict.fromkeys((key for key in sealed if key not in seen), "removed")
    for key, row in zip(keys, rows, strict=True):
        if key not in sealed or seen[key] > 1:
            changes[key] = "added"
        elif _digest(row) != sealed[key]:
            changes[key] = "edited"
    for key, change in changes.items():
        message = f"The prediction of {predictor} for {key} was {change} after the seal ({name})."
        yield Discrepancy("edited_prediction", name, message)
