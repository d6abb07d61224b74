"""RFC 3161 timestamps, through `openssl ts`. No authority is asked but the one that the user names."""

import re
import shutil
import ssl
import subprocess
from dataclasses import dataclass
from datetime import UTC, datetime
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib import request
from urllib.parse import urlsplit

from vrambench.errors import InputError, MissingRequirementError
from vrambench.files.text import read_text
from vrambench.measure.secrets import hide

_LARGEST_REPLY = 1 << 20
_PATIENCE_S = 30
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


@dataclass(frozen=True, slots=True)
class Authority:
    """Where to ask, and the root certificates that its signature must lead to; None: the system's."""

    url: str
    certificates: str | None = None


class _NoRedirects(request.HTTPRedirectHandler):
    def redirect_request(self, *arguments: object, **named: object) -> None:
        return None


def authority_at(url: str, certificate_file: Path | None) -> Authority:
    """An authority, with all checked that can be before it is asked."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or "@" in parts.netloc:
        raise InputError(
            f"{hide(url, ())}: give the authority as an http:// or https:// URL, without a login."
        )
    _program()
    return Authority(url, read_certificates(certificate_file) if certificate_file else None)


def read_certificates(path: Path) -> str:
    """The certificates in a PEM file and nothing else of it, so that no private key is ever stored."""
    found = _CERTIFICATE.findall(read_text(path, _LARGEST_REPLY))
    if not found:
        raise InputError(f"{path} holds no PEM certificate. Give the authority's root certificate.")
    return "\n".join(found) + "\n"


def fetch_reply(authority: Authority, sha256: str) -> bytes:
    """The authority's signed reply for a hash, checked against the request and its nonce."""
    query = _ts("-query", "-digest", sha256, "-sha256", "-cert")
    reply = _post(authority.url, query)
    try:
        _verified(reply, authority.certificates, "-queryfile", query)
    except InputError as error:
        remedy = "" if authority.certificates else " Give the authority's root certificate with --ca FILE."
        raise InputError(f"the reply of {authority.url} is refused: {error}{remedy}") from None
    return reply


def stamped_at(reply: bytes, sha256: str, certificates: str | None) -> datetime:
    """The time in a reply that is validly signed for a hash. Nothing is fetched."""
    return _verified(reply, certificates, "-digest", sha256)


def _post(url: str, query: bytes) -> bytes:
    try:
        asked = request.Request(url, query, {"Content-Type": "application/timestamp-query"})
        with request.build_opener(_NoRedirects).open(asked, timeout=_PATIENCE_S) as response:
            reply: bytes = response.read(_LARGEST_REPLY)
    except (OSError, HTTPException, ValueError) as error:
        why = getattr(error, "reason", error)
        raise InputError(f"{url} gave no timestamp ({why}). Check the URL, or try again later.") from None
    return reply


def _verified(reply: bytes, certificates: str | None, flag: str, expected: str | bytes) -> datetime:
    with TemporaryDirectory() as scratch:

        def file(name: str, data: bytes) -> str:
            Path(scratch, name).write_bytes(data)
            return str(Path(scratch, name))

        given = file("reply", reply)
        time = _time_in(given)
        system = ssl.get_default_verify_paths()
        ca_file = file("roots", certificates.encode()) if certificates else system.cafile
        roots = ["-CAfile", ca_file] if ca_file else ["-CApath", system.capath or system.openssl_capath]
        subject = expected if isinstance(expected, str) else file("query", expected)
        # A stamp outlives its certificate, so that is judged as of the time of the stamp.
        _ts("-verify", "-in", given, flag, subject, *roots, "-attime", str(int(time.timestamp())))
    return time


def _time_in(file: str) -> datetime:
    try:
        text = _ts("-reply", "-in", file, "-text").decode(errors="replace")
    except InputError:
        raise InputError("it is not an RFC 3161 reply.") from None
    found = re.search(r"^Time stamp: (\w+ +\d+ [\d:]+)(?:\.\d+)? (\d+) GMT", text, re.MULTILINE)
    if found is None:
        raise InputError(f"it holds no time ({' '.join(text.split())[:200]}).")
    return datetime.fromtimestamp(ssl.cert_time_to_seconds(f"{found[1]} {found[2]} GMT"), UTC)


def _program() -> str:
    if found := shutil.which("openssl"):
        return found
    raise MissingRequirementError("timestamps need the program openssl. Install it: apt install openssl")


def _ts(*arguments: str) -> bytes:
    done = subprocess.run([_program(), "ts", *arguments], capture_output=True, check=False)
    if done.returncode:
        # OpenSSL's errors read thread:error:code:library:function:reason:file:line:detail.
        fields = done.stderr.decode(errors="replace").strip().rpartition("\n")[2].split(":")
        raise InputError(f"openssl says: {': '.join(filter(None, fields[5:6] + fields[8:])) or fields[-1]}.")
    return done.stdout
