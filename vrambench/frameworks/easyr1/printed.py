"""The configuration that EasyR1 prints as it starts."""

import json
import re

from vrambench.config.settings import Source, flatten

_START = re.compile(r'(?m)^([^\n#]{0,120}?pid=\d+[^)\n]{0,80}\)\S{0,8} )  "data": \{$')
_MEMBER = re.compile(r"""\}$|  +(?:["\]}]|-?\d|true|false|null)""")
_MOST_CHARACTERS = 200_000


def read_log(text: str, name: str) -> Source | None:
    """The JSON behind the runner's name. Other workers write between its lines."""
    if (found := _START.search(text)) is None:
        return None
    lines = text[found.start() : found.start() + _MOST_CHARACTERS].split("\n")
    runner = found[1][found[1].rindex("pid=") :]
    own = [line.partition(runner)[2].rstrip() for line in lines]
    try:
        document = json.JSONDecoder().raw_decode("{" + "".join(filter(_MEMBER.match, own)))[0]
    except (ValueError, RecursionError):
        return None
    place = f"{name}, from line {text.count(chr(10), 0, found.start()) + 1}"
    return Source("easyr1", tuple(flatten(document, place)), ran=True) if "worker" in document else None
