"""The loaded size of quantised and vision models, against what public logs and notebooks print."""

from collections import defaultdict
from statistics import median

from vrambench.catalog.devices import resolve_device
from vrambench.dataset.field import FieldRecord, load_field
from vrambench.dataset.field_jobs import model_of
from vrambench.memory.weights import engine_quantization, engine_weights_mib, loaded_bytes
from vrambench.spec import Job, Lengths, Rollout, Versions
from vrambench.spec.quantization import BITSANDBYTES

GIB = 1 << 30
ANY_CARD = resolve_device("H100-80GB")[0]


def compare(record: FieldRecord) -> tuple[str, float, float] | None:
    """The kind of record, the forecast and the printed GiB."""
    given, measured = record.settings, record.measured
    if (shape := model_of(record)) is None or given.get("pipeline_parallel_size", 1) > 1:
        return None
    printed = measured.get("engine_weights_gib")
    if printed and (shape.quantization or shape.tower or given.get("quantization") == "fp8"):
        rollout = Rollout(
            tensor_parallel=given.get("tensor_parallel_size") or given.get("tp_size") or 1,
            quantization="fp8" if given.get("quantization") == "fp8" else None,
        )
        job = Job("verl", shape, ANY_CARD, rollout.tensor_parallel, Lengths(1, 1), Versions(), rollout)
        kind = "engine, quantised" if engine_quantization(job) else "engine, vision"
        return kind, engine_weights_mib(job) / 1024, printed
    printed = measured.get("before_training_reserved_gib")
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
