"""One line of a log, apart from what Ray, torchrun, Slurm and loggers put around it."""

import re
from typing import NamedTuple

# Colours also turn up without their escape character, or with it spelt out, once a log has been pasted.
_COLOUR = re.compile(
    r"(?:\x1b|\\u001b|\\x1b|\\033|\^\[|␛|\ufffd)\[[0-9;?]*[A-Za-z]|\[\d{1,2}(?:;\d{1,3})*m|\0"
)
_PREFIX = re.compile(
    r"""(?:\s+|[│|>]
    |\([^()]{0,80}?pid=\d+[^()]{0,60}\)|\(raylet[^()]{0,40}\)          # Ray, and vLLM's processes
    |\[[A-Za-z]{0,8}\ ?\d+\]:                                          # torchrun
    |(?!E[A-Z]\d{4}:)[\w.-]{0,30}\d:(?=\s)                             # srun --label, pdsh; not CANN's codes
    |(?:\d{4}-)?\d\d-\d\d[\ T]\d\d:\d\d:\d\d[.,\d]*Z?                  # a time
    |\[\d{4}-\d\d-\d\d[^\]]{0,60}\]
    |\[?(?:CRITICAL|ERROR|WARNING|INFO|DEBUG)\b[\]:]?
    |\[?[\w/.]{1,80}\.py:\d+(?:\]|\ --)                                # the logging call's place
    )*""",
    re.VERBOSE,
)
# Colab, JupyterLab and VS Code make links of paths and line numbers, and a copy keeps them.
_LINK = re.compile(r"\[([^\[\]]{1,400})\]\([\w-]{2,30}:[^()\s]{0,1000}\)|</?a(?: href=[^<>]{0,1000})?>")
_SUFFIX = re.compile(r"\[repeated \d+x across cluster\].*")
_PROCESS = re.compile(r"pid=\d+|\[[a-z]+\d+\]|^\s*\d+:")


class LogLine(NamedTuple):
    """`prefix` holds the process, the time and the level."""

    prefix: str
    text: str

    @property
    def process(self) -> tuple[str, ...]:
        """What tells this line's writer from the others that share the log."""
        return tuple(_PROCESS.findall(self.prefix))


def last_index(text: bytes, word: bytes, start: int = 0, end: int | None = None) -> int:
    """As `rfind`, but quick where the word is absent: `find` is faster, and for one byte by far."""
    if text.find(word[:1], start, end) < 0 or text.find(word, start, end) < 0:
        return -1
    return text.rfind(word, start, end)


def parse_line(raw: bytes) -> LogLine:
    """A line without colours, split after its prefixes."""
    line = _SUFFIX.sub("", _COLOUR.sub("", raw.decode(errors="replace"))).replace("\xa0", " ")
    if "](" in line or "</a>" in line:
        line = _LINK.sub(r"\1", line)
    prefix = _PREFIX.match(line)
    end = prefix.end() if prefix else 0
    return LogLine(line[:end], line[end:].rstrip("│ \t\r\n"))
