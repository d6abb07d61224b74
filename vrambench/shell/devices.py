"""Probes that only ask which kind of accelerator there is. Their answer is "a GPU"."""

import re
from collections.abc import Sequence

from vrambench.shell.holes import known_part
from vrambench.shell.result import excerpt
from vrambench.shell.state import Shell

_GPUS = frozenset({"gpu", "cuda", "nvidia"})
_OTHERS = frozenset({"npu", "ascend", "cpu", "xpu", "hpu", "tpu", "mlu", "mps"})
_OTHER_PROBE = re.compile(
    r"npu-smi|torch[_.-]npu|is_npu_available|/dev/davinci|/usr/local/Ascend|xpu-smi|hl-smi"
)
_GPU_PROBE = re.compile(r"nvidia-smi|cuda\.is_available|is_cuda_available|/dev/nvidia(?:0|ctl)")
_PRINT = re.compile(r"print\(([^\n;]*)")
_QUOTED = re.compile(r"""["'](\w+)["']""")
_LOOKUPS = frozenset({"command", "which", "type", "hash", "ls", "pip", "pip3", "grep", "test"})


def gpu_among(shell: Shell, first: str, second: str, source: str) -> str | None:
    """Of two values that both name a kind of device, the one that names a GPU."""
    # The probe's own output, of which nothing is known, is taken to be empty.
    first, second = known_part(first).strip(), known_part(second).strip()
    for gpu, other in ((first, second), (second, first)):
        if gpu.lower() in _GPUS and other.lower() in _OTHERS:
            _note(shell, source)
            return gpu
    return None


def probe_status(shell: Shell, words: Sequence[str], source: str) -> int | None:
    """The status of a command that looks for a device, on a machine with GPUs; None for other commands."""
    program, text = words[0].rpartition("/")[2], _code(shell, words)
    if not (program.endswith("-smi") or program in _LOOKUPS or _is_inline_python(words)):
        return None
    if "-i" in words or "--id" in text:
        # Asks after one GPU by its number, which tells how many there are.
        return None
    other, gpu = bool(_OTHER_PROBE.search(text)), bool(_GPU_PROBE.search(text))
    # Python that does more than import may turn the answer round, or ask something else as well.
    unclear = _is_inline_python(words) and re.search(r"\bnot\b|\b1 if\b|[<>]|==|count|except", text)
    if other == gpu or unclear:
        return None
    if other or shell.testing:
        _note(shell, source)
    return int(other)


def probe_output(shell: Shell, words: Sequence[str], source: str) -> str | None:
    """What a line of Python that prints the kind of device would print."""
    text = _code(shell, words)
    printed = [_QUOTED.findall(call) for call in _PRINT.findall(text)]
    if not _is_inline_python(words) or not printed:
        return None
    names: set[str] = {name for call in printed for name in call}
    if all(printed) and names <= _GPUS | _OTHERS and len(names & _GPUS) == 1:
        (name,) = names & _GPUS
    elif len(printed) == 1 and "verl.utils.device" in text and "print(get_device_name())" in text:
        name = "cuda"
    else:
        return None
    _note(shell, source)
    return name + "\n"


def _is_inline_python(words: Sequence[str]) -> bool:
    return "python" in words[0] and (len(words) == 1 or "-c" in words[1:3] or words[1] == "-")


def _code(shell: Shell, words: Sequence[str]) -> str:
    """The command's text, with the here-document that Python may be reading."""
    piped = shell.state.input if _is_inline_python(words) and "-c" not in words[1:3] else None
    return " ".join(words[:20])[:2000] + (piped or "")[:2000]


def _note(shell: Shell, source: str) -> None:
    shell.device_probes += 1
    shell.notes.gather(
        "The GPU branch was taken where the script probes for the device: {}.",
        f"`{excerpt(source)}` on line {shell.line}",
    )
