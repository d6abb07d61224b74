"""The metrics that verl and TRL log for each step: on the console, as JSON, or as a printed dictionary."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from statistics import fmean, median

Step = dict[str, float]  # by the logger's own names

# verl's name, then TRL's; TRL before 0.17 logged only `completion_length`.
MEAN_RESPONSE = ("response_length/mean", "completions/mean_length", "completion_length")
LONGEST_RESPONSE = ("response_length/max", "completions/max_length")
MEAN_PROMPT, LONGEST_PROMPT = ("prompt_length/mean",), ("prompt_length/max",)
NUMBER = ("step", "_step", "training/global_step", "train/global_step")
# From here on, the keys of these tables are those of a field record.
_LARGEST = {
    "prompt_max": LONGEST_PROMPT,
    "response_mean_max": MEAN_RESPONSE,
    "response_max": LONGEST_RESPONSE,
    "clip_ratio_max": ("response_length/clip_ratio", "completions/clipped_ratio"),
    "rank_tokens_max": ("global_seqlen/balanced_max",),
}
# verl divides by 1024**3, whatever its names say.
_PEAKS = {
    "max_memory_allocated_gib": ("perf/max_memory_allocated_gb",),
    "max_memory_reserved_gib": ("perf/max_memory_reserved_gb",),
    "host_used_gib": ("perf/cpu_memory_used_gb",),
}
_STAGES = ("gen", "old_log_prob", "ref", "values", "update_critic", "update_actor", "update_weights")
_TIMING = {f"{stage}_s": (f"timing_s/{stage}",) for stage in _STAGES} | {
    "step_s": ("timing_s/step", "step_time"),
    "tokens_per_step": ("perf/total_num_tokens",),
    "throughput_tokens_per_gpu_s": ("perf/throughput",),
    "mfu_actor": ("mfu/actor",),
    "response_mean": MEAN_RESPONSE,
}
_EXTRA_WORK = ("timing_s/testing", "timing_s/save_checkpoint")
_MAXIMA = frozenset(chain(MEAN_PROMPT, *_LARGEST.values(), *_PEAKS.values()))
LENGTH_KEYS = (*MEAN_RESPONSE, *LONGEST_RESPONSE, *MEAN_PROMPT, *LONGEST_PROMPT, *NUMBER)
_KEYS = tuple(dict.fromkeys(chain(LENGTH_KEYS, _MAXIMA, _EXTRA_WORK, *_TIMING.values())))
_ENCODED = {key: key.encode() for key in _KEYS}
# A key stands alone, after a colour code, or under the section in which a logger or verl 0.8 puts it.
_START = re.compile(rb"(?<![\w/])|(?<=\dm)|(?<=\btrain/)|(?<=\bactor/)|(?<=\bperf/)")
_VALUE = re.compile(
    rb"""["']?: ?["']?(?:[\w.]+\()?(\d{1,12}(?:\.\d+)?(?:[eE][+-]?\d\d?)?)(?=[\s,)}"'\x1b])"""
)
_RESPONSE = re.compile(rb"_length(?:/mean|(?<=mean_length)|(?<=completion_length))")
_LONGEST_LINE_BYTES = 1 << 20
_KEPT_STEPS = 4096


def whole_lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The same text in blocks that end with a line feed. Of a line that never ends, the start is dropped."""
    rest = b""
    for piece in chain(pieces, [b"\n"]):
        block, end, rest = (rest[-_LONGEST_LINE_BYTES:] + piece).replace(b"\r", b"\n").rpartition(b"\n")
        yield block + end


def steps_in(block: bytes, keys: Iterable[str] = _KEYS) -> Iterator[Step]:
    """The lines of a block that hold lengths. The others are searched past, never split."""
    end = 0
    layouts: dict[bytes, list[tuple[str, int]]] = {}  # by a line without its numbers: each key's part of it
    while hit := _RESPONSE.search(block, end):
        start, end = block.rfind(b"\n", 0, hit.start()) + 1, block.index(b"\n", hit.end()) + 1
        line = block[start:end]
        gap, shape = b" - " if b" - " in line else b",", line.translate(None, b"0123456789.e-")
        if step := shape in layouts and _laid_out(line.split(gap), layouts[shape]):
            yield step
            continue
        found = list(_searched(line, keys))
        layouts[shape] = [(key, line.count(gap, 0, value.start())) for key, value in found]
        step = {key: float(value[1]) for key, value in found}
        if step != _laid_out(line.split(gap), layouts[shape]):
            del layouts[shape]
        yield step


