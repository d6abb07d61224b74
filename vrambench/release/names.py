"""The user names and host names that some evidence shows.

They are found in the evidence and never taken from this machine, so that anyone gets the same bytes from it.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

_BLOCK_BYTES = 1 << 20
_NAME = rb"[A-Za-z0-9_\x80-\xff](?:[\w.\x80-\xff-]{0,252}[A-Za-z0-9_\x80-\xff])?"
_NAMED = rb"(" + _NAME + rb")"
# With the levels that large sites put in between, as in /home1/01234/ada and /global/homes/a/ada.
HOME = re.compile(rb"/(?:home\w?|[Uu]sers?|people|u)/(?:(?:users?|\w|\d+)/(?=\w))*" + _NAMED)
ADDRESS = re.compile(rb"(?<![\w.+-])([\w.+-]{1,64})@([A-Za-z][\w-]*(?:\.[\w-]+)*)")

# Each pattern follows some text that it needs, which is much quicker to look for.
_USERS = (
    (b"/", HOME),
    (b"USER", re.compile(rb"USER(?:NAME)?['\"]?(?:=|: )['\"]?" + _NAMED)),
    (b"LOGNAME", re.compile(rb"LOGNAME['\"]?(?:=|: )['\"]?" + _NAMED)),
    (b"torchinductor_", re.compile(rb"torchinductor_" + _NAMED)),
    (b"logged in as: ", re.compile(rb"logged in as: (?:\x1b\[\d+m)?" + _NAMED)),
)
_HOST_VARIABLES = rb"(?:HOSTNAME|NODENAME|NODELIST|SUBMIT_HOST|MASTER_ADDR)['\"]?(?:=|: )['\"]?"
_HOSTS = (
    *((hint, re.compile(_HOST_VARIABLES + _NAMED)) for hint in (b"HOST", b"NODE", b"MASTER_ADDR")),
    (b"] NCCL ", re.compile(rb"(?:(?<![\w.\[-])|(?<=\dm))" + _NAMED + rb":\d+:\d+ \[\d+\] NCCL ")),
    (b"srun: error: ", re.compile(rb"srun: error: " + _NAMED + rb": task")),
    (b" CANCELLED", re.compile(rb" ON " + _NAMED + rb" CANCELLED")),
    (b"  host  ", re.compile(rb"  host +: " + _NAMED)),
)
USER_KEYS = frozenset({"user", "username", "user_name", "owner"})
HOST_KEYS = frozenset({"host", "hostname", "host_name", "node", "node_name", "nodelist"})

# They identify nobody, and logs and records need them. They are still removed from paths and addresses.
_COMMON = frozenset(
    b"""
    actor admin amdsmi app bin cache checkpoint checkpoints code colab conda config cpu critic cuda data
    dataset datasets default dev device docker end env error event false file gpu gpus grpo head home host
    id idle in info init initializing ip is it jovyan lengths lib llama local localhost log login logprob
    logs lora main master max mean memory mib min model models no node none null nvidia nvml of old on or
    prompt python qwen rank ray reference removed response rollout root rows rule run runner runs sample
    samples scratch server shared src stage start step sync sysfs test time tmp to torch train trainer
    training trl true ubuntu until update user users validation values venv verl vllm weight work worker
    workspace
    """.split()
)


@dataclass(frozen=True, slots=True)
class Names:
    """As bytes, since a log need not be valid text."""

    users: frozenset[bytes] = frozenset()
    hosts: frozenset[bytes] = frozenset()

    def __or__(self, other: "Names") -> "Names":
        return Names(self.users | other.users, self.hosts | other.hosts)


def is_distinctive(name: bytes) -> bool:
    """Whether a name can be removed wherever it stands, without harm to the text around it."""
    wordlike = len(name) > 1 and re.fullmatch(_NAME, name) and re.search(rb"[A-Za-z\x80-\xff]", name)
    return bool(wordlike) and name.lower() not in _COMMON


def encoded(text: str) -> bytes:
    """Any string as bytes; JSON may hold halves of characters."""
    return text.encode(errors="surrogatepass")


def blocks(path: Path) -> Iterator[bytes]:
    """A file in pieces of bounded size that end with a line, or at least with a word."""
    pending = b""
    with path.open("rb") as stream:
        while chunk := stream.read(_BLOCK_BYTES):
            pending += chunk
            start = max(0, len(pending) - _BLOCK_BYTES // 2)
            breaks = (pending.rfind(mark, start) + 1 for mark in (b"\n", b"\r", b" ", b",", b"\0"))
            cut = len(pending) if len(chunk) < _BLOCK_BYTES else next(filter(None, breaks), len(pending))
            yield pending[:cut]
            pending = pending[cut:]
    if pending:
        yield pending


def names_in_text(text: bytes) -> Names:
    """Those in home paths, variables, and the messages of Slurm, NCCL, torchrun and the like."""

    def found(patterns: Iterable[tuple[bytes, re.Pattern[bytes]]]) -> frozenset[bytes]:
        return frozenset(name for hint, pattern in patterns if hint in text for name in pattern.findall(text))

    return Names(found(_USERS), found(_HOSTS))


def names_in_file(path: Path) -> Names:
    """Those in a text file of any size."""
    names = Names()
    for block in blocks(path):
        names |= names_in_text(block)
    return names


def names_in_document(document: object) -> Names:
    """Those in the strings of some JSON values, and under keys such as `hostname`."""
    pairs = [(key.lower(), encoded(text)) for key, text in _strings(document, "")]
    keyed = (frozenset(text for key, text in pairs if key in keys) for keys in (USER_KEYS, HOST_KEYS))
    return Names(*keyed) | names_in_text(b"\n".join(text for _, text in pairs))


def _strings(value: object, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, key)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield "", name
            yield from _strings(item, name)
