"""Backslash escapes, as `$'…'`, `echo -e` and `printf` read them."""

import re

from vrambench.shell.limits import Budget

_ESCAPE = re.compile(r"""\\(?:([abeEfnrtv\\'"])|(0?[0-7]{1,3})|x([0-9a-fA-F]{1,2})|u([0-9a-fA-F]{1,4}))""")
_LETTERS = dict(zip("abeEfnrtv", "\a\b\x1b\x1b\f\n\r\t\v", strict=True))


def unescape(text: str, budget: Budget) -> str:
    budget.spend(text.count("\\"))
    return _ESCAPE.sub(_character, text)


def _character(match: re.Match[str]) -> str:
    if match[1]:
        return _LETTERS.get(match[1], match[1])
    code = int(match[2], 8) if match[2] else int(match[3] or match[4], 16)
    return "\ufffd" if 0xD800 <= code <= 0xDFFF else chr(code)
