"""From a setting's value to a field's. Each function raises ValueError with what it expected."""

import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

from vrambench.config.hydra_syntax import format_value
from vrambench.spec.job import Dtype

T = TypeVar("T")

DTYPE_NAMES: dict[Dtype, str] = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_DTYPES: dict[str, Dtype] = {name: short for short, long in DTYPE_NAMES.items() for name in (short, long)}
_DTYPES |= {"float": "fp32", "32": "fp32", "half": "fp16", "16": "fp16", "auto": "bf16"}
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_LARGEST = 2**50
_SECRET = re.compile(
    r"(?:^|[._-])(?:(?:api|access)?_?keys?|token|secret|passw\w+|credentials?|auth)$", re.IGNORECASE
)


def is_unset(value: Any) -> bool:
    """Whether a value is null, in any of the ways that people and Hydra write it."""
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null", "???"))


def is_set(value: Any) -> bool:
    """Whether a value switches something on: it is not null, false, zero or empty."""
    return bool(value) and not is_unset(value) and _FLAGS.get(str(value).lower(), value != "{}")


def optional(convert: Callable[[Any], T]) -> Callable[[Any], T | None]:
    """The same conversion, with null as None."""
    return lambda value: None if is_unset(value) else convert(value)


def number(value: Any) -> float:
    """A finite number. YAML reads `1e-3` as text."""
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not abs(result) < _LARGEST:
        raise ValueError("a number")
    return result


def whole(value: Any) -> int:
    """An integer."""
    try:
        if (result := number(value)).is_integer():
            return int(result)
    except ValueError:
        pass
    raise ValueError("a whole number")


def count(value: Any) -> int:
    """An integer above zero."""
    if (result := whole(value)) < 1:
        raise ValueError("at least 1")
    return result


def flag(value: Any) -> bool:
    """True or false; null is false."""
    result = False if is_unset(value) else _FLAGS.get(str(value).strip().lower())
    if result is None:
        raise ValueError("True or False")
    return result


def word(value: Any) -> str:
    """A name, in lower case."""
    if not isinstance(value, str) or not value.strip():
        raise ValueError("a name")
    return value.strip().lower()


def dtype(value: Any) -> Dtype:
    """A floating-point type. `auto` is the checkpoint's own, which is bf16 for today's models."""
    result = _DTYPES.get(str(value).strip().lower().removeprefix("torch."))
    if result is None:
        raise ValueError("float32, bfloat16 or float16")
    return result


def counts(value: Any) -> tuple[int, ...]:
    """A list of integers above zero."""
    if not isinstance(value, list | tuple):
        raise ValueError("a list such as [1,2,4]")
    return tuple(map(count, value))


def module_names(value: Any) -> tuple[str, ...] | None:
    """LoRA's target modules; None for PEFT's `all-linear`."""
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not names or not all(isinstance(name, str) for name in names):
        raise ValueError("all-linear or a list of module names")
    return None if "all-linear" in names else tuple(name.strip(" ,") for name in names)


def canonical(key: str, value: Any) -> str:
    """`key=value`, the same however the value was written and wherever its file lies, with no secret."""
    text = "…" if _SECRET.search(key) and not isinstance(value, bool) else _canonical(value)
    return f"{key}={text:.80}".replace(": ", ":")


def _canonical(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(sorted(canonical(str(key), item) for key, item in value.items())) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_canonical, value))}]"
    text = (value if isinstance(value, str) else format_value(value)).strip()
    if re.fullmatch(r"-?\d{1,15}(?:\.\d*)?(?:[eE][-+]?\d{1,2})?", text):
        return f"{float(text):.15g}"
    if text.lower() in _FLAGS:
        return str(flag(text))
    if "://" in text:  # An address may hold a password or a signature.
        text = re.sub(r"(?<=://)[^/]*@|[?#].*", "", text)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", text):  # a name on the Hub
        return text
    return text.replace("\\", "/").rstrip("/").rpartition("/")[2]
