"""From a setting's value to a field's. Each function raises ValueError with what it expected."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from vrambench.spec.job import Dtype

T = TypeVar("T")

DTYPE_NAMES: dict[Dtype, str] = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_DTYPES: dict[str, Dtype] = {name: short for short, long in DTYPE_NAMES.items() for name in (short, long)}
_DTYPES |= {"float": "fp32", "32": "fp32", "half": "fp16", "16": "fp16", "auto": "bf16"}
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_LARGEST = 2**50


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
    return None if "all-linear" in names else tuple(name.strip() for name in names)
