"""The loaded size of quantised and vision models, against what public logs and notebooks print."""

from collections import defaultdict
from statistics import median

from vrambench.dataset.field import FieldRecord, load_field
from vrambench.dataset.field_jobs import model_of
from vrambench.memory.weights import loaded_bytes
from vrambench.spec.quantization import BITSANDBYTES, FP8

GIB = 1 << 30


def compare(record: FieldRecord) -> tuple[str, float, float] | None:
    """The kind of record, the forecast and the printed GiB."""
    given, measured = record.settings, record.measured
    if (shape := model_of(record)) is None or given.get("pipeline_parallel_size", 1) > 1:
        return None
    printed = measured.get("vllm_weights_gib") or measured.get("sglang_weights_gib")
    if printed and "from_pretrained.load_in_4bit" not in given:
        stored = shape.quantization or (FP8 if given.get("quantization") == "fp8" else None)
        ways = given.get("tensor_parallel_size") or given.get("tp_size") or 1
        size = sum(loaded_bytes(shape, 2, stored)) / ways / GIB
        return (
            ("engine, quantised" if stored else "engine, vision", size, printed)
            if stored or shape.tower
            else None
        )
    printed = measured.get("torch_reserved_before_training_gib")
    if printed and given.get("from_pretrained.load_in_4bit"):
        adapters = shape.lora_parameters(given.get("get_peft_model.r", 0))
        size = sum(loaded_bytes(shape, 2, BITSANDBYTES["4bit_nested"])) + 4 * adapters
        return "QLoRA, reserved", size / GIB, printed
    return None


def main() -> None:
    errors = defaultdict(list)
    for record in load_field():
        if found := compare(record):
            kind, size, printed = found
            errors[kind].append(abs(size / printed - 1))
            print(f"{kind:18} {record.model or '':60} {size:7.2f} {printed:7.2f} {size / printed - 1:+6.1%}")
    for kind, each in errors.items():
        close = sum(error <= 0.05 for error in each)
        print(f"{kind}: {close} of {len(each)} within 5%; median {median(each):.1%}")


if __name__ == "__main__":
    main()