def _searched(line: bytes, keys: Iterable[str]) -> Iterator[tuple[str, re.Match[bytes]]]:
    """Each key's first value, since a line's first `step` is the logger's own."""
    for key in keys:
        word, at = _ENCODED[key], -1
        while (at := line.find(word, at + 1)) >= 0:
            if (value := _VALUE.match(line, at + len(word))) and _START.match(line, at):
                yield key, value
                break


def _laid_out(parts: list[bytes], layout: list[tuple[str, int]]) -> Step:
    """The values where an earlier line had them, which is much quicker; empty if one is not there."""
    try:
        step = {
            key: float(parts[at].rpartition(b":")[2].rpartition(b"(")[2].rstrip(b")} \n"))
            for key, at in layout
        }
    except (ValueError, IndexError):
        return {}
    return step if step and 0 <= min(step.values()) <= max(step.values()) < 1e12 else {}


def _first(step: Mapping[str, float], keys: tuple[str, ...]) -> float | None:
    for key in keys:
        if key in step:
            return step[key]
    return None


def _merged(one: Step, other: Step) -> Step:
    """The step with the longer responses, with the largest lengths and peaks of both."""
    is_longer = (_first(other, MEAN_RESPONSE) or 0) > (_first(one, MEAN_RESPONSE) or 0)
    shorter, longer = (one, other) if is_longer else (other, one)
    return longer | {
        key: shorter[key] for key in _MAXIMA & shorter.keys() if shorter[key] > longer.get(key, -1)
    }


class StepHistory:
    """A run's steps in bounded memory: of a long run, neighbours are merged, and no maximum is lost."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.count = 0
        self._opening: Step = {}
        self._last: Step = {}
        self._group, self._room = 1, 0  # how many steps are merged into one, and how many more the last takes

    @property
    def last_number(self) -> float | None:
        return _first(self._last, NUMBER)

    def add(self, step: Step) -> None:
        if _first(step, MEAN_RESPONSE) is None:
            return
        number = _first(step, NUMBER)
        if number is not None and number == self.last_number:  # A second logger repeats the step.
            self.steps[-1] = _merged(self.steps[-1], step)
            return
        self.count, self._last, self._opening = self.count + 1, step, self._opening or step
        if self._room:
            self.steps[-1], self._room = _merged(self.steps[-1], step), self._room - 1
            return
        if len(self.steps) == _KEPT_STEPS:
            self.steps, self._group = list(map(_merged, self.steps[::2], self.steps[1::2])), 2 * self._group
        self.steps.append(step)
        self._room = self._group - 1

    def lengths(self) -> dict[str, float]:
        """In tokens."""
        found = self._largest(_LARGEST)
        for name, keys in (("prompt_mean", MEAN_PROMPT), ("response_mean", MEAN_RESPONSE)):
            if values := _column(self.steps, keys):
                found[name] = fmean(values)
        if opening := _first(self._opening, MEAN_RESPONSE):
            found["response_mean_first"] = opening
        return found

    def peaks(self) -> dict[str, float]:
        """Over the run, and after its first step."""
        first = {
            f"first_step_{kind}_gib": self._opening.get(f"perf/max_memory_{kind}_gb", 0)
            for kind in ("allocated", "reserved")
        }
        return {name: gib for name, gib in (self._largest(_PEAKS) | first).items() if gib}

    def timing(self) -> dict[str, float]:
        """Medians over the steps that neither warm up, validate nor save, if there are any."""
        plain = [step for step in self.steps[1:] if step.keys().isdisjoint(_EXTRA_WORK)] or self.steps
        return {name: median(values) for name, keys in _TIMING.items() if (values := _column(plain, keys))}

    def _largest(self, table: Mapping[str, tuple[str, ...]]) -> dict[str, float]:
        return {name: max(values) for name, keys in table.items() if (values := _column(self.steps, keys))}


def _column(steps: list[Step], keys: tuple[str, ...]) -> list[float]:
    return [value for step in steps if (value := _first(step, keys)) is not None]
