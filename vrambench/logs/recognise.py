"""Which message a line holds, and whether it is reported, only quoted, or merely a warning."""

import re
from functools import cache

from vrambench.logs.diagnosis import Outcome
from vrambench.logs.lines import LogLine
from vrambench.logs.messages import EXCEPTION, MESSAGES, RECOVERED, SIDE_EXCEPTION, Message, Weight
from vrambench.logs.refused import refusal_message

_TRANSPORT = re.compile(
    r"BrokenPipe|Connection\w*Error|CancelledError|EOFError|ZMQError|loop is closed|: cancelled"
)
_EXCEPTION = re.compile(r"(?:^|(?<=[\s\]:]))[\w.]{0,80}[A-Za-z](?:Error|Exception)(?:: |:?$)|^Exception: ")
_QUOTED = re.compile(
    r"""(?:❱? ?\d+ [│ ]+)?(?:(?:raise|assert|except|if|elif|echo|export) |f"|\#|\++ )"""
    r"""|-+> ?\d+ |\d+(?: {5}| +(?:f?["']|[\w.]+\(f?["']|[\w.]+ = ))"""  # a notebook's numbered source
    r"""|\[(?:prompt|response|ground_truth)\]"""
)
ASSERTION = "AssertionError"
_RAN = re.compile(r'File "|-+> ?\d+ |❱')
_WARNING = re.compile(r"\b(?:WARNING|WARN|INFO|DEBUG)\b|\[W\d* |[a-z]Warning: |^[Ww]arning\b")
_HANDLED = re.compile(
    r"\b(?:retrying|will retry|skipping|falling back|recovered|reducing (?:the )?(?:micro.?)?batch"
    r"|(?:to avoid|to prevent|(?:may|might) cause|if you (?:see|hit|get|encounter|run into))\b"
    r".{0,30}memory)"
)


@cache
def _patterns() -> list[tuple[str, re.Pattern[str], Message]]:
    """Each phrase with the letters it begins with, which rule out most lines at little cost.

    A space also matches nothing, because wrapped lines are joined without one.
    """
    phrases = [(line.strip(), message) for message in MESSAGES for line in message.phrases.splitlines()]
    return [
        (re.split("[^a-z_]", phrase.lstrip("^"))[0], re.compile(re.sub(r" \??", r"\\s*", phrase)), message)
        for phrase, message in phrases
    ]


def recognise(before: list[str], line: LogLine, after: list[str]) -> tuple[Message, str] | None:
    """The message on a line, which may be wrapped onto its neighbours, and the text that holds it."""
    if _QUOTED.match(line.text):
        return None
    found = _known("".join(before[-1:]), line.text, "".join(after))
    if found is None or Weight.ERROR <= found[0].weight < Weight.HARMLESS:
        refusal = _refusal(before, line.text, after)
        if refusal and _EXCEPTION.match(line.text) and not _WARNING.search(line.prefix):
            return refusal  # Its advice may read like an error that was handled.
        found = refusal or found
    if found is None and (raised := _EXCEPTION.search(line.text)):
        aside = raised.start() > 0 or _TRANSPORT.search(line.text)
        found = SIDE_EXCEPTION if aside else EXCEPTION, line.text
    if found is None or found[0].fatal_as_warning or not _only_a_warning(line):
        return found
    return (RECOVERED, found[1]) if found[0].outcome is Outcome.MEMORY_FAILURE else None


def _known(before: str, text: str, after: str) -> tuple[Message, str] | None:
    head, own = before.lower(), text.lower()
    joined, start, end = head + own + after.lower(), len(head), len(head) + len(own)
    for lead, pattern, message in _patterns():
        if lead not in joined:
            continue
        if found := pattern.search(own):
            return message, text[max(0, found.start() - 300) : found.end() + 600]
        found = pattern.search(joined)
        # A wildcard would join unrelated lines.
        if found and found.start() < end and found.end() > start and ".{" not in pattern.pattern:
            parts = (before if found.start() < start else "", text, after if found.end() > end else "")
            return message, " ".join(filter(None, parts))
    return None


def _refusal(before: list[str], text: str, after: list[str]) -> tuple[Message, str] | None:
    readings = [text]
    if ASSERTION in text:  # Many have no words of their own, and only the statement says which it is.
        start = max((at for at, line in enumerate(before) if _RAN.match(line)), default=len(before) - 1)
        statement = before[start + 1 :] if before and before[start].startswith("File") else before[start:][:1]
        readings.append(" ".join(line for line in statement if line.strip("^~")))
    if _EXCEPTION.search(text):  # Wrapped, or on the next line, where pydantic and Hydra put it.
        rest = [line for line in after if not _QUOTED.match(line)]
        readings += [gap.join([text, *rest]) for gap in (" ", "")]
    return next(((message, reading) for reading in readings if (message := refusal_message(reading))), None)


def _only_a_warning(line: LogLine) -> bool:
    return bool(_WARNING.search(line.prefix + line.text[:200]) or _HANDLED.search(line.text.lower()))
