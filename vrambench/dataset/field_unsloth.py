"""An Unsloth notebook's record, in the terms of Unsloth's reader."""

from typing import Any

from vrambench.catalog import registry
from vrambench.catalog.unsloth import four_bit_format
from vrambench.dataset.field import FieldRecord


def arguments(record: FieldRecord) -> dict[str, Any]:
    """vLLM's settings are what Unsloth worked out, so they are left out; only they show standby, though."""
    given = {key: value for key, value in record.settings.items() if not key.startswith("vllm.")}
    return given | {
        "os.environ.UNSLOTH_VLLM_STANDBY": bool(record.settings.get("vllm.enable_sleep_mode")),
        "from_pretrained.use_exact_model_name": four_bit_format(record.model or "") != "4bit_dynamic",
    }


def plain_model(name: str) -> str:
    """The bundled model of which the record's is a quantised copy, if it is one."""
    copy = registry.quantized_copy(name)
    return copy[0] if copy else name
