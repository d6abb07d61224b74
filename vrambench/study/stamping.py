"""Having a study's newest hash stamped."""

from pathlib import Path

from vrambench.files.atomic import replacing
from vrambench.study.hashing import bytes_digest
from vrambench.study.layout import TIMESTAMPS
from vrambench.study.ledger import Stamp
from vrambench.study.timestamps import Authority, fetch_reply
from vrambench.study.verifying import check_study


def stamp_study(folder: Path, authority: Authority) -> Stamp:
    """Stamp the ledger's last entry, or the seal if there is none. Only that hash is sent."""
    ledger = check_study(folder).ledger()
    entries = ledger.entries()
    sha256 = entries[-1].sha256 if entries else ledger.seal_sha256
    name = f"{TIMESTAMPS}/{len(entries)}-{sha256[:12]}"
    reply, certificate = f"{name}.tsr", f"{name}.pem"
    files = {reply: fetch_reply(authority, sha256)}
    if authority.certificates:
        files[certificate] = authority.certificates.encode()
    hashes = {file: bytes_digest(data) for file, data in files.items()}
    stamp = Stamp(sha256, authority.url, reply, hashes, certificate if authority.certificates else None)
    try:
        for file, data in files.items():
            with replacing(folder / file) as stream:
                stream.write(data)
        ledger.append(stamp)
    finally:
        if not any(entry.stamp == stamp for entry in ledger.entries()):
            for file in files:
                (folder / file).unlink(missing_ok=True)
    return stamp
