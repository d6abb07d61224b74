"""Reads a log piece by piece, in constant memory: its messages, and the settings that it prints."""

import re
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace
from itertools import chain
from os import PathLike
from typing import NamedTuple

from vrambench.files.pieces import read_pieces
from vrambench.files.text import display_name
from vrambench.logs.account import CONTEXT_BYTES, Account, Sighting
from vrambench.logs.diagnosis import Diagnosis
from vrambench.logs.facts import DUMP
from vrambench.logs.lines import last_index, parse_line
from vrambench.logs.messages import LAST_WORDS, TRIGGERS, Message
from vrambench.logs.recognise import ASSERTION, recognise
from vrambench.logs.refused import refusal_fragments
from vrambench.logs.stream import is_notebook, notebook_outputs

# One search per word is several times faster than one search for any of them.
_TRIGGERS = [re.compile(trigger) for trigger in TRIGGERS]
_WORDS = [re.split(rb"[^a-z_ ]", trigger)[0] for trigger in TRIGGERS]  # with which each begins
_NUMERIC, _SAMPLE_BYTES = b"0123456789", 1 << 16
_NEW_ATTEMPT = re.compile(
    rb"Started a local Ray instance|Connected to Ray cluster|Setting OMP_NUM_THREADS env"
)
_OVERRIDES = b"Error executing job with overrides"
# Best first: Hydra's list, the command under `set -x`, and the configuration that verl prints as it starts.
_MARKS = (_OVERRIDES, b" -m verl.trainer.", DUMP)
# The marks of a whole configuration: verl's, TRL's, EasyR1's, and OpenRLHF's in its two forms.
_WHOLE = (DUMP, b"GRPOConfig(\n", b'   "data": {', b"Namespace(ref_num_nodes=", b"namespace(ref=namespace(")
_JOB_ENDED = re.compile(_OVERRIDES + rb"|ChildFailedError|HYDRA_FULL_ERROR=1 for")
_CODED = re.compile(rb"code|memory_saver|\bel\b")  # lines in which a number decides the meaning
_REACH = 2048  # of a line, on either side of a trigger
_HELD_BYTES = 4 * _REACH  # wait for this much of what follows, in case a message is wrapped or cut
_LAUNCH_BYTES = 1 << 19  # verl's configuration takes about 90 KB behind Ray's prefixes
_REMEMBERED_LINES = 4096


class Excerpt(NamedTuple):
    """A log from the start of a line that prints settings."""

    line: int
    text: str
    is_whole: bool  # a configuration, and not only the overrides


class LogScanner:
    """Feed it a log as it grows, and ask at any time."""

    def __init__(self) -> None:
        self._account = Account()
        self._past = b""  # the end of what has been scanned
        self._held = b""
        self._line = 1  # the number of the first held line
        self._launches: dict[bytes, tuple[int, bytes]] = {}  # by mark: its line, and the log from there
        # Logs repeat themselves but for the numbers, so most lines need to be recognised only once.
        self._known: dict[bytes, Message | None] = {}

    def feed(self, text: str | bytes) -> None:
        """Take the next piece, cut anywhere. Bytes are UTF-8."""
        self._held += text.encode(errors="replace") if isinstance(text, str) else text
        limit = len(self._held) - _HELD_BYTES
        if limit >= _HELD_BYTES:
            cuts = (self._held.rfind(mark, limit - _REACH, limit) + 1 for mark in (b"\n", b"\r", b" "))
            self._scan(next(filter(None, cuts), limit))

    @property
    def fatal(self) -> bool:
        """Whether a message has been seen that runs do not survive, and no progress since."""
        return self._caught_up()._account.fatal

    @property
    def last_step(self) -> int | None:
        """The furthest training step that has been logged as done."""
        return self._caught_up()._account.progress.last_step

    def diagnosis(self) -> Diagnosis:
        """The verdict, if the log were to end here."""
        scanner = self._caught_up()
        found = (
            _launch_text(mark, scanner._launches[mark][1]) for mark in _MARKS if mark in scanner._launches
        )
        launch = next(filter(None, found), None)
        return replace(scanner._account.verdict(launch or ""), launch=launch)

    def excerpts(self) -> tuple[Excerpt, ...]:
        """The last configuration and the last list of overrides, in the log's order."""
        kept = self._caught_up()._launches
        marks = sorted(kept.keys() & {_OVERRIDES, *_WHOLE}, key=kept.__getitem__)
        texts = (re.sub(r"\r\n?", "\n", kept[mark][1].decode(errors="replace")) for mark in marks)
        return tuple(Excerpt(kept[m][0], text, m in _WHOLE) for m, text in zip(marks, texts, strict=True))

    def _caught_up(self) -> "LogScanner":
        scanner = copy(self)
        scanner._account, scanner._launches = self._account.copy(), dict(self._launches)
        scanner._known = {}  # The last line may be only half there.
        scanner._scan(len(self._held))
        return scanner

    def _scan(self, count: int) -> None:
        """Work through the first `count` held bytes."""
        text, start = self._past + self._held, len(self._past)
        end = start + count
        block = text[start:end]
        self._account.extend_contexts(block)
        self._keep_launches(text, start, end)
        folded = text.lower().replace(b"\r", b"\n")
        read = start
        for left, right in _candidates(folded, start, end, _present(folded, start, end, self._is_spent)):
            key = folded[left:right].translate(None, _NUMERIC)
            if self._is_spent(key):
                continue
            known = self._known.get(key)
            if left > read:
                self._advance(text[read:left])
                self._line += text.count(b"\n", read, left)
                read = left
            if known is None or self._account.has_room(known.weight):
                self._consider(key, text, left, right, end)
        self._advance(text[read:end])
        self._line += text.count(b"\n", read, end)
        self._past, self._held = text[max(0, end - CONTEXT_BYTES) : end], text[end:]

    def _is_spent(self, key: bytes) -> bool:
        """Whether a line like this was seen, and another would add nothing."""
        return key in self._known and ((known := self._known[key]) is None or self._account.is_repeat(known))

    def _advance(self, text: bytes) -> None:
        if self._account.ended and (attempt := _NEW_ATTEMPT.search(text)):
            self._account, text = Account(restarted=True), text[attempt.start() :]
        self._account.advance(text)

    def _consider(self, key: bytes, text: bytes, left: int, right: int, end: int) -> None:
        line = parse_line(text[left:right])
        asserted = ASSERTION in line.text
        earlier = text[max(0, left - _REACH) : left].rstrip().splitlines()[-12 if asserted else -1 :]
        later = text[right : right + _REACH].lstrip().splitlines()[:2]
        found = recognise([parse_line(x).text for x in earlier], line, [parse_line(x).text for x in later])
        if len(self._known) >= _REMEMBERED_LINES:
            self._known.clear()
        if _JOB_ENDED.search(text, left, right):
            self._account.ended = True
        elif not asserted and not _CODED.search(key):
            self._known[key] = found[0] if found else None
        if found:
            before = text[max(0, right - CONTEXT_BYTES) : right]
            after = text[right : min(end, right + CONTEXT_BYTES)]
            self._account.add(Sighting(found[0], found[1][:1000], self._line, before, after))

    def _keep_launches(self, text: bytes, start: int, end: int) -> None:
        for mark in dict.fromkeys((*_MARKS, *_WHOLE)):
            line, kept = self._launches.get(mark, (0, b""))
            if (at := last_index(text, mark, start, end + len(mark) - 1)) >= 0:
                left = max(text.rfind(b"\n", 0, at) + 1, text.rfind(b"\r", 0, at) + 1, at - _REACH)
                line = self._line + text.count(b"\n", start, at)
                self._launches[mark] = line, text[left : min(end, at + _LAUNCH_BYTES)]
            elif 0 < len(kept) < _LAUNCH_BYTES:
                self._launches[mark] = line, kept + text[start : min(end, start + _LAUNCH_BYTES)]


