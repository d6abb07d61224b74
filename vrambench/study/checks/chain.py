"""The ledger, against itself, its head and the seal."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from vrambench.errors import InputError
from vrambench.study.checks import Discrepancy, read_signed
from vrambench.study.hashing import canonical, exact_json, is_intact
from vrambench.study.layout import HEAD, LEDGER
from vrambench.study.ledger import Head, LedgerEntry, ledger_lines, parse_entry


def read_chain(folder: Path, seal_sha256: str) -> tuple[list[LedgerEntry], list[Discrepancy]]:
    """The entries that can be read, in the file's order, and what is wrong with them."""
    head, entries, findings = None, [], []
    try:
        # The head is written last, so it is read first: it may then lag behind the ledger, but never lead.
        head = read_signed(Head, folder, HEAD, "ledger_head")
    except InputError as error:
        findings.append(Discrepancy("edited_ledger", HEAD, str(error)))
    try:
        lines = ledger_lines(folder)
    except InputError as error:
        return [], [*findings, Discrepancy("missing_file", LEDGER, str(error))]
    for number, line in enumerate(lines, 1):
        place = f"{LEDGER}, line {number}"
        try:
            entries.append(parse_entry(line, place))
        except InputError as error:
            findings.append(Discrepancy("edited_ledger", LEDGER, str(error)))
            continue
        document = exact_json(line, place)
        if not is_intact(document) or line != canonical(document) + b"\n":
            findings.append(Discrepancy("edited_ledger", LEDGER, f"{place} was edited: {entries[-1]}."))
    # Numbers and links mean nothing on a line that was edited.
    if not findings and head:
        findings += list(_order(entries)) or _links(entries, seal_sha256)
        hashes = {0: seal_sha256} | {entry.number: entry.sha256 for entry in entries}
        if head.entries > max(hashes):
            message = f"{_dropped(max(hashes) + 1, head.entries)} from the end; the last was {head.last}."
            findings.append(Discrepancy("dropped_entry", LEDGER, message))
        elif hashes.get(head.entries, head.last_sha256) != head.last_sha256:
            message = f"{HEAD} was written for another seal or ledger: {head.last} was replaced."
            findings.append(Discrepancy("broken_chain", HEAD, message))
    return entries, findings


def _order(entries: list[LedgerEntry]) -> Iterator[Discrepancy]:
    for earlier, later in pairwise(entries):
        if later.number <= earlier.number:
            how = "is there twice" if later == earlier else f"stands after entry {earlier.number} ({earlier})"
            yield Discrepancy("reordered_entry", LEDGER, f"Ledger entry {later.number} ({later}) {how}.")
    by_number = {entry.number: entry for entry in entries}
    for before, after in pairwise([0, *sorted(by_number)]):
        if after - before > 1:
            between = f"between {by_number.get(before, 'the seal')} and {by_number[after]}"
            yield Discrepancy("dropped_entry", LEDGER, f"{_dropped(before + 1, after - 1)}, {between}.")


def _dropped(first: int, last: int) -> str:
    which = f"entry {first} was" if first == last else f"entries {first} to {last} were"
    return f"Ledger {which} dropped"


def _links(entries: list[LedgerEntry], seal_sha256: str) -> Iterator[Discrepancy]:
    previous, name = seal_sha256, "this seal"
    for entry in entries:
        if entry.previous_sha256 != previous:
            message = f"Ledger entry {entry.number} ({entry}) does not follow from {name}: one was replaced."
            yield Discrepancy("broken_chain", LEDGER, message)
        previous, name = entry.sha256, f"entry {entry.number} ({entry})"
