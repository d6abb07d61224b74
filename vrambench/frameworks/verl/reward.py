"""The reward for prepared prompts. verl loads this file by its path, so it imports nothing of ours."""

from zlib import crc32


def compute_score(solution_str: str, **_: object) -> float:
    """An arbitrary figure that differs between responses, so that every update has a gradient.
    Memory does not depend on what is learnt, and no generated code is run."""
    return crc32(solution_str.encode(errors="replace")) / 2**32