def _present(
    folded: bytes, start: int, end: int, is_spent: Callable[[bytes], bool]
) -> list[re.Pattern[bytes]]:
    """The triggers worth a search. Without their numbers, the lines of most logs are a few that repeat."""
    sample = folded[start : min(end, start + _SAMPLE_BYTES)].translate(None, _NUMERIC).split(b"\n")
    if end - start < 4 * _SAMPLE_BYTES or 2 * sum(map(len, set(sample))) > sum(map(len, sample)):
        return _TRIGGERS
    lines = set(folded[start:end].translate(None, _NUMERIC).split(b"\n"))
    distinct = b"\n".join(line for line in lines if not is_spent(line))
    return [trigger for trigger, word in zip(_TRIGGERS, _WORDS, strict=True) if word in distinct]


def _candidates(
    folded: bytes, start: int, end: int, triggers: list[re.Pattern[bytes]]
) -> list[tuple[int, int]]:
    """The spans of the lines that hold a trigger; of a very long line, the stretches around its triggers."""
    hits = [hit.start() for each in triggers for hit in each.finditer(folded, start, end)]
    if end == len(folded):
        # Earlier in a log, a refusal is found as the exception that it nearly always is.
        words = (*LAST_WORDS, *refusal_fragments())
        tail = (folded.rfind(word, max(start, end - _HELD_BYTES)) for word in words)
        hits += [hit for hit in tail if hit >= 0]
    spans, covered = [], 0
    for hit in sorted(hits):
        if hit >= covered:
            left = folded.rfind(b"\n", max(0, hit - _REACH), hit) + 1 or max(0, hit - _REACH)
            covered = right = folded.find(b"\n", hit, hit + _REACH)
            if right < 0:
                covered, right = hit + _REACH // 2, min(len(folded), hit + _REACH)
            spans.append((left, right))
    return spans


def diagnose_file(path: str | PathLike[str]) -> Diagnosis:
    """Why the run that wrote this log ended. `-` is standard input; it may be compressed, or a notebook."""
    scanner, rest = LogScanner(), read_pieces(path)
    head = next(rest, b"")
    pieces, notebook = chain([head], rest), is_notebook(head)
    for piece in notebook_outputs(pieces, display_name(path)) if notebook else pieces:
        scanner.feed(piece)
    diagnosis = scanner.diagnosis()
    if notebook and diagnosis.line:
        return replace(diagnosis, notes=(*diagnosis.notes, "Lines are counted through the cells' outputs."))
    return diagnosis


def _launch_text(mark: bytes, text: bytes) -> str | None:
    """The settings in `text`, from `mark` on, in a form that the job reader takes."""
    lines = (parse_line(line).text for line in text[text.find(mark) :].splitlines())
    if mark == _OVERRIDES:
        listed = re.search(r"overrides: \['.*?['\"]\]$", "\n".join(lines), re.DOTALL | re.MULTILINE)
        return listed[0].replace("\n", "") if listed else None
    if mark.startswith(b" -m"):
        return f"python3 {command}" if "=" in (command := next(lines, "")) else None
    return _dictionary(lines)


def _dictionary(lines: Iterable[str]) -> str | None:
    kept, depth = [], 0
    for line in lines:
        if line.startswith(("{", "'", '"')):
            kept.append(line)
            unquoted = re.sub(r"'[^']*'|\"[^\"]*\"", "", line)
            depth += unquoted.count("{") - unquoted.count("}")
            if depth <= 0:
                return "\n".join(kept)
    return None
