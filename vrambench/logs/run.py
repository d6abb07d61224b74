"""All that a log shows of its run, from one pass over it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from vrambench.config.settings import Source
from vrambench.logs.diagnosis import Diagnosis, Outcome
from vrambench.logs.dialects import with_verls_lines
from vrambench.logs.facts import Facts
from vrambench.logs.metrics import Step, whole_lines
from vrambench.logs.scanner import Excerpt, LogScanner
from vrambench.spec import Logged

_BLOCK_TOKENS = 16  # vLLM's on NVIDIA and AMD


@dataclass(frozen=True, slots=True, eq=False)
class RunLog:
    """What the log does not show is empty. `lengths`, `measured` and `timing` have a field record's keys."""

    name: str
    diagnosis: Diagnosis
    excerpts: tuple[Excerpt, ...] = field(default=(), repr=False)  # where it prints its settings
    steps: tuple[Step, ...] = field(default=(), repr=False)  # of a long run, merged with their neighbours
    step_count: int = 0
    lengths: dict[str, float] = field(default_factory=dict)
    measured: dict[str, float] = field(default_factory=dict)
    timing: dict[str, float] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)  # as printed
    model_config: dict[str, Any] = field(default_factory=dict, repr=False)
    gpu: str | None = None
    gpu_basis: Literal["printed", "inferred"] | None = None  # inferred: from its speed
    gpu_total_gib: float | None = None  # as torch counts it
    gpu_capacity_mib: int | None = None  # as nvidia-smi does
    other_vendor: bool = False  # the card is neither NVIDIA's nor AMD's
    # The rest is filled in by `frameworks.runs`, which knows how to read settings.
    source: Source = field(default_factory=Source, repr=False)
    settings: dict[str, Any] = field(default_factory=dict, repr=False)  # by dotted key
    model: str | None = None  # as the settings name it
    told_versions: dict[str, str] = field(default_factory=dict)  # by the configuration's keys
    superseded: str = ""  # why a notebook's outputs are not those of its present code

    @property
    def framework(self) -> str | None:
        return self.source.framework

    def beside_code(self, notebook: bytes) -> "RunLog":
        """If the notebook installs other versions than its outputs show, only their card still holds."""
        for name, printed in self.versions.items():
            pins = re.findall(rb"\b%b==(\d[\w.]{0,30})" % re.escape(name).encode(), notebook)
            if pins and not any(printed.startswith(pin.decode()) for pin in pins):
                why = (
                    f"The saved outputs show {name} {printed} and the code installs {pins[-1].decode()}, so "
                    "they are of an earlier run, and their versions and figures are not used."
                )
                card = {key: getattr(self, key) for key in ("gpu", "gpu_basis", "gpu_total_gib")}
                return RunLog(
                    self.name, Diagnosis(Outcome.UNDETERMINED, "unfinished"), superseded=why, **card
                )
        return self

    @property
    def logged(self) -> Logged:
        """The figures that a forecast has too."""
        figure = self.measured.get
        tokens = figure("kv_cache_tokens") or _BLOCK_TOKENS * figure("kv_cache_blocks", 0)
        peaks = figure("max_memory_allocated_gib"), figure("max_memory_reserved_gib")
        return Logged(*peaks, figure("kv_cache_gib"), round(tokens) or None)


def scan_log(pieces: Iterable[bytes], name: str) -> RunLog:
    """Read a log's pieces of UTF-8, in constant memory."""
    scanner, facts = LogScanner(), Facts()

    def scanned() -> Iterator[bytes]:
        for piece in pieces:
            scanner.feed(piece)
            yield (piece.replace(b"\xc2\xa0", b" ") if b"\xa0" in piece else piece).replace(b"\0", b"")

    for block in with_verls_lines(whole_lines(scanned())):
        facts.feed(block)
    history, diagnosis = facts.history, scanner.diagnosis()
    if diagnosis.last_step is None and history.last_number:  # A file of metrics has no lines of progress.
        diagnosis = replace(diagnosis, last_step=round(history.last_number))
    total_gib = diagnosis.gpu_total_mib / 1024 if diagnosis.gpu_total_mib else None
    return RunLog(
        name,
        diagnosis,
        scanner.excerpts(),
        tuple(history.steps),
        history.count,
        history.lengths(),
        history.peaks() | facts.engine,
        history.timing(),
        facts.versions,
        facts.model_config(),
        facts.gpu,
        "printed" if facts.gpu else None,
        facts.gpu_total_gib or total_gib,
        facts.gpu_capacity_mib,
        facts.other_vendor,
        Source(environment=facts.environment, name=name),
    )
