"""`vrambench protocol verify`."""

from typing import Annotated

import typer

from vrambench.cli.common import JsonFlag, print_json
from vrambench.cli.protocol.options import CertificateOption, StudyArgument


def command(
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
    if as_json:
        print_json(audit)
    else:
        print_audit(audit)
    if not audit["ok"]:
        raise typer.Exit(1)
