"""Probes that only ask which kind of accelerator there is. Their answer is "a GPU"."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from vrambench.frameworks.shell.notes import excerpt
from vrambench.frameworks.shell.state import Shell

_GPUS = frozenset({"gpu", "cuda", "nvidia"})
_OTHERS = frozenset({"npu", "ascend", "cpu", "xpu", "hpu", "tpu", "mlu", "mps"})
_OTHER_PROBE = re.compile(
    r"npu-smi|torch[_.-]npu|is_npu_available|/dev/davinci|/usr/local/Ascend|xpu-smi|hl-smi"
)
_GPU_PROBE = re.compile(r"nvidia-smi|cuda\.is_available|is_cuda_available|/dev/nvidia")
_GPU_NAME = re.compile(r"""["'](gpu|cuda)["']""")
_LOOKUPS = frozenset({"command", "which", "type", "hash", "ls", "pip", "pip3", "grep", "test"})


def gpu_among(shell: Shell, first: str, second: str, source: str) -> str | None:
    """Of two values that both name a kind of device, the one that names a GPU."""
    for gpu, other in ((first, second), (second, first)):
        if gpu.strip().lower() in _GPUS and other.strip().lower() in _OTHERS:
            _note(shell, source)
            return gpu
    return None


def probe_status(shell: Shell, words: Sequence[str], source: str) -> int | None:
    """The status of a command that looks for a device, on a machine with GPUs; None for other commands."""
    program, text = PurePosixPath(words[0]).name, " ".join(words)[:2000]
    if not (program.endswith("-smi") or program in _LOOKUPS or _is_inline_python(words)):
        return None
    other, gpu = bool(_OTHER_PROBE.search(text)), bool(_GPU_PROBE.search(text))
    # Python that does more than import may turn the answer round, or ask something else as well.
    if other == gpu or (_is_inline_python(words) and re.search(r"\bnot\b|\b1 if\b|[<>]|==|count", text)):
        return None
    if other or shell.testing:
        _note(shell, source)
    return int(other)


def probe_output(shell: Shell, words: Sequence[str], source: str) -> str | None:
    """What a line of Python that prints the kind of device would print."""
    text = " ".join(words)[:2000]
    if not _is_inline_python(words) or text.count("print") != 1:
        return None
    named = _GPU_NAME.search(text)
    if named and any(f"{quote}{other}{quote}" in text for other in _OTHERS for quote in "'\""):
        name = named[1]
    elif "verl.utils.device" in text and "print(get_device_name())" in text:
        name = "cuda"
    else:
        return None
    _note(shell, source)
    return name + "\n"


def _is_inline_python(words: Sequence[str]) -> bool:
    return "python" in words[0] and "-c" in words[1:3]


def _note(shell: Shell, source: str) -> None:
    shell.notes.gather(
        "The GPU branch was taken where the script probes for the device: {}.",
        f"`{excerpt(source)}` on line {shell.line}",
    )
