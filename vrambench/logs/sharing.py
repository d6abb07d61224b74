"""What an out-of-memory message shows of the card's other processes, and whether they are the job's own."""

import re
from dataclasses import dataclass, field

from vrambench.logs.diagnosis import OtherProcesses, Owner
from vrambench.logs.lines import parse_line
from vrambench.spec import Stage

_CONTEXT_MIB = 1024  # a process below this holds a CUDA context and little else
_UNCOUNTED_MIB = 3072  # what a process may hold outside torch's allocator: its context, NCCL, kernels
_IDLE_MIB = 6144  # what a sleeping engine or an offloaded trainer may keep
_NOTABLE_SHARE = 0.1
_ASLEEP = (
    Stage.OLD_LOGPROB,
    Stage.REFERENCE_LOGPROB,
    Stage.CRITIC_VALUES,
    Stage.CRITIC_UPDATE,
    Stage.ACTOR_UPDATE,
    Stage.CHECKPOINT,
)

# These read text without spaces, since a terminal may have wrapped the message anywhere.
_SIZE = r"(\d{1,12}(?:\.\d{1,3})?(?:[kmg]ib|bytes))"
_UNIT_MIB = {"bytes": 2**-20, "kib": 2**-10, "mib": 1, "gib": 1024}
_TORCH = re.compile(rf"totalcapaci?tyof{_SIZE}ofwhich{_SIZE}isfree(.{{0,4000}}?)(?:butunallocated|$)")
# torch before 2.1, and torch_npu.
_OLD_TORCH = re.compile(rf";{_SIZE}totalcapacity;.{{0,80}}?;{_SIZE}free;(?:[^;]*allowed;)?{_SIZE}reserved")
_VLLM = re.compile(r"\((\d{1,4}(?:\.\d+)?)/(\d{1,4}(?:\.\d+)?)gib\)onstartupisless")
_PROCESS = re.compile(rf"process(\d{{0,9}})has{_SIZE}memoryinuse")
_RESERVED = re.compile(rf"{_SIZE}is(?:allocated|reserved)bypytorch")
_IN_ENGINE = re.compile(r"/(?:vllm|vllm_ascend|sglang|tensorrt_llm)/|EngineCore|HttpServer")
_BEFORE_ENGINE = re.compile(r"in _build_(?:model_optimizer|critic_model_optimizer|module|fsdp_module)\b")


@dataclass(frozen=True, slots=True)
class CardUsage:
    """The card as a message gives it. `listed_mib` has the other processes that it names, by id."""

    total_mib: float
    others_mib: float
    listed_mib: dict[int, float] = field(default_factory=dict)
    before_engine: bool = False  # whether the figure is what vLLM found, the job's trainer included


@dataclass(frozen=True, slots=True)
class Scene:
    """What the log shows of the job. `text` is its settings, and the log around the message."""

    processes_per_gpu: int | None  # of its framework, at most
    stage: Stage | None
    frames: str
    text: str

    def setting(self, name: str) -> str | None:
        """As Hydra's list, a command or verl's dump spells it."""
        values = re.findall(rf"{name}(?:=|': )([\w.]+)", self.text)
        return values[-1].lower() if values else None


