"""The messages that still count against a run, and the verdict that follows from them."""

import re
from dataclasses import dataclass, field, replace

from vrambench.logs.diagnosis import Diagnosis, OtherProcesses, Outcome
from vrambench.logs.messages import EXCEPTION, SIDE_EXCEPTION, Message, Weight
from vrambench.logs.progress import LogProgress
from vrambench.logs.refused import framework_in
from vrambench.logs.remedies import remedies, sharing_note
from vrambench.logs.sharing import Scene, other_processes, read_card
from vrambench.logs.stages import find_resident, find_stage, frames_of
from vrambench.spec import Stage

CONTEXT_BYTES = 1 << 16
_FATAL_KINDS = ("nccl_timeout", "nccl_other", "segfault", "worker_died", "killed")
_SHUTDOWN = (b"Exception ignored", b"atexit", b"in __del__")
_REWARD = (b"reward_score", b"math_verify", b"sympy", b"compute_score")
_TOTAL = re.compile(r"total capac\w+ of ([\d.]{1,7}) GiB|; ([\d.]{1,7}) GiB total|/([\d.]{1,7}) GiB\) on")
_NOT_A_GPU = re.compile(r"\b(?:NPU|MLU|XPU|MUSA)\b|device (?:npu|xpu)")  # none that the catalog has
_ENGINES = {
    "SGLang": r"sglang|memory_saver|memory_occupation",
    "TensorRT-LLM": r"trt-?llm|tensorrt.llm",
    "transformers": r"transformers/generation/",
}
_HIDDEN_FRAMES = re.compile(rb"\b\d+ frames\s*\n")
# Up to verl 0.7.0, and in TRL, the weights are synced as generation begins; later, after each update.
_GENERATING = re.compile(r"generate_sequences|sharding_manager|training_step|\bin _generate")
_FIRST_VALIDATION = re.compile(r"val_metrics = self\._validate\(\)")  # The later calls have an annotation.
_RAISED = re.compile(r"[\w.]+(?:Error|Exception)\b")


