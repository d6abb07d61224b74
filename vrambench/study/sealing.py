"""Making a seal: predict, hash, and write everything or nothing."""

import platform
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from vrambench.bench.predictions import prediction_row, predictions_text
from vrambench.catalog.versions import installed_version
from vrambench.dataset.load import Source, load_dataset
from vrambench.dataset.model import Dataset, with_margin
from vrambench.errors import InputError, first_few
from vrambench.files.atomic import json_text, write_bytes, write_json
from vrambench.files.text import read_bytes
from vrambench.spec import DEFAULT_MARGIN_MIB
from vrambench.study import layout
from vrambench.study.checks.evidence import evidence_files
from vrambench.study.design import Protocol, parse_protocol, prompts_digest, read_protocol
from vrambench.study.exports import refuse_secrets
from vrambench.study.hashing import bytes_digest, digest, document_of, from_document, signed
from vrambench.study.layout import HEAD, LEDGER, LOCK, PROTOCOL, SEAL, SEALED
from vrambench.study.ledger import Head, holding
from vrambench.study.matrix import Matrix
from vrambench.study.opening import planned_matrix
from vrambench.study.predicting import Predicted, by_rule, check_predictors, from_file, predictor_name
from vrambench.study.seal import Seal, SealedPredictor, this_code
from vrambench.study.verifying import imported_refusal

_LIBRARIES = ("numpy", "scipy", "scikit-learn", "lightgbm")

Files = Sequence[tuple[str, Path]]  # each with its predictor's name


def seal_study(folder: Path, predictions: Files = (), models: Files = (), data: Source = None) -> Seal:
    """Seal the design's rules, given the measurements `data`, and the files of predictions and models."""
    design = read_bytes(folder / layout.PROTOCOL, stored=True)
    protocol, document = parse_protocol(design, str(folder / layout.PROTOCOL))
    if protocol.imported:
        raise InputError(imported_refusal(folder))
    _refuse_if_begun(folder)
    refuse_secrets(protocol, folder)
    matrix = planned_matrix(folder, protocol)
    predicted, sources = _predict(protocol, matrix, predictions, data)
    for rule, path in models:
        if (name := predictor_name(rule)) not in predicted:
            raise InputError(f"--model-file: there is no predictor {name}; they are {first_few(predicted)}.")
        if (file := path.name.lstrip(".")) in predicted[name].models:
            raise InputError(f"--model-file: {name} already has a file named {file}. Rename {path}.")
        predicted[name].models[file] = read_bytes(path)
    files = {layout.SEALED_PROTOCOL: design, layout.MATRIX: json_text(document_of(matrix)).encode()}
    predictors = {}
    for name, own in predicted.items():
        fitted = {f"{SEALED}/models/{name}/{file}": content for file, content in own.models.items()}
        files |= {layout.predictions_file(name): predictions_text(own.predictions).encode(), **fitted}
        rows = {each.query_id: digest(prediction_row(each)) for each in own.predictions}
        hashes = {file: bytes_digest(content) for file, content in fitted.items()}
        predictors[name] = SealedPredictor(own.origin, own.source, rows, hashes)
    versions = {name: version for name in _LIBRARIES if (version := installed_version(name))}
    given = sources and [[r.run_id, r.configuration_id, r.state, r.observed_peak_mib] for r in sources.runs]
    seal = Seal(
        frozen_at_utc=layout.now_utc(),
        protocol_sha256=digest(document),
        matrix_sha256=digest(document_of(matrix)),
        target_configurations=len(matrix.targets),
        planned_processes=len(matrix.slots),
        predictors=predictors,
        files_sha256={name: bytes_digest(data) for name, data in ({layout.PROTOCOL: design} | files).items()},
        code=this_code(),
        numerical_environment={
            "python": platform.python_version(),
            "machine": platform.machine(),
            **versions,
        },
        sources_sha256=digest(given) if sources else None,
        prompts_sha256=prompts_digest(protocol),
    )
    return _write(folder, seal, files)


def _refuse_if_begun(folder: Path) -> None:
    again = f"To start anew: vrambench protocol new NEW_DIR --from {folder}"
    if (folder / layout.SEAL).exists():
        raise InputError(f"{folder} is already sealed, and a seal is never overwritten. {again}")
    if ran := evidence_files(folder):
        raise InputError(
            f"{folder} already has runs ({first_few(ran, 3)}), and a seal must precede them all."
        )
    if left := [name for name in layout.AFTER_SEALING if (folder / name).exists()]:
        raise InputError(
            f"{folder} holds {first_few(left)} of an earlier seal, which stay as they are. {again}"
        )


def _predict(
    protocol: Protocol, matrix: Matrix, files: Files, data: Source
) -> tuple[dict[str, Predicted], Dataset | None]:
    if not protocol.predictors and not files:
        raise InputError(
            "there is nothing to seal. Name predictors in the design, or give --predictions FILE."
        )
    check_predictors([*protocol.predictors, *(f":{name}" for name, _ in files)])
    given = {predictor_name(name): from_file(path, matrix) for name, path in files}
    if not protocol.predictors:
        return given, None
    dataset = load_dataset(data)
    if protocol.margin_mib != DEFAULT_MARGIN_MIB:
        dataset = with_margin(dataset, protocol.margin_mib)
    sources = Dataset(dataset.labelled)
    made = {predictor_name(rule): by_rule(rule, matrix, sources) for rule in protocol.predictors}
    return made | given, sources


def _write(folder: Path, seal: Seal, files: Mapping[str, bytes]) -> Seal:
    """`seal.json` comes last, so that a folder which has it is whole."""
    document = signed(seal)
    seal = from_document(Seal, document, "seal", "the new seal")
    with holding(folder / layout.LOCK, f"{folder} is being sealed or run by another process."):
        _refuse_if_begun(folder)
        try:
            for name, data in files.items():
                write_bytes(folder / name, data)
            write_json(folder / HEAD, signed(Head(0, seal.sha256, "the seal")))
            write_json(folder / layout.SEAL, document)
        finally:
            if not (folder / layout.SEAL).exists():
                shutil.rmtree(folder / layout.SEALED, ignore_errors=True)
                (folder / layout.HEAD).unlink(missing_ok=True)
    return seal


def reseal_study(folder: Path, predictions: Files = (), models: Files = (), data: Source = None) -> Seal:
    """As `seal_study`, for the design as it is now. The old seal stays unless the new one can be made."""
    read_protocol(folder / PROTOCOL)
    with holding(folder / LOCK, f"{folder} is being sealed or run by another process."):
        if (folder / LEDGER).exists() or evidence_files(folder):
            raise InputError(
                f"{folder} has runs or ledger entries, which lead back to its seal, so that stays. "
                f"To start anew: vrambench protocol new NEW_DIR --from {folder}"
            )
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
            draft = Path(scratch)
            shutil.copy(folder / PROTOCOL, draft)
            try:
                seal = seal_study(draft, predictions, models, data)
            except InputError as error:
                raise InputError(str(error).replace(scratch, str(folder))) from None
            shutil.rmtree(folder / SEALED, ignore_errors=True)
            for name in (SEALED, HEAD, SEAL):
                (draft / name).replace(folder / name)
    return seal
