"""Text, JSON and files without secrets, user names, host names and home paths."""

import getpass
import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from vrambench.errors import InputError
from vrambench.frameworks.launching.variables import STORED_VARIABLES
from vrambench.measure.secrets import HIDDEN, LogFilter, hide_in_command
from vrambench.release.archive import Member
from vrambench.release.names import (
    ADDRESS,
    HOME,
    HOST_KEYS,
    USER_KEYS,
    Names,
    blocks,
    encoded,
    is_distinctive,
)

_USER, _HOST, _REMOVED, _TILDE = b"<user>", b"<host>", b"<removed>", b"~"
_BLANKED = dict.fromkeys(USER_KEYS, _USER.decode()) | dict.fromkeys(HOST_KEYS, _HOST.decode())
# Their values come from fixed lists, and must stay readable even if a user has such a name.
_CHOICES = frozenset(
    {
        *("algorithm", "cause", "engine", "failure_kind", "framework", "load_format", "model_type"),
        *("optimizer", "predicted_state", "state", "strategy", "terminal_stage", "vendor"),
        *("workload", "origin", "executor"),
    }
)
_PATH_BEFORE = re.compile(rb"(?:/[\w.+@-]*)*$")
_ROOT = re.compile(rb"/root(?![\w.-])")
_OCTET = rb"\.\d{1,3}"
_PRIVATE_IP = re.compile(
    rb"1(?<![\d.]1)(?:0%b|72\.(?:1[6-9]|2\d|3[01])|92\.168)%b%b(?!\.?\d)" % ((_OCTET,) * 3)
)
_NAMED_IP = re.compile(rb"ip=\d{1,3}(?:%b){3}" % _OCTET)
# A name may also follow a colour code, an escaped line end or an escaped slash.
_INSIDE_WORD = re.compile(rb"(?<=[A-Za-z0-9])(?<![\d\[]m)(?<!\\[nt])(?<!%2F)")
_LONGEST_PREFIX = 200


@dataclass(frozen=True, slots=True)
class ScrubOptions:
    """Words to remove although nothing marks them as names, and words to leave although something does."""

    remove: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for word in self.remove:
            if len(word) < 2 or not word.isprintable() or re.fullmatch(r"[\d\W]+", word) or '"' in word:
                raise InputError(
                    f"--scrub {word!r:.60} is no name or path: removing it would spoil the data."
                )


