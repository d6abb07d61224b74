"""Sealing anew a study that nothing has happened to."""

import shutil
import tempfile
from pathlib import Path

from vrambench.dataset.load import Source
from vrambench.errors import InputError
from vrambench.study.checks.evidence import evidence_files
from vrambench.study.design import read_protocol
from vrambench.study.layout import HEAD, LEDGER, LOCK, PROTOCOL, SEAL, SEALED
from vrambench.study.ledger import holding
from vrambench.study.seal import Seal
from vrambench.study.sealing import Files, seal_study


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
