"""Bounds on the work that a script may ask for, so that a runaway one is refused at once."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from vrambench.errors import InputError

MAX_BYTES = 10_000_000
MAX_DEPTH = 64
# A step is about one word or statement; a launch script takes one or two thousand.
MAX_STEPS = 120_000
CHARACTERS_PER_STEP = 256
# Steps give the same verdict on every machine. A clock, where there is one, stops what they underprice.
MAX_CPU_SECONDS = 1.0


class Budget:
    """Shared by everything that reads one script, text given to `eval` included."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.line = 1
        self._steps = 0
        self._depth = 0
        self._next_check = 0
        self._clock = getattr(time, "thread_time", lambda: 0.0)
        self._start = self._checked = self._clock()
        self._longest_s = 0.0

    def spend(self, steps: int = 1, characters: int = 0) -> None:
        self._steps += steps + characters // CHARACTERS_PER_STEP
        if self._steps >= self._next_check:
            self._next_check = self._steps + 64
            if self._steps > MAX_STEPS or self._seconds() > MAX_CPU_SECONDS:
                raise self.exhausted()

    def _seconds(self) -> float:
        """Less the longest wait between checks: in a large process, a garbage collection takes a second."""
        before, self._checked = self._checked, self._clock()
        self._longest_s = max(self._longest_s, self._checked - before)
        return self._checked - self._start - self._longest_s

    def exhausted(self) -> InputError:
        return self.refusal("is too long, or loops or expands without bound")

    def too_deep(self) -> InputError:
        return self.refusal(f"nests or recurses too deeply (the limit is {MAX_DEPTH} levels)")

    def refusal(self, cause: str) -> InputError:
        return InputError(
            f"{self.name}, line {self.line}: the script {cause}. "
            "Give only the launch command and the variables that it uses."
        )

    @contextmanager
    def deeper(self) -> Iterator[None]:
        if self._depth >= MAX_DEPTH:
            raise self.too_deep()
        self.spend()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
