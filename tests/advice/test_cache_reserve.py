"""A plan never shrinks the KV cache to where it would start, and crawl."""

import pytest

import vrambench
from tests.memory.toy import toy


# Others hold 8,000 MiB, so the simplest cure is a utilization of 0.3. That leaves the cache 0.3 * 20,000 MiB,
# less 1,007 for weights and profiling: 4,993. One MiB holds 64 tokens.
@pytest.mark.parametrize(("spare_mib", "utilization"), [(1100, 0.3), (900, 0.35)])
def test_a_plan_leaves_the_cache_1000_mib_beyond_one_sequence(spare_mib, utilization):
    tokens = (4993 - spare_mib) * 64
    lengths = {"rollout.max_model_len": tokens, "model.max_positions": tokens}
    options = vrambench.plan(toy(lengths, {"rollout.utilization": 0.9, "already_used_mib": 8000})).options
    assert min(option.forecast.job.rollout.utilization for option in options) == utilization
    for option in options:
        (cache,) = (check for check in option.forecast.checks if check.name == "kv_cache_room")
        assert cache.available_mib - cache.needed_mib >= 1000
