"""The step lengths that EasyR1, OpenRLHF and slime log, put into verl's words."""

import re
from collections.abc import Iterable, Iterator

_NUMBER = rb"(\d{1,9}(?:\.\d{1,20})?)(?=[\s,)}])"
# EasyR1's `utils/logger/logger.py`: nested YAML under "Step N" on the console, and nested JSON in a file.
_STEP = re.compile(rb'(?<!\w)Step (\d{1,9}) *\n|\{"step": (\d{1,9}),')
_IN_YAML = rb": *\n((?:\n*.{0,200}  (?:clip_ratio|max|mean): .{1,30}\n){3})"
_SECTION = rb'(?<!\w)%%b_length(?:%b|": (\{[^{}]{1,400}\}))' % _IN_YAML
_RESPONSES, _PROMPTS = (re.compile(_SECTION % name) for name in (b"response", b"prompt"))
_STEP_BYTES = 1 << 15
# OpenRLHF's `trainer/ppo_trainer.py`, and slime's `train_metric_utils.py` and `rollout_metrics.py`.
_GLOBAL_STEP = re.compile(rb"Global step (\d{1,9}): (\{.*)")
_ROLLOUT = re.compile(rb"(rollout|perf) (\d{1,9}): (\{.*)")


def with_verls_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Each block of whole lines, followed by a line for each such step that ends in it."""
    before, longest = b"", dict[bytes, tuple[float, float]]()
    for block in blocks:
        lines = [*_easyr1(before, block), *_openrlhf(block), *_slime(block, longest)]
        before = (before + block[-_STEP_BYTES:])[-_STEP_BYTES:]
        yield block + b"".join(lines) if lines else block


def _value(text: bytes, name: bytes) -> float | None:
    found = re.search(rb"""[ '"]%b['"]?: (?:[\w.]{1,20}\()?%b""" % (name, _NUMBER), text)
    return float(found[1]) if found else None


def _line(step: int | None, **lengths: float | None) -> bytes:
    named = {name.replace("_", "_length/", 1): value for name, value in lengths.items()}
    parts = [f"{name}:{value}" for name, value in {"step": step, **named}.items() if value is not None]
    return " - ".join(parts).encode() + b"\n"


def _easyr1(before: bytes, block: bytes) -> Iterator[bytes]:
    text = before + block
    if b"response_length:\n" not in text and b'"response_length": {' not in text:
        return
    for found in _RESPONSES.finditer(text):
        if found.end() <= len(before):
            continue
        start, end = max(0, found.start() - _STEP_BYTES), found.start()
        if found[2]:
            start, end = text.rfind(b"\n", 0, end) + 1, text.index(b"\n", found.end())
        step = [None, *_STEP.finditer(text, start, end)][-1]
        prompts = _PROMPTS.search(text, step.end(), end) if step else None
        responses, asked = found[1] or found[2], prompts[1] or prompts[2] if prompts else b""
        yield _line(
            int(step[1] or step[2]) if step else None,
            response_mean=_value(responses, b"mean"),
            response_max=_value(responses, b"max"),
            response_clip_ratio=_value(responses, b"clip_ratio"),
            prompt_mean=_value(asked, b"mean"),
            prompt_max=_value(asked, b"max"),
        )


def _prompt(total: float | None, response: float | None) -> float | None:
    return round(total - response, 3) if total and response and total > response else None


def _openrlhf(block: bytes) -> Iterator[bytes]:
    for number, status in _GLOBAL_STEP.findall(block):
        trained = _value(status, b"response_length")
        if mean := _value(status, b"rollout/response_length_mean") or trained:
            prompt = _prompt(_value(status, b"total_length"), trained)
            yield _line(int(number), response_mean=mean, prompt_mean=prompt)


def _slime(block: bytes, longest: dict[bytes, tuple[float, float]]) -> Iterator[bytes]:
    """It counts from 0. `response_len` leaves tools' tokens out, so its maximum holds only without any."""
    for kind, number, status in _ROLLOUT.findall(block) if b"'rollout/response_len" in block else ():
        if kind == b"perf" and (most := _value(status, b"rollout/response_len/max")):
            longest[number] = _value(status, b"rollout/response_len/mean") or 0, most
            if len(longest) > 8:  # generation may run a few steps ahead
                del longest[next(iter(longest))]
        elif mean := _value(status, b"rollout/response_lengths"):
            generated, most = longest.pop(number, (0, None))
            yield _line(
                int(number) + 1,
                response_mean=mean,
                response_max=most if abs(generated - mean) < 1 else None,
                prompt_mean=_prompt(_value(status, b"rollout/total_lengths"), mean),
            )
