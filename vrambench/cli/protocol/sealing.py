"""`protocol seal`, `timestamp`, `amend` and `verify`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.protocol.options import CertificateOption, DataOption, StudyArgument, next_step, pairs
from vrambench.errors import InputError
from vrambench.report.console import say


def seal(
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
    from vrambench.study.amending import stamp_study
    from vrambench.study.audit import time_notes
    from vrambench.study.hashing import document_of
    from vrambench.study.layout import own_study
    from vrambench.study.opening import open_study
    from vrambench.study.sealing import reseal_study, seal_study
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


def timestamp(
    folder: StudyArgument,
    authority: Annotated[
        str, typer.Option(metavar="URL", help="An RFC 3161 authority. There is no default.")
    ],
    ca: CertificateOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Have an authority sign the time at which it saw the seal and the ledger. It is sent one hash."""
    from vrambench.study.amending import stamp_study
    from vrambench.study.audit import time_notes
    from vrambench.study.layout import own_study
    from vrambench.study.timestamps import authority_at
    from vrambench.study.verifying import check_study

    folder = own_study(folder)
    stamp = stamp_study(folder, authority_at(authority, ca))
    stamps = check_study(folder).require_intact().stamps
    if as_json:
        print_json(asdict(stamps[-1]) | {"stamped_sha256": stamp.stamped_sha256, "reply": stamp.reply})
    else:
        say(f"Stamped {stamp.stamped_sha256}; the reply is {folder / stamp.reply}.")
        say("\n".join(time_notes(stamps)))


def amend(
    folder: StudyArgument,
    reason: Annotated[str, typer.Option(help="Why. It stays in the ledger and the results.")],
    changes: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...", help="Such as stopping.timeout_s=7200 or replacing.per_slot=2."
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Change a sealed study's rules for stopping and replacing, or put a note on record. Predictions stay."""
    from vrambench.report.study import amendment_line
    from vrambench.study.amending import amend_study
    from vrambench.study.collecting import amendment_row
    from vrambench.study.layout import own_study

    row = amendment_row(amend_study(own_study(folder), reason, pairs("the change", changes)))
    if as_json:
        print_json(row)
    else:
        say(f"{amendment_line(row)}\nLedger: {row['sha256']}")


def verify(
    folder: StudyArgument,
    expect: Annotated[
        str | None, typer.Option(metavar="HASH", help="A published hash of the seal or of the ledger.")
    ] = None,
    ca: CertificateOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Check, offline, that nothing has changed since it was sealed or recorded. Exits with 1 if it has."""
    from vrambench.report.study import print_audit
    from vrambench.study.audit import audit_study
    from vrambench.study.layout import locate
    from vrambench.study.timestamps import read_certificates

    audit = audit_study(locate(folder), read_certificates(ca) if ca else None, expect).to_dict()
    (print_json if as_json else print_audit)(audit)
    if not audit["ok"]:
        raise typer.Exit(1)
