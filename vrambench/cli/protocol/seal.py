"""`vrambench protocol seal`."""

from pathlib import Path
from typing import Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.protocol.options import CertificateOption, DataOption, StudyArgument, next_step, pairs
from vrambench.errors import InputError


def command(
    folder: StudyArgument,
    predictions: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]FILE", help="Predictions of your own, for the ids of `protocol inputs`."
        ),
    ] = None,
    model_file: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=FILE", help="A fitted model to seal with that predictor."),
    ] = None,
    timestamp: Annotated[
        str | None, typer.Option(metavar="URL", help="An RFC 3161 authority, to be sent the seal's hash.")
    ] = None,
    ca: CertificateOption = None,
    data: DataOption = None,
    again: Annotated[
        bool, typer.Option("--again", help="Replace the seal of a study that has no run and no ledger entry.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Make the predictions and fix them, with the design, before anything runs."""
    from vrambench.report.study import print_seal
    from vrambench.study.audit import time_notes
    from vrambench.study.hashing import document_of
    from vrambench.study.layout import own_study
    from vrambench.study.opening import open_study
    from vrambench.study.resealing import reseal_study
    from vrambench.study.sealing import seal_study
    from vrambench.study.stamping import stamp_study
    from vrambench.study.status import status_of
    from vrambench.study.timestamps import authority_at

    if ca and not timestamp:
        raise InputError("--ca has no effect without --timestamp URL.")
    folder, authority = own_study(folder), authority_at(timestamp, ca) if timestamp else None
    models = [(name, Path(file)) for name, file in pairs("--model-file", model_file)]
    sealing = reseal_study if again else seal_study
    seal = sealing(folder, [_named(text) for text in predictions or ()], models, data)
    try:
        if authority:
            stamp_study(folder, authority)
    except InputError as error:
        raise InputError(
            f"{error}\n  The study is sealed, without a timestamp. "
            f"Ask again with: vrambench protocol timestamp {folder} --authority URL"
        ) from None
    study = open_study(folder)
    status = status_of(study)
    status["notes"] += time_notes(study.verification.stamps)
    if as_json:
        print_json(status | {"seal": document_of(seal)})
        return
    print_seal(study, status)
    next_step("run", folder)


def _named(text: str) -> tuple[str, Path]:
    name, equals, file = text.partition("=")
    if equals and name and "/" not in name and not Path(text).exists():
        return name, Path(file)
    return Path(text).stem, Path(text)