class Scrubber:
    """Removes the names that were found, wherever they stand as whole words."""

    def __init__(self, names: Names, options: ScrubOptions, secrets: LogFilter | None = None) -> None:
        self._secrets = secrets or LogFilter({}, ())
        kept = set(map(encoded, options.keep))
        hosts = {form for host in names.hosts for form in (host, host.partition(b".")[0])} - kept
        asked = [encoded(word.rstrip("/")) for word in options.remove]
        rules = [
            *((word, _literal(word), _TILDE if word.startswith(b"/") else _REMOVED) for word in asked),
            *((host, _with_siblings(host), _HOST) for host in hosts if is_distinctive(host)),
            *((user, _literal(user), _USER) for user in names.users - kept if is_distinctive(user)),
        ]
        self._rules = sorted(rules, key=lambda rule: (-len(rule[0]), rule[0], rule[2]))
        self._hosts = hosts
        self._own = [own for own in own_names() if own[1] not in options.keep]

    def text(self, text: bytes, place: str) -> bytes:
        """Some text without them. `place` is for messages."""
        text = self._secrets(text.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        text = _without_homes(text)
        if b"@" in text:
            text = b"\n".join(
                ADDRESS.sub(self._address, ln) if b"@" in ln else ln for ln in text.split(b"\n")
            )
        for _, pattern, replacement in self._rules:
            text = _replaced(pattern, replacement, text)
        text = _NAMED_IP.sub(b"ip=" + _HOST, text)
        if b"10." in text or b"172." in text or b"192.168." in text:
            text = _replaced(_PRIVATE_IP, _HOST, text)
        # Removing these unasked would make the bytes depend on who builds.
        for kind, name, pattern in self._own:
            if any(map(_starts_word, pattern.finditer(text))):
                raise InputError(
                    f"{place} shows your {kind}, {name}, where nothing marks it as one. "
                    f"Add --scrub {name} to remove it, or --keep {name} if it means something else there."
                )
        return text

    def require_clean(self, identifier: str, place: str) -> None:
        """An id names folders and is sealed, so a name cannot be taken out of it."""
        if self.text(encoded(identifier), place) != encoded(identifier):
            raise InputError(
                f"{place}: the id {identifier} holds a user or host name, and an id cannot be changed. "
                "Leave it out, or allow that name with --keep NAME."
            )

    def _address(self, match: re.Match[bytes]) -> bytes:
        """Mail and login addresses, but not a metric such as `acc/mean@k`."""
        return _USER + b"@" + _HOST if b"." in match[2] or match[2] in self._hosts else match[0]

    def document(self, value: Any, place: str, key: str = "") -> Any:
        """Some JSON values without them."""
        # Earlier versions stored every variable of a script, and told fewer options for secrets.
        if key == "variables" and isinstance(value, dict):
            value = {name: item if name in STORED_VARIABLES else HIDDEN for name, item in value.items()}
        if key == "command" and isinstance(value, list) and all(isinstance(word, str) for word in value):
            value = list(hide_in_command(value, {}))
        if isinstance(value, list):
            return [self.document(item, place, key) for item in value]
        if isinstance(value, dict):
            return {
                self._key(name, place, key): self.document(item, place, name) for name, item in value.items()
            }
        if not isinstance(value, str) or not value:
            return value
        if (key in _CHOICES or key.endswith("dtype")) and "/" not in value:
            return value
        if key.lower() in _BLANKED and not value.isdecimal():
            return _BLANKED[key.lower()]
        return self.text(encoded(value), place).decode(errors="surrogatepass")

    def _key(self, name: str, place: str, within: str) -> str:
        """The formats' own keys stay, even if a user has such a name. Stages may be named by the user."""
        own = name.isidentifier() and name.islower() and within not in ("stages", "other_peaks_mib")
        return name if own else str(self.document(name, place))

    def file(self, path: Path, copy: Path) -> Member:
        """A text file of any size: itself if it shows none, else a scrubbed `copy`."""
        original, changed = sha256(), False
        copy.parent.mkdir(parents=True, exist_ok=True)
        with copy.open("wb") as stream:
            for block in blocks(path):
                original.update(block)
                stream.write(clean := self.text(block, str(path)))
                changed = changed or clean != block
        if changed:
            return Member(copy, original.hexdigest())
        copy.unlink()
        return Member(path)


def _literal(word: bytes) -> re.Pattern[bytes]:
    return re.compile(re.escape(word) + rb"(?![A-Za-z0-9])")


def _with_siblings(host: bytes) -> re.Pattern[bytes]:
    """The other nodes of a cluster differ from `gpu-017` in the last number alone."""
    parts = re.fullmatch(rb"([A-Za-z][^.]*?[^\d.])(\d+)(\..*)?", host)
    if parts is None:
        return _literal(host)
    digits = rb"\d{%d}" % len(parts[2])
    return re.compile(re.escape(parts[1]) + digits + re.escape(parts[3] or b"") + rb"(?![A-Za-z0-9])")


def _starts_word(match: re.Match[bytes]) -> bool:
    return match[0].startswith(b"/") or not _INSIDE_WORD.match(match.string, match.start())


def _replaced(pattern: re.Pattern[bytes], replacement: bytes, text: bytes) -> bytes:
    # Looking behind in the pattern itself would cost it the quick search for its first letters.
    return pattern.sub(lambda match: replacement if _starts_word(match) else match[0], text)


def _without_homes(text: bytes) -> bytes:
    """A home and the mount point before it become `~`."""
    for pattern in (HOME, _ROOT):
        pieces, end = [], 0
        for match in pattern.finditer(text):
            before = _PATH_BEFORE.search(text, max(end, match.start() - _LONGEST_PREFIX), match.start())
            start = before.start() if before and before.end() == match.start() else match.start()
            if pattern is HOME or not text[start : match.start()].strip(b"/"):
                pieces += [text[end:start], _TILDE]
                end = match.end()
        text = b"".join([*pieces, text[end:]])
    return text


@cache
def own_names() -> tuple[tuple[str, str, re.Pattern[bytes]], ...]:
    """What would identify this user and machine: each one's kind, spelling and pattern."""
    names = {}
    with suppress(KeyError, OSError, RuntimeError):  # a container may run under a number with no name
        names["home folder"] = str(Path.home()) if len(Path.home().parts) > 2 else ""
        names["user name"] = getpass.getuser()
    names["host name"] = platform.node().partition(".")[0]
    return tuple(
        (kind, name, _literal(encoded(name)))
        for kind, name in names.items()
        if name.startswith("/") or is_distinctive(encoded(name))
    )
