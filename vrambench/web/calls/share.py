"""A job as the end of a link, and back. The link has its settings, and none of the user's own text."""

import base64
import json
import re
import zlib
from dataclasses import is_dataclass, replace
from typing import TYPE_CHECKING, Any

from vrambench.catalog import registry
from vrambench.catalog.devices import resolve_device
from vrambench.errors import InputError, VrambenchError
from vrambench.files.schema import parse_json
from vrambench.frameworks.inputs import JobRequest
from vrambench.frameworks.request import read_job
from vrambench.memory.forecast import forecast_reading
from vrambench.spec import PREDICTABLE, Device, Forecast, Job, ModelShape, Reading, codec
from vrambench.spec.reading import REFUSED

if TYPE_CHECKING:
    from vrambench.web.calls.session import Asked

_VERSION = "1."
_MAX_BYTES = 200_000
_WORD = re.compile(r"[a-z0-9_]{0,24}")  # as a library names one of its choices
_OPTION = re.compile(r"[\w.+-]{1,120}(?==)", re.ASCII)
_RELEASE = re.compile(r"\d+(?:\.\d+)*(?:\.?(?:a|b|rc|dev|post)\d{0,4})?")
_LEFT_OUT = "withheld: the shared job has this, and the link leaves out the details."
# What the settings alone would not show. They go into `unmodelled`, so that a saved copy is unsafe too.
_WAS_REFUSED = "shared=refused: the shared job has a setting at which its framework stops."
_WAS_UNSAFE = "shared=unsafe: the shared job was not safe, by its log, its script or a local calibration."
_SAME_MIB = 1.0


def link_of(asked: "Asked") -> dict[str, Any]:
    """The link is tried before it is given, so that it never opens as a safer job than this one."""
    original, worst_case = asked.forecast(), asked.request.worst_case
    job = _scrubbed(replace(original.job, unmodelled=original.unmodelled))
    try:
        restored = _forecast(job, worst_case)
    except VrambenchError:
        restored = None
    calibrated = original.constants != "shipped"
    if (
        restored is None
        or PREDICTABLE.index(restored.state) < PREDICTABLE.index(original.state)
        or (restored.peak_mib < original.peak_mib - _SAME_MIB and not calibrated)
    ):
        why = "your calibration" if calibrated else "a part of it that only its own files describe"
        raise InputError(
            f"a link would make this job look smaller than it is, without {why}. Share the files."
        )
    if original.refusals and not restored.refusals:
        job = replace(job, unmodelled=(*job.unmodelled, _WAS_REFUSED))
    elif restored.safe and not original.safe:
        job = replace(job, unmodelled=(*job.unmodelled, _WAS_UNSAFE))
    text = json.dumps({"job": job.to_dict(), "worst_case": worst_case}, separators=(",", ":"))
    return {"link": _VERSION + base64.urlsafe_b64encode(zlib.compress(text.encode(), 9)).decode().rstrip("=")}


def restored_from(link: str) -> dict[str, Any]:
    """The job as the text of a saved one, which the page then reads like any other."""
    damaged = InputError("the link is damaged or cut short. Ask for it again.")
    if not link.startswith(_VERSION):
        raise InputError("the link is not one of this vrambench's. Open it where it was made, or upgrade.")
    try:
        unpacker = zlib.decompressobj()
        data = unpacker.decompress(base64.urlsafe_b64decode(link.removeprefix(_VERSION) + "=="), _MAX_BYTES)
        document = parse_json(data.decode(), "the link")
    except (ValueError, zlib.error):
        raise damaged from None
    if not (unpacker.eof and isinstance(document, dict)):
        raise damaged
    job = Job.from_dict(document.get("job"), "the link's job")
    return {"text": json.dumps(job.to_dict(), indent=1), "worst_case": document.get("worst_case") is True}


def as_shared(reading: Reading) -> Reading:
    """With the refusal that a link tells of."""
    if _WAS_REFUSED not in reading.job.unmodelled:
        return reading
    sentence = _WAS_REFUSED.partition(": ")[2].capitalize()
    return replace(reading, assumed=reading.assumed | {f"{REFUSED}shared": sentence})


def _forecast(job: Job, worst_case: bool) -> Forecast:
    return forecast_reading(read_job(JobRequest(text=json.dumps(job.to_dict()))), worst_case=worst_case)


def _scrubbed(part: Any, name: str = "") -> Any:
    """Every text of a job is vetted here, so that a field which is added later cannot leak either."""
    if isinstance(part, ModelShape):
        return _model(part)
    if isinstance(part, Device):
        return _device(part)
    if name == "versions":
        pairs = {library: (_RELEASE.match(version) or ["0.0"])[0] for library, version in part.items()}
        others = tuple((pair[0], pairs[pair[0]]) for pair in part.others or ()) or None
        return replace(part, **{key: pairs[key] for key in pairs if hasattr(part, key)}, others=others)
    if is_dataclass(part):
        return _with_fields_scrubbed(part)
    if name in ("unmodelled", "uncounted_savings"):
        return tuple(dict.fromkeys(map(_without_value, part)))
    if isinstance(part, tuple):
        return tuple(map(_scrubbed, part))
    return "other" if isinstance(part, str) and not _WORD.fullmatch(part) else part


def _with_fields_scrubbed(part: Any) -> Any:
    return replace(part, **{name: _scrubbed(getattr(part, name), name) for name in codec.encode(part)})


def _without_value(sentence: str) -> str:
    if sentence in (_WAS_REFUSED, _WAS_UNSAFE):
        return sentence
    return f"{(_OPTION.match(sentence) or ['part'])[0]}={_LEFT_OUT}"


def _device(device: Device) -> Device:
    try:
        resolve_device(device.name)
    except InputError:
        return replace(device, name="an unnamed GPU")
    return device


def _model(shape: ModelShape) -> ModelShape:
    """It keeps only a name that vrambench bundles."""
    known = shape.name if shape.name in registry.entries() else registry.same_model(shape.name)
    if known and replace(shape, name=known) == registry.bundled_shape(known):
        return registry.bundled_shape(known)
    plain: ModelShape = _with_fields_scrubbed(shape)
    return replace(plain, name=known or f"an unnamed model of {shape.parameters / 1e9:.1f}B")
