"""A start-up of SGLang's own server, as a job that only generates."""

from dataclasses import replace

from vrambench.catalog.devices import device_with_total
from vrambench.config.values import dtype
from vrambench.dataset.field import FieldRecord
from vrambench.errors import InputError
from vrambench.frameworks.base import framework_named
from vrambench.memory.engines.sglang import free_mib
from vrambench.memory.timeline import timeline
from vrambench.spec import Device, Job, Lengths, ModelShape, Rollout, Versions

_NEUTRAL = {"pp_size": 1, "enable_dp_attention": False}
_CONTEXTS_MIB = 3072  # more than a context and its communicators take
# Most reports name no version. They get one that was current within some months of their date.
_BY_DATE = {"2026-01": "0.5.8", "2025-11": "0.5.5", "2025-08": "0.5.2", "2025-04": "0.4.6", "": "0.4.4"}


def start_up(record: FieldRecord, model: ModelShape, device: Device | None) -> Job:
    """Where the log prints the memory that was free at launch, the job finds as much, whatever its card."""
    given, measured = record.settings, record.measured
    free_gib = measured.get("avail_before_load_min_gib") or measured.get("avail_before_load_gib")
    if device is None and free_gib:
        device = device_with_total(round(1024 * free_gib) + _CONTEXTS_MIB)
    if device is None:
        raise InputError("neither the card nor its free memory is known.")
    for name, neutral in _NEUTRAL.items():
        if given.get(name, neutral) != neutral:
            raise InputError(f"SGLang's {name} is not read.")
    if (method := given.get("quantization")) not in (None, "fp8") and not model.quantization:
        raise InputError(f"the layout of SGLang's quantization {method} is not known.")
    try:
        backend = given.get("attention_backend")
        rollout = Rollout(
            engine="sglang",
            utilization=float(given["mem_fraction_static"]),
            tensor_parallel=int(given.get("tp_size", 1)),
            expert_parallel=int(given.get("ep_size", 1)) > 1,
            max_num_seqs=int(given.get("max_running_requests") or 4096),
            enforce_eager=bool(given.get("disable_cuda_graph")),
            sleep=bool(given.get("enable_memory_saver")),
            load_format="safetensors",
            dtype=dtype(given.get("dtype", "auto")),
            kv_cache_dtype="fp8" if "8" in str(given.get("kv_cache_dtype")) else "auto",
            quantization="fp8" if method == "fp8" else None,
            prefix_caching=not (given.get("disable_radix_cache") and model.recurrent_layers),
            prefill_chunk=int(given.get("chunked_prefill_size") or 0) or None,
            largest_graph=int(given.get("cuda_graph_max_bs") or 0) or None,
            attention_backend=None if backend == "aiter" else backend,  # the printed fraction has its cut
            kv_cache_tokens=int(given.get("max_total_tokens") or 0) or None,
        )
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"a setting of SGLang's is missing or cannot be read: {error}") from None
    dated = next(version for since, version in _BY_DATE.items() if (record.date or "9") >= since)
    version = (record.versions | record.assumed_versions).get("sglang", dated)
    versions = Versions(framework_named("verl").current, others=(("sglang", version),))
    # It asks for no room for a whole context, and no request is known.
    job = Job("verl", model, device, rollout.tensor_parallel, Lengths(512, 512), versions, rollout)
    if not free_gib:
        return job
    idle = [term for term in timeline(job).moments[0].terms if term[0] in ("driver", "contexts")]
    surplus = round(free_mib(job, idle) - 1024 * free_gib)
    if surplus >= 0:
        return replace(job, already_used_mib=surplus)
    sizes = {"capacity_mib": device.capacity_mib - surplus, "usable_mib": device.usable_mib - surplus}
    return job.changed({f"device.{name}": mib for name, mib in sizes.items()})
