"""`vrambench protocol timestamp`."""

from dataclasses import asdict
from typing import Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.protocol.options import CertificateOption, StudyArgument, say


def command(
    folder: StudyArgument,
    authority: Annotated[
        str, typer.Option(metavar="URL", help="An RFC 3161 authority. There is no default.")
    ],
    ca: CertificateOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Have an authority sign the time at which it saw the seal and the ledger. It is sent one hash."""
    from vrambench.study.audit import time_notes
    from vrambench.study.layout import own_study
    from vrambench.study.stamping import stamp_study
    from vrambench.study.timestamps import authority_at
    from vrambench.study.verifying import check_study

    folder = own_study(folder)
    stamp = stamp_study(folder, authority_at(authority, ca))
    stamps = check_study(folder).require_intact().stamps
    if as_json:
        print_json(asdict(stamps[-1]) | {"stamped_sha256": stamp.stamped_sha256, "reply": stamp.reply})
    else:
        say(f"Stamped {stamp.stamped_sha256}; the reply is {folder / stamp.reply}.", *time_notes(stamps))
