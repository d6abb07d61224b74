"""Keeping tokens out of what is stored."""

import re
from collections.abc import Iterable, Mapping
from itertools import pairwise

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"(?:^|[^a-z])(?:token|secret|password|passwd|credentials?|(?:api|access|private|secret)[-_]?key(?:_id)?)$",
    re.IGNORECASE,
)
_SPECIAL_TOKEN = re.compile(r"(?:eos|bos|pad|unk|stop)[-_]token$", re.IGNORECASE)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s:@]+:[^/\s@]+(?=@)")
_SHORTEST = 8  # shorter values, such as 1 or true, would blank out ordinary text


def secret_values(variables: Mapping[str, str], command: Iterable[str]) -> list[str]:
    """The values of variables and options that are named like secrets, longest first."""
    words = list(command)
    pairs = [*variables.items(), *(word.partition("=")[::2] for word in words)]
    pairs += [(flag, value) for flag, value in pairwise(words) if flag.startswith("-")]
    values = {
        value
        for name, value in pairs
        if len(value) >= _SHORTEST and _SECRET_NAME.search(name) and not _SPECIAL_TOKEN.search(name)
    }
    return sorted(values, key=len, reverse=True)


def hide(text: str, secrets: Iterable[str]) -> str:
    """Text without those values, Hugging Face tokens, or the passwords in URLs."""
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    if "hf_" in text:
        text = _HUB_TOKEN.sub(HIDDEN, text)
    return _URL_PASSWORD.sub(HIDDEN, text) if "@" in text else text
