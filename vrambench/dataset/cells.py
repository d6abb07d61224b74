"""Values from a table's cells, as people and spreadsheets spell them."""

import math
import re

from vrambench.errors import InputError

_UNKNOWN = frozenset({"", "-", "\u2013", "\u2014", "na", "n/a", "#n/a", "<na>", "nan", "none", "null"})
_FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1", "1.0", "wahr", "vrai"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0", "0.0", "falsch", "faux"), False),
}
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,.' \u00a0\u202f\u2019])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def is_blank(cell: str) -> bool:
    """Whether a cell says that its value is unknown."""
    return cell.lower() in _UNKNOWN


def number(cell: str, column: str) -> float | None:
    """A finite number, with a decimal point or comma. `1,234` could be either and is refused."""
    if is_blank(cell):
        return None
    text = cell.removesuffix("%").strip().replace("\u2212", "-")
    if _AMBIGUOUS.fullmatch(text):
        if "," in text:
            raise InputError(
                f"{column} is {cell!r}, which could mean {text.replace(',', '')} or "
                f"{text.replace(',', '.')}. Write it as one of those."
            )
    elif grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"{column} is {cell!r:.40}; it must be a number.")
    return value / 100 if cell.endswith("%") else value


def whole(cell: str, column: str, least: int = 0) -> int | None:
    """A whole number, in which a mark before three digits can only group thousands."""
    grouped = _AMBIGUOUS.fullmatch(cell) and not cell.endswith(".000")
    value = number(re.sub("[.,]", "", cell) if grouped else cell, column)
    if value is None:
        return None
    if value != int(value) or not least <= value < 2**53:
        raise InputError(f"{column} is {cell!r:.40}; it must be a whole number, at least {least}.")
    return int(value)


def mebibytes(cell: str, column: str) -> float | None:
    """An amount of GPU memory. No job takes under 1,000 MiB to three decimals, so `33,108` is thousands."""
    text = re.sub(r"(?i)\s*mib$", "", cell)
    value = number(re.sub("[.,]", "", text) if _AMBIGUOUS.fullmatch(text) else text, column)
    if value is not None and not 0 <= value < 1e15:
        raise InputError(f"{column} is {cell!r:.40}; it must be an amount of memory in MiB, at least 0.")
    return value


def flag(cell: str, column: str) -> bool | None:
    """True or false, in any usual spelling."""
    if is_blank(cell):
        return None
    if cell.lower() not in _FLAGS:
        raise InputError(f"{column} is {cell!r:.40}; it must be True or False.")
    return _FLAGS[cell.lower()]
