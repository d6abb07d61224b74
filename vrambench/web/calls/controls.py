"""The settings that matter for a job, as controls; and a moved control, as the user's own overrides."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vrambench.advice.levers import saving_levers, spending_levers
from vrambench.errors import InputError
from vrambench.frameworks.base import framework_named
from vrambench.frameworks.fields import explicit
from vrambench.frameworks.overrides import inputs_of, overrides_even_if_refused
from vrambench.memory.engines import serving_engine
from vrambench.spec import Job, Reading
from vrambench.web.calls.request import whole_number

GPUS = "gpus"
_CONTEXT = "rollout.max_model_len"
_CAPS = ("lengths.max_prompt", "lengths.max_response")


def _doublings(least: int, most: int) -> tuple[int, ...]:
    return tuple(least << shift for shift in range((most // least).bit_length()))


_TOKENS = tuple(sorted({*_doublings(256, 65536), *_doublings(1536, 49152)}))
# By path: the title, and the values that its slider stops at. `plan`'s levers add the rest.
_FIRST: dict[str, tuple[str, Sequence[Any]]] = {
    GPUS: ("GPUs", _doublings(1, 256)),
    "lengths.max_prompt": ("Prompt cap", _doublings(128, 32768)),
    "lengths.max_response": ("Response cap", _TOKENS),
    "trainer.micro_batch": ("Micro-batch", _doublings(1, 128)),
    "trainer.token_budget": ("Token budget", _TOKENS[3:]),
    "rollout.utilization": ("Engine's memory share", [step / 20 for step in range(2, 20)]),
    "rollout.tensor_parallel": ("Tensor parallelism", _doublings(1, 8)),
    "trainer.lora_rank": ("LoRA rank (0 for none)", (0, *_doublings(8, 256))),
    "trainer.gradient_checkpointing": ("Gradient checkpointing", ()),
    "trainer.param_offload": ("Parameter offload", ()),
    "trainer.optimizer_offload": ("Optimizer offload", ()),
    "rollout.sleep": ("Engine sleeps during the update", ()),
}
_MORE: dict[str, tuple[str, Sequence[Any]]] = {
    "trainer.batch_size": ("Prompts in a step", _doublings(1, 2048)),
    "trainer.mini_batch_size": ("Prompts in a mini-batch", _doublings(1, 2048)),
    "rollout.samples": ("Responses to a prompt", _doublings(1, 64)),
    "trainer.sequence_parallel": ("Sequence parallelism", _doublings(1, 8)),
    _CONTEXT: ("Engine's context, tokens", _TOKENS),
    "rollout.max_num_seqs": ("Sequences at once, at most", _doublings(8, 2048)),
    "trainer.remove_padding": ("Padding removal", ()),
    "trainer.fused_head": ("Fused head", ()),
    "trainer.activation_offload": ("Activation offload", ()),
    "rollout.enforce_eager": ("No CUDA graphs", ()),
}


class Control(NamedTuple):
    """`values` are none for a switch, and the choices for a word."""

    path: str
    title: str
    option: str  # as the user's framework spells it
    own: Any
    values: tuple[Any, ...]
    first: bool  # shown without being asked for

    def parsed(self, text: str) -> Any:
        """The value that the page's text stands for."""
        if isinstance(self.own, bool):
            return text == "true"
        if isinstance(self.own, int):
            return whole_number(self.option, text)
        try:
            return type(self.own)(text)
        except ValueError:
            raise InputError(f"{self.option} is {text!r:.40}; it must be a number.") from None


def controls_of(reading: Reading) -> dict[str, Control]:
    """By path, those that the job's framework has an option for and that are in effect."""
    job, framework = explicit(reading.job), framework_named(reading.job.framework)
    written = framework.options_for(reading.job, framework.read(inputs_of(reading))[1])
    found = {GPUS: Control(GPUS, "GPUs", "--gpus", job.gpus, _with(job.gpus, _FIRST[GPUS][1]), True)}
    for path, title, values in _candidates(reading.job):
        own = job.at(path)
        if path in found or not isinstance(own, int | float | str) or _is_idle(job, path):
            continue
        if written.get(path) and path not in framework.derived:
            option = reading.spelling.get(path) or next(iter(written[path]))
            values = () if isinstance(own, bool) else _with(own, values)
            found[path] = Control(path, title, option, own, values, path in _FIRST)
    return found


def _with(own: Any, values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(sorted({own, *(value for value in values if type(value) is type(own))}))


def _candidates(job: Job) -> Iterator[tuple[str, str, Sequence[Any]]]:
    yield from ((path, *rest) for path, rest in (_FIRST | _MORE).items())
    for lever in (*saving_levers(job), *spending_levers(job)):
        path = next(iter(lever.steps[0]))
        values, own = [step.get(path) for step in lever.steps], job.at(path)
        larger = [2 * own, 4 * own] if type(own) is int else []
        plain = lever.name.islower() and "_" not in lever.name and not isinstance(own, str)
        yield path, lever.name.capitalize() if plain else lever.name, [*values, *larger]


def _is_idle(job: Job, path: str) -> bool:
    """A token budget takes the place of the micro-batch beside it, and only an engine has a share."""
    if path.endswith("micro_batch"):
        return bool(job.at(path.removesuffix("micro_batch") + "token_budget"))
    return path.startswith("rollout.") and path != "rollout.samples" and not serving_engine(job)


def overrides_of(reading: Reading, controls: dict[str, Control], moved: dict[str, str]) -> list[str]:
    """The overrides for the controls that were moved. One that this job lacks is passed over."""
    job = explicit(reading.job)
    changes = {path: controls[path].parsed(text) for path, text in moved.items() if path in controls}
    changes = {path: value for path, value in changes.items() if value != job.at(path) and path != GPUS}
    if not changes:
        return []
    # A context that was set to the sum of the caps is meant to follow them.
    if job.at(_CONTEXT) == sum(map(job.at, _CAPS)) and _CONTEXT in controls and _CONTEXT not in changes:
        changes[_CONTEXT] = sum(changes.get(path, job.at(path)) for path in _CAPS)
    if (overrides := overrides_even_if_refused(reading, changes)) is not None:
        return overrides
    # Written plainly, they are read as they would be on the command line, which says what is wrong.
    framework = framework_named(job.framework)
    config = framework.read(inputs_of(reading))[1]
    try:
        written = framework.options_for(reading.job.changed(changes), config)
    except (ArithmeticError, LookupError):
        written = {}
    values = {
        key: value
        for path, new in changes.items()
        for key, value in (written.get(path) or {controls[path].option: new}).items()
    }
    return [
        framework.format_override(key, value, config) or f"{key}={value}" for key, value in values.items()
    ]


def check_moved(job: Job, controls: dict[str, Control], moved: dict[str, str]) -> None:
    """An answer is never passed off as that for a value which the job did not take."""
    for path in moved.keys() & controls.keys():
        control, taken = controls[path], explicit(job).at(path)
        if taken not in (None, wanted := control.parsed(moved[path])):
            raise InputError(
                f"{control.title} cannot be {wanted} beside this job's other settings, which make it {taken}."
            )
