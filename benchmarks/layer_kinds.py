"""Cache tokens against vLLM's start-ups of models with windows, recurrent layers, experts or a pipeline.

Run as `python -m benchmarks.layer_kinds`. The terms were written with these records in view. The last column
puts the logged cache size in place of the forecast one, and so tests the layout of the pages alone.
"""

from collections.abc import Iterator

from vrambench.catalog.versions import release_of
from vrambench.dataset.field import KV_CACHE, load_field
from vrambench.dataset.field_jobs import job_of
from vrambench.memory.engines.paging import pages_of
from vrambench.memory.timeline import timeline


def errors() -> Iterator[tuple[str, float, float, float]]:
    """Each start-up's id, its tokens, and the two relative errors."""
    for record in load_field():
        tokens, room_gib = record.measured.get("kv_cache_tokens"), record.measured.get(KV_CACHE)
        if record.framework != "vllm" or not (tokens and room_gib) or not (job := job_of(record)):
            continue
        model, cache = job.model, timeline(job).cache
        special = model.sliding_layers or model.recurrent_layers or model.experts
        if cache and (special or job.rollout.pipeline_parallel > 1):
            pages, release = pages_of(job, cache.tokens), release_of(job.versions.vllm)
            laid_out = pages.logged_tokens(1024 * room_gib, cache.tokens, release)
            yield record.id, tokens, cache.room_tokens / tokens - 1, laid_out / tokens - 1


if __name__ == "__main__":
    for name, tokens, whole, layout in errors():
        print(f"{name:70} {tokens:>11,.0f} {whole:+7.1%} {layout:+7.1%}")
