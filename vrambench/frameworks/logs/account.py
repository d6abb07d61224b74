"""The messages that still count against a run, and the verdict that follows from them."""

import re
from dataclasses import dataclass, field, replace

from vrambench.frameworks.logs.diagnosis import Diagnosis, Outcome
from vrambench.frameworks.logs.messages import EXCEPTION, SIDE_EXCEPTION, Message, Weight
from vrambench.frameworks.logs.progress import Progress
from vrambench.frameworks.logs.remedies import remedies
from vrambench.frameworks.logs.stages import find_stage
from vrambench.spec import Stage

CONTEXT_BYTES = 1 << 16
_FATAL_KINDS = ("nccl_timeout", "nccl_other", "segfault", "worker_died", "killed")
_SHUTDOWN = (b"Exception ignored", b"atexit", b"in __del__")
_REWARD = (b"reward_score", b"math_verify", b"sympy", b"compute_score")
_TOTAL = re.compile(r"total capac\w+ of ([\d.]{1,7}) GiB|; ([\d.]{1,7}) GiB total|/([\d.]{1,7}) GiB\) on")
_RAISED = re.compile(r"[\w.]+(?:Error|Exception)\b")
_TRL = re.compile(rb"/trl/|grpo_trainer|GRPOTrainer|transformers/trainer\.py")


@dataclass(frozen=True, slots=True)
class Finding:
    """A message, and the log on either side of its line's end."""

    message: Message
    text: str
    line: int
    before: bytes
    after: bytes
    steps_since: int = 0

    def traceback_has(self, marks: tuple[bytes, ...]) -> bool:
        start = self.before.rfind(b"Traceback (most recent", -8192)
        return start >= 0 and any(mark in self.before[max(0, start - 300) :] for mark in marks)


@dataclass
class Account:
    """Holds the first finding of each weight, so its size does not grow with the log."""

    findings: dict[Weight, Finding] = field(default_factory=dict)
    progress: Progress = field(default_factory=Progress)
    ended: bool = False  # whether the launcher has reported the job's death
    survived: Finding | None = None
    restarted: bool = False

    def copy(self) -> "Account":
        return replace(self, findings=dict(self.findings), progress=replace(self.progress))

    @property
    def fatal(self) -> bool:
        """Lesser errors are often caught and printed, so they count only once the job has ended."""
        messages = (finding.message for finding in self.findings.values())
        return self.ended or any(m.weight < Weight.ERROR or m.kind in _FATAL_KINDS for m in messages)

    def is_repeat(self, message: Message) -> bool:
        """Whether this is one more of the warnings that a run short of memory prints by the thousand."""
        return message.weight is Weight.HARMLESS and self.survived is not None

    def has_room(self, weight: Weight) -> bool:
        return weight not in self.findings or self.findings[weight].steps_since > 0

    def add(self, finding: Finding) -> None:
        weight = finding.message.weight
        if weight is Weight.HARMLESS:
            self.survived = self.survived or finding
        elif not self._is_noise(finding):
            if weight <= Weight.ERROR:  # A step, and then a new error: the run had got over the old ones.
                self._forget([old for old in self.findings.values() if old.steps_since])
            self.findings.setdefault(weight, finding)

    def _forget(self, outlived: list[Finding]) -> None:
        for finding in outlived:
            del self.findings[finding.message.weight]
            if finding.message.outcome is Outcome.MEMORY_FAILURE:
                self.survived = self.survived or finding

    def _is_noise(self, finding: Finding) -> bool:
        """Workers die loudly when a finished job shuts down, and reward functions print what they catch."""
        weight = finding.message.weight
        if self.progress.finish is not None and not self.ended and weight >= Weight.SYMPTOM:
            return True
        if finding.message is SIDE_EXCEPTION and not _RAISED.match(finding.text):
            return b'File "' not in finding.before[-4096:]  # An error's name in passing, in some status line.
        stuck = self.findings.get(Weight.SYMPTOM)
        if finding.message is EXCEPTION and stuck and stuck.message.kind in ("nccl_timeout", "segfault"):
            return not stuck.steps_since
        if weight is Weight.ERROR and finding.traceback_has(_SHUTDOWN):
            return True
        return (
            finding.message is EXCEPTION
            and not self.ended
            and finding.traceback_has(_REWARD)
            and not finding.traceback_has((b"RayTaskError", b"in <module>"))
        )

    def advance(self, text: bytes) -> None:
        """Read progress, and drop what the run has outlived. After the job's end, it is only late output."""
        was_finished = self.progress.finish is not None
        steps = self.progress.read(text)
        finished = self.progress.finish is not None and not was_finished
        if self.ended or not (steps or finished):
            return
        for weight, finding in self.findings.items():
            self.findings[weight] = replace(finding, steps_since=finding.steps_since + steps)
        self._forget(
            [old for old in self.findings.values() if finished or old.steps_since >= _steps_to_outlive(old)]
        )

    def extend_contexts(self, text: bytes) -> None:
        for weight, finding in self.findings.items():
            if (room := CONTEXT_BYTES - len(finding.after)) > 0:
                self.findings[weight] = replace(finding, after=finding.after + text[:room])

    def verdict(self) -> Diagnosis:
        progress = self.progress
        ranked = [self.findings[weight] for weight in sorted(self.findings)]
        if ranked:
            diagnosis = self._failure(ranked)
        elif progress.finish is not None and not self.ended:
            diagnosis = Diagnosis(Outcome.RAN, "none", evidence=progress.finish)
        else:
            advice = remedies(Outcome.UNDETERMINED, "unfinished", None, trl=progress.untitled_bar)
            diagnosis = Diagnosis(Outcome.UNDETERMINED, "unfinished", advice=advice)
        return replace(diagnosis, last_step=progress.last_step, notes=self._notes())

    def _failure(self, ranked: list[Finding]) -> Diagnosis:
        first, stage = ranked[0], self._stage(ranked)
        outcome, kind = first.message.outcome, first.message.kind
        trl = self.progress.untitled_bar or bool(_TRL.search(first.before + first.after))
        total = _TOTAL.search(first.text)
        return Diagnosis(
            outcome,
            kind,
            stage,
            first.text,
            remedies(outcome, kind, stage, trl=trl),
            first.line,
            gpu_total_mib=_mib(next(filter(None, total.groups()))) if total else None,
        )

    def _stage(self, ranked: list[Finding]) -> Stage | None:
        usual = ranked[0].message.stage
        if usual is Stage.INITIALIZING:
            return usual
        stages = (find_stage(finding.before, finding.after) for finding in ranked)
        stage = next(filter(None, stages), usual)
        if usual is Stage.WEIGHT_SYNC and stage is Stage.ROLLOUT:
            stage = usual  # Older verl wakes vLLM inside its call to generate.
        if stage in (None, Stage.WEIGHT_SYNC) and self.progress.in_start_up:
            in_a_step = any(b"on_step_end" in finding.before + finding.after for finding in ranked)
            return stage if in_a_step else Stage.INITIALIZING
        return stage

    def _notes(self) -> tuple[str, ...]:
        notes = ["The log holds several attempts; this is about the last."] if self.restarted else []
        if self.survived:
            notes.append(
                f"Line {self.survived.line} reports a failed GPU allocation that did not end the run; "
                "memory was tight."
            )
        return tuple(notes)


def _steps_to_outlive(finding: Finding) -> int:
    """Ray forwards output out of order, so one step after a grave message proves nothing."""
    return 1 if finding.message.kind == "exception" else 2


def _mib(gib: str) -> int | None:
    return round(float(gib) * 1024) if re.fullmatch(r"\d+(?:\.\d+)?", gib) else None