def read_card(before: bytes, after: bytes) -> CardUsage | None:
    """`before` ends with the message's line, and `after` follows it."""
    lines = [*before[-8192:].splitlines()[-2:], *after[:8192].splitlines()[:24]]
    text = "".join("".join(parse_line(line).text for line in lines).lower().split())
    if found := _VLLM.search(text):
        free, total = (float(gib) * 1024 for gib in found.groups())
        return CardUsage(total, total - free, before_engine=True)
    if found := _OLD_TORCH.search(text):
        total, free, reserved = map(_mib, found.groups())
        return CardUsage(total, total - free - reserved - _UNCOUNTED_MIB)
    if not (found := _TORCH.search(text)):
        return None
    total, free = _mib(found[1]), _mib(found[2])
    listed = {int(pid or 0): _mib(size) for pid, size in _PROCESS.findall(found[3])}
    reserved = sum(map(_mib, _RESERVED.findall(found[3])))
    own = listed.pop(0, None)
    if own is None and not reserved:
        return CardUsage(total, 0)  # The message is cut short of this process's share.
    if own is None and listed:  # In a container torch does not know its id, and lists itself as another.
        own = listed.pop(min(listed, key=lambda pid: abs(listed[pid] - reserved - _CONTEXT_MIB)))
    contexts = sum(mib for mib in listed.values() if mib < _CONTEXT_MIB)
    others = total - free - contexts - (reserved + _UNCOUNTED_MIB if own is None else own)
    return CardUsage(total, others, {pid: mib for pid, mib in listed.items() if mib >= _CONTEXT_MIB})


def other_processes(card: CardUsage, scene: Scene) -> OtherProcesses | None:
    """What other processes held, if it was enough to matter."""
    notable = max(_CONTEXT_MIB, _NOTABLE_SHARE * card.total_mib)
    if card.others_mib < notable:
        return None
    logged = set(map(int, re.findall(r"pid=(\d{1,9})", scene.text)))
    strangers = {pid: mib for pid, mib in card.listed_mib.items() if pid not in logged}
    mib = card.others_mib - sum(card.listed_mib.values()) + sum(strangers.values())
    if mib < notable:
        return OtherProcesses(round(card.others_mib), tuple(card.listed_mib), Owner.JOB)
    if card.before_engine:
        owner = _owner_before_engine(mib, scene)
    elif (scene.processes_per_gpu or 1) > 1:
        owner = _owner_beside_engine(mib, card, scene)
    else:  # A colocated engine is inside the one process.
        owner = Owner.OUTSIDE if scene.processes_per_gpu else Owner.UNKNOWN
    return OtherProcesses(round(mib), tuple(strangers), owner)


def _owner_before_engine(mib: float, scene: Scene) -> Owner:
    """The trainer is loaded first, and may be of any size unless it is offloaded."""
    offloaded = scene.setting(r"actor\.\w+\.param_offload") == "true" and not scene.setting(
        r"critic\.model\.path"
    )
    if not offloaded:
        return Owner.UNKNOWN
    return Owner.OUTSIDE if mib > 2 * _IDLE_MIB else Owner.JOB


def _owner_beside_engine(mib: float, card: CardUsage, scene: Scene) -> Owner:
    """The job may have two processes on a card, the trainer and the engine, and logs rarely give both ids."""
    if _BEFORE_ENGINE.search(scene.frames) and scene.stage is Stage.INITIALIZING:
        return Owner.OUTSIDE
    if mib <= _IDLE_MIB and len(card.listed_mib) < 2:
        return Owner.JOB
    if sum(held > _IDLE_MIB for held in card.listed_mib.values()) > 1:
        return Owner.OUTSIDE if len(card.listed_mib) > 2 else Owner.UNKNOWN
    if _IN_ENGINE.search(scene.frames):
        return Owner.JOB  # The rest is the trainer's.
    utilization = scene.setting(r"(?:rollout\.|')gpu_memory_utilization") or ""
    share = float(utilization) * card.total_mib if re.fullmatch(r"[01]?\.\d+", utilization) else None
    if share and mib > share + _IDLE_MIB:
        return Owner.OUTSIDE
    if scene.stage is None:
        return Owner.UNKNOWN
    if scene.stage not in _ASLEEP or scene.setting("free_cache_engine") == "false":
        return Owner.JOB
    # An engine that failed to sleep holds about its share.
    return Owner.OUTSIDE if share and mib < share - _IDLE_MIB else Owner.UNKNOWN


def _mib(size: str) -> float:
    number = size.rstrip("bytesikmg")
    return float(number) * _UNIT_MIB[size[len(number) :]]
