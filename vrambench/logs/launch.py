"""The job's settings, where a log prints them."""

import re

from vrambench.logs.lines import parse_line

OVERRIDES = b"Error executing job with overrides"
# Best first: Hydra's list, the command under `set -x`, and the configuration that verl prints as it starts.
MARKS = (OVERRIDES, b" -m verl.trainer.", b"{'actor_rollout_ref':")


def launch_text(mark: bytes, text: bytes) -> str | None:
    """The settings in `text`, which begins at `mark`, in a form that the job reader takes."""
    lines = [parse_line(line).text for line in text.splitlines()]
    if mark == OVERRIDES:
        listed = re.search(r"overrides: \['.*?['\"]\]$", "\n".join(lines), re.DOTALL | re.MULTILINE)
        return listed[0].replace("\n", "") if listed else None
    if mark.startswith(b" -m"):
        return f"python3 {lines[0]}" if "=" in lines[0] else None
    return _dictionary(lines)


def _dictionary(lines: list[str]) -> str | None:
    kept, depth = [], 0
    for line in lines:
        if line.startswith(("{", "'", '"')):
            kept.append(line)
            unquoted = re.sub(r"'[^']*'|\"[^\"]*\"", "", line)
            depth += unquoted.count("{") - unquoted.count("}")
            if depth <= 0:
                return "\n".join(kept)
    return None
