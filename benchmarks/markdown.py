"""Generated blocks of the manual. One stands between `<!-- generated: NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Iterable, Mapping

_BLOCK = re.compile(r"^(<!-- generated: ([\w-]+) -->\n).*?^(<!-- end -->)$", re.MULTILINE | re.DOTALL)


def table(header: str, rows: Iterable[Iterable[object]]) -> str:
    """`header` has its columns between bars."""
    lines = (f"| {' | '.join(map(str, row))} |" for row in rows)
    return "\n".join([f"| {header} |", "|---" * (header.count("|") + 1) + "|", *lines])


def block_names(page: str) -> list[str]:
    return [found[2] for found in _BLOCK.finditer(page)]


def with_blocks(page: str, blocks: Mapping[str, str]) -> str:
    """The page with these blocks in the place of its own. All else stays as it is."""
    return _BLOCK.sub(lambda old: f"{old[1]}{blocks[old[2]]}\n{old[3]}" if old[2] in blocks else old[0], page)