@dataclass(frozen=True, slots=True)
class Sighting:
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

    findings: dict[Weight, Sighting] = field(default_factory=dict)
    progress: LogProgress = field(default_factory=LogProgress)
    ended: bool = False  # whether the launcher has reported the job's death
    survived: Sighting | None = None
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

    def add(self, finding: Sighting) -> None:
        weight = finding.message.weight
        if weight is Weight.HARMLESS:
            self.survived = self.survived or finding
        elif not self._is_noise(finding):
            if weight <= Weight.ERROR:  # A step, and then a new error: the run had got over the old ones.
                self._forget([old for old in self.findings.values() if old.steps_since])
            self.findings.setdefault(weight, finding)

    def _forget(self, outlived: list[Sighting]) -> None:
        for finding in outlived:
            del self.findings[finding.message.weight]
            if finding.message.outcome is Outcome.MEMORY_FAILURE:
                self.survived = self.survived or finding

    def _is_noise(self, finding: Sighting) -> bool:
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

    def verdict(self, settings: str) -> Diagnosis:
        progress = self.progress
        ranked = [self.findings[weight] for weight in sorted(self.findings)]
        if ranked:
            diagnosis = self._failure(ranked, settings)
        elif progress.finish is not None and not self.ended:
            diagnosis = Diagnosis(Outcome.RAN, "none", evidence=progress.finish)
        else:
            advice = remedies(Outcome.UNDETERMINED, "unfinished", None)
            diagnosis = Diagnosis(Outcome.UNDETERMINED, "unfinished", advice=advice)
        return replace(diagnosis, last_step=progress.last_step, notes=diagnosis.notes + self._notes())

    def _failure(self, ranked: list[Sighting], settings: str) -> Diagnosis:
        first = ranked[0]
        outcome, kind = first.message.outcome, first.message.kind
        around = settings + (first.before + first.after).decode(errors="replace")
        framework = framework_in(around, self.progress.bar)
        # transformers' `Trainer`, whose bar this is, does not validate before it trains.
        unvalidated = framework is not None and framework.progress_bar == "untitled"
        stage = self._stage(ranked, around, unvalidated=unvalidated)
        frames = frames_of(first.before)[0]
        others: OtherProcesses | None = None
        if outcome is Outcome.MEMORY_FAILURE and (card := read_card(first.before, first.after)):
            others = other_processes(
                card, Scene(framework.processes_per_gpu if framework else None, stage, frames, around)
            )
        engine = _engine(frames + first.text, around)
        notes = [sharing_note(others)] if others else []
        resident = find_resident(first.before, first.after) if outcome is Outcome.MEMORY_FAILURE else None
        if resident:
            notes.append(f"It is the {resident} that failed, and not the policy.")
        if stage is None and _HIDDEN_FRAMES.search(first.before[-8192:]):
            notes.append("Colab has folded the frames that show the stage. Unfold them, or give the .ipynb.")
        total = None if _NOT_A_GPU.search(first.text) else _TOTAL.search(first.text)
        return Diagnosis(
            outcome,
            kind,
            stage,
            first.text,
            remedies(
                outcome, kind, stage, framework=framework, engine=engine, others=others, resident=resident
            ),
            first.line,
            notes=tuple(notes),
            gpu_total_mib=_mib(next(filter(None, total.groups()))) if total else None,
            other_processes=others,
        )

    def _stage(self, ranked: list[Sighting], around: str, *, unvalidated: bool) -> Stage | None:
        usual = ranked[0].message.stage
        if usual is Stage.INITIALIZING:
            return usual
        stages = (find_stage(finding.before, finding.after) for finding in ranked)
        stage = next(filter(None, stages), usual)
        if usual is Stage.WEIGHT_SYNC and stage in (Stage.ROLLOUT, Stage.VALIDATION):
            stage = usual  # Older verl wakes the engine inside its call to generate.
        if stage is Stage.WEIGHT_SYNC and self._in_first_sync(ranked, around, unvalidated=unvalidated):
            return Stage.INITIALIZING
        return Stage.INITIALIZING if stage is None and self.progress.in_start_up else stage

    def _in_first_sync(self, ranked: list[Sighting], around: str, *, unvalidated: bool) -> bool:
        """Only where the log shows it: an excerpt without steps may be from any of them."""
        progress = self.progress
        frames = "\n".join(x for finding in ranked for x in frames_of(finding.before, finding.after))
        if progress.synced or "on_step_end" in frames:
            return False
        if progress.in_start_up or _FIRST_VALIDATION.search(frames):
            return True
        unvalidated = unvalidated or progress.starting or "val_before_train=false" in around.lower()
        return progress.training and unvalidated and bool(_GENERATING.search(frames))

    def _notes(self) -> tuple[str, ...]:
        notes = ["The log holds several attempts; this is about the last."] if self.restarted else []
        if self.survived:
            notes.append(
                f"LogLine {self.survived.line} reports a failed GPU allocation that did not end the run; "
                "memory was tight."
            )
        return tuple(notes)


def _steps_to_outlive(finding: Sighting) -> int:
    """Ray forwards output out of order, so one step after a grave message proves nothing."""
    return 1 if finding.message.kind == "exception" else 2


def _mib(gib: str) -> int | None:
    return round(float(gib) * 1024) if re.fullmatch(r"\d+(?:\.\d+)?", gib) else None


def _engine(traceback: str, around: str) -> str:
    """By the traceback, else by the setting or the servers' names: verl's dump mentions every engine."""
    named = "".join(re.findall(r"rollout\.name=\w+|'name': '\w+'|\w+HttpServer", around))
    shown = (traceback + named).lower()
    return next((engine for engine, marks in _ENGINES.items() if re.search(marks, shown)), "vLLM")
