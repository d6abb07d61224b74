"""What a verification did: each check, and how it came out."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from vrambench.errors import first_few


@dataclass(frozen=True, slots=True)
class ReleaseCheck:
    """`detail` says what was checked, what is wrong, or why the check could not be made.

    A `skipped` check lacks a file that the release names. A `noted` one is beyond any copy of the release.
    """

    name: str
    status: Literal["passed", "failed", "skipped", "noted"]
    detail: str


def skipped(name: str, why: str) -> ReleaseCheck:
    """A check that lacks a file."""
    return ReleaseCheck(name, "skipped", why)


def judged(name: str, problems: Iterable[str], passed: str) -> ReleaseCheck:
    """A check that fails with any problem."""
    listed = first_few(problems, 8)
    return ReleaseCheck(name, "failed" if listed else "passed", listed or passed)


@dataclass(frozen=True, slots=True)
class CheckedRelease:
    """`layout` is `vrambench` for our own releases and `published` for the original study's."""

    place: str
    layout: Literal["vrambench", "published"]
    release: str | None
    checks: tuple[ReleaseCheck, ...]

    def with_status(self, status: str) -> list[ReleaseCheck]:
        """The checks that came out one way."""
        return [check for check in self.checks if check.status == status]

    @property
    def passed(self) -> bool:
        """Whether no check failed. Some may have been skipped."""
        return not self.with_status("failed")

    @property
    def failures(self) -> str:
        """The failed checks, for a message."""
        return "; ".join(f"{check.name}: {check.detail}".rstrip(".") for check in self.with_status("failed"))

    def to_dict(self) -> dict[str, Any]:
        """The verification as JSON values."""
        unmade = [check.name for check in self.with_status("skipped")]
        return {"status": "passed" if self.passed else "failed", **asdict(self), "not_checked": unmade}


def differences(stated: Any, computed: Any, place: str = "") -> Iterator[str]:
    """Where stated figures are not the computed ones. A later version may compute more than was stated."""
    if isinstance(stated, Mapping) and isinstance(computed, Mapping):
        for key, value in stated.items():
            yield from differences(value, computed.get(key), f"{place}.{key}" if place else key)
    elif stated != computed:
        yield f"{place} is stated as {stated!r:.80} and computed as {computed!r:.80}"
