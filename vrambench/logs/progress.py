"""How far a run has come, from its step lines and progress bars."""

import re
from dataclasses import dataclass
from itertools import accumulate

from vrambench.logs.lines import last_index, parse_line

_STEP = re.compile(rb"step:(\d{1,9}) - ")
_BAR = re.compile(
    rb"%\|[^|\n]{0,600}\| *(\d{1,9})/(\d{1,9}) \[([\d:]{1,12}<\?)?"
)  # `<?` until it first moves
# transformers' bar in a notebook counts the step under way, and drops the time left when it is done.
_NOTEBOOK_BAR = re.compile(rb"\[ *(\d{1,9})/(\d{1,9}) [\d:]{1,12}( < [\d:]{1,12})?, Epoch ")
_TITLED_BAR = re.compile(rb"Training Progress: +\d+" + _BAR.pattern)
_PLANNED = re.compile(rb"Total training steps: (\d{1,9})\s")
_FINISHED = (b"Final validation metrics", b"train_runtime'")
_STARTING = (
    b"Started a local Ray",
    b"Connected to Ray cluster",
    b"Size of train dataloader",
    b"Total training steps",
    b"Training from scratch",
    b"Setting global step to",
    b"Loading checkpoint shards",
    b"Loading safetensors",
    b"Loading weights",
    b"Capturing CUDA",
    b"Capturing batches",
)
_VALIDATED = b"Initial validation metrics"
_LOSS = b"'loss'"
_UNTITLED = re.compile(rb"(?:^|[\r\n]|\]:) *\d{1,3}\Z")


@dataclass
class LogProgress:
    """verl prints a line per step and a titled bar; transformers' `Trainer` has a bar without a title."""

    last_step: int | None = None
    planned_steps: int | None = None
    starting: bool = False  # whether the log holds the start-up
    training: bool = False  # whether the loop over steps has begun
    synced: bool = False  # whether a step or a validation shows that the first weight sync is over
    titled_bar: bool = False
    untitled_bar: bool = False
    losses: bool = False
    finish: str | None = None  # the line that shows that the run completed

    @property
    def bar(self) -> str:
        return "titled" if self.titled_bar else "untitled" if self.untitled_bar else ""

    @property
    def in_start_up(self) -> bool:
        return self.starting and not self.training and not self.synced

    def read(self, text: bytes) -> int:
        """Take in a stretch of the log, and count the steps in it that are further than any before."""
        steps = _STEP.findall(text)
        # A search for one byte is by far the fastest, and most stretches have no bar.
        bars = _TITLED_BAR.findall(text) if b"|" in text else []
        if not self.titled_bar and (steps or bars or b"Total training steps" in text):
            self.titled_bar = True
            self._drop_untitled_bar()
        if not self.titled_bar and b"|" in text:
            bars = self._untitled_bars(text)
        if not self.titled_bar and b", Epoch " in text:
            bars = self._notebook_bars(text) or bars
        if not self.synced:
            self.starting = self.starting or any(mark in text for mark in _STARTING)
            moved = any(int(done) and not unmoved for done, _, unmoved in bars)
            self.synced = bool(steps) or moved or _VALIDATED in text
        counters = (steps, [bar[0] for bar in bars])
        furthest = {step for counter in counters for step in accumulate(map(int, counter), max)}
        new = [step for step in furthest if step > (self.last_step or 0)]
        self.last_step = max(new, default=self.last_step)
        self.training = self.training or bool(bars or new)
        if bars:
            self.planned_steps = int(bars[-1][1])
        if self.planned_steps is None and (planned := _PLANNED.search(text)):
            self.planned_steps = int(planned[1])
        self.losses = self.losses or _LOSS in text
        self._look_for_finish(text)
        return len(new)

    def _notebook_bars(self, text: bytes) -> list[tuple[bytes, ...]]:
        found = _NOTEBOOK_BAR.findall(text)
        if found and not self.losses:
            self._drop_untitled_bar()
            self.untitled_bar = self.losses = True
        return [(b"%d" % (int(count) - bool(left)), total, b"") for count, total, left in found]

    def _untitled_bars(self, text: bytes) -> list[tuple[bytes, ...]]:
        """Other loops have such bars too: those before training run to their end, evaluation's is nested."""
        bars: list[tuple[bytes, ...]] = []
        for bar in _BAR.finditer(text):
            if not _UNTITLED.search(text[max(0, bar.start() - 8) : bar.start()]):
                continue
            reached = int(bars[-1][0]) if bars else self.last_step
            trained = self.losses or text.find(_LOSS, 0, bar.start()) >= 0
            if reached == self.planned_steps != int(bar[2]) and not trained:
                self._drop_untitled_bar()
                bars.clear()
            if self.planned_steps in (None, int(bar[2])):
                self.untitled_bar, self.planned_steps = True, int(bar[2])
                bars.append(bar.groups(b""))
        return bars

    def _drop_untitled_bar(self) -> None:
        if self.untitled_bar:
            self.untitled_bar, self.last_step, self.planned_steps = False, None, None
            self.training = self.synced = False

    def _look_for_finish(self, text: bytes) -> None:
        for mark in _FINISHED:
            if (at := last_index(text, mark)) >= 0:
                start = max(text.rfind(b"\n", 0, at), text.rfind(b"\r", 0, at), at - 200) + 1
                self.finish = parse_line(text[start : at + 400].splitlines()[0]).text
        all_done = self.planned_steps and self.last_step == self.planned_steps
        if self.finish is None and all_done and (self.losses or not self.untitled_bar):
            self.finish = f"step {self.last_step} of {self.planned_steps}"
