"""What a log prints in passing: the card, the versions, the model's dimensions and the engine's account."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from vrambench.logs.lines import last_index, parse_line
from vrambench.logs.metrics import StepHistory, steps_in

DUMP = b"{'actor_rollout_ref':"
_GIB = r"(\d{1,4}(?:\.\d{1,20})?)"
_VERSION = r"v?(\d{1,3}\.\d{1,3}[\w.+]{0,30}?)"
_LIBRARY = r"(?i:(verl|vllm|trl|sglang|torch))"
# Each group is looked for only on the lines that hold its word, which is far quicker to find.
_FIGURES: dict[bytes, dict[str, str]] = {
    b"KV cache": {
        "kv_cache_gib": rf"Available KV cache memory: {_GIB} GiB",
        "kv_cache_tokens": r"KV cache size: (\d[\d,]{0,14}) tokens",
    },
    b"KV Cache": {  # vLLM's V0 engine, and SGLang
        "kv_cache_gib": rf"reserved for KV Cache is {_GIB} ?GiB",
        "kv_cache_tokens": r"KV Cache is allocated\..{0,40}#tokens: (\d{1,12})",
        "activation_peak_gib": rf"activation peak memory takes {_GIB} ?GiB",
        "non_torch_gib": rf"non_torch_memory takes {_GIB} ?GiB",
    },
    b" blocks: ": {"kv_cache_blocks": r"# (?:GPU|cuda|CUDA|rocm) blocks: (\d{1,12})"},
    b" took ": {
        "engine_weights_gib": rf"(?:Model loading|Loading model weights) took {_GIB} Gi?B",
        "graph_gib": rf"Graph capturing finished in \d+ secs, took {_GIB} GiB",
    },
}
_TOTALS = {
    b"used/total": rf"device memory used/total \(GB\): [\d.]+/{_GIB}",
    b"total_gpu_memory": rf"total_gpu_memory(?: \(|=){_GIB}GiB",
    b"memory on device": rf"Free memory on device \S{{0,12}} ?\([\d.]+/{_GIB} GiB\)",
    b"Max memory": rf"\. Max memory: {_GIB} GB\. Platform",
    b"total capac": rf"GPU \d+ has a total capac\w+ of {_GIB} GiB",
}
_CARD = (
    r"((?:NVIDIA|Tesla|AMD Instinct) (?:[A-Za-z]{2,8} ){0,3}[A-Z]{0,3}\d[\w-]*"
    r"(?: (?:\d\w*|[A-Z][A-Za-z]*\d?)\b)*?)"
)
# nvidia-smi's table, `-L` and CSV, the reports of an environment, and Unsloth's banner.
_NAMED_CARD = re.compile(
    rf"(?:^\d+ +|^\d+, |^|(?i:gpu|device)[\w ()]{{0,20}}[:=] ?['\"]?|/\| +){_CARD}"
    r"""(?= {2}| O(?:n|ff) | \(|[,.'"]|$)"""
)
_SMI_TOTAL = re.compile(r"\dMiB / +(\d{4,7})MiB \|")
_VERSIONS = {
    b"engine (v": rf"Initializing an? (?:V\d )?()LLM engine \({_VERSION}\)",
    b"vllm_v_0_": r"third_party/(vllm)/vllm_v_(0_\d_\d)/",
    b"ersion": rf"^(?:- )?{_LIBRARY}(?: API server)? [Vv]ersion ?[:= ] *{_VERSION}(?:\s|$)",
    b"vLLM: ": rf"\b(vLLM): {_VERSION}\.?$",
    b"Unsloth 20": r"\b(Unsloth) (20\d\d\.\d{1,2}[\w.]{0,12}): Fast ",
    b"Transformers: ": rf"patching\. (Transformers): {_VERSION}\.(?: |$)",
    b"l==": rf"^{_LIBRARY}=={_VERSION}$",
    b"m==": rf"^{_LIBRARY}=={_VERSION}$",
}
_ENGINE_GENERATION = re.compile(r"Initializing a V([01]) LLM engine")
_EXPORT = re.compile(r"\+ export ((?:VLLM|PYTORCH)_\w+)='?([^'\s]*)")
_OTHER_VENDOR = (b"vllm_ascend", b"torch_npu", b"torch_mlu", b"torch_musa", b"vllm_metax")
_MODEL = re.compile(rb"Model config(?: after override:)? \w+Config \{")
_MEMBER = re.compile(r"""["\]}]|-?\d[\d.e+-]*,?$|(?:true|false|null),?$""")
_MODEL_BYTES = 1 << 17
_MOST_LINES = 200  # for each word: facts are printed early, and a word may be on every line of a log
_REACH = 1024
_START_UP_BYTES = 30_000_000  # after the configuration, of a log without steps


class Facts:
    """Feed it blocks of whole lines. A configuration that is printed after some steps begins a new run."""

    def __init__(self) -> None:
        self.gpu: str | None = None
        self.gpu_total_gib: float | None = None  # as torch counts it
        self.gpu_capacity_mib: int | None = None  # as nvidia-smi does
        self.other_vendor = False
        self.versions: dict[str, str] = {}
        self._begin_run()

    def _begin_run(self) -> None:
        self.history = StepHistory()
        self.engine: dict[str, float] = {}
        self.environment: dict[str, str] = {}
        self._seen: dict[bytes, int] = {}
        self._model = b""
        self._size = 0

    def feed(self, block: bytes) -> None:
        if (at := last_index(block, DUMP)) > 0:
            start = block.rfind(b"\n", 0, at) + 1
            self._read(block[:start])
            block = block[start:]
        if at >= 0 and self.history.count:
            self._begin_run()
        self._size = 0 if at >= 0 else self._size + len(block)
        self._read(block)

    def _read(self, block: bytes) -> None:
        # An engine that starts after the first step is not the job's.
        if not self.history.count and self._size < _START_UP_BYTES:
            first_step = block.find(b"_length/mean")
            self._read_start_up(block if first_step < 0 else block[:first_step])
        for step in steps_in(block):
            self.history.add(step)
        for word, pattern in _TOTALS.items() if self.gpu_total_gib is None and b"G" in block else ():
            for found in self._found(block, word, pattern):
                self.gpu_total_gib = self.gpu_total_gib or (float(found[1]) if float(found[1]) >= 1 else None)

    def _read_start_up(self, block: bytes) -> None:
        for word, patterns in _FIGURES.items():
            for line in self._lines(block, word):
                for name, pattern in patterns.items():
                    if found := re.search(pattern, line):  # The engine runs with its poorest rank's cache.
                        value = float(found[1].replace(",", ""))
                        self.engine[name] = min(value, self.engine.get(name, value))
        for word, pattern in _VERSIONS.items():
            for found in self._found(block, word, pattern):
                self.versions[found[1].lower() or "vllm"] = found[2].replace("_", ".")
        for word in (b"NVIDIA ", b"Tesla ", b"Instinct "):
            for found in self._found(block, word, _NAMED_CARD):
                self.gpu = self.gpu or found[1]
        for found in self._found(block, b"MiB |", _SMI_TOTAL):
            self.gpu_capacity_mib = self.gpu_capacity_mib or int(found[1])
        self.environment |= {found[1]: found[2] for found in self._found(block, b"+ export ", _EXPORT)}
        for found in self._found(block, b"LLM engine", _ENGINE_GENERATION):
            self.environment["VLLM_USE_V1"] = found[1]
        self.other_vendor = self.other_vendor or any(word in block for word in _OTHER_VENDOR)
        if self._model:
            self._model += block[: max(0, _MODEL_BYTES - len(self._model))]
        elif model := _MODEL.search(block):
            start = max(block.rfind(b"\n", 0, model.start()) + 1, model.start() - _REACH)
            self._model = block[start : start + _MODEL_BYTES]

    def _lines(self, block: bytes, word: bytes) -> Iterator[str]:
        at = 0
        while self._seen.get(word, 0) < _MOST_LINES and (at := block.find(word, at)) >= 0:
            self._seen[word] = self._seen.get(word, 0) + 1
            start = max(0, at - _REACH)
            line = block[start:at].rpartition(b"\n")[2] + block[at : at + _REACH].partition(b"\n")[0]
            yield parse_line(line).text
            at += len(word)

    def _found(self, block: bytes, word: bytes, pattern: str | re.Pattern[str]) -> Iterator[re.Match[str]]:
        return filter(None, (re.search(pattern, line) for line in self._lines(block, word)))

    def model_config(self) -> dict[str, Any]:
        """The `config.json` that transformers printed. Other workers write between its lines."""
        lines = map(parse_line, self._model.splitlines())
        text, depth, writer = "{", 1, next(lines, parse_line(b"")).process
        for line in lines:
            if line.process == writer and _MEMBER.match(line.text):
                unquoted = re.sub(r'"(?:[^"\\]|\\.)*"', "", line.text)
                text, depth = text + line.text, depth + unquoted.count("{") - unquoted.count("}")
                if depth <= 0:
                    break
        with suppress(ValueError, RecursionError):
            return dict(json.JSONDecoder().raw_decode(text)[0])
        return {}
