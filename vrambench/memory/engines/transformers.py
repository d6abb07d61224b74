"""transformers' `generate`: a padded batch, prefilled at once."""

from vrambench.memory.engines.base import ENGINES, EngineMemory, RolloutEngine
from vrambench.memory.layers import scan_bytes
from vrambench.memory.states import actor_of
from vrambench.memory.terms import EXACT, MIB, Terms
from vrambench.memory.tokens import longest_sequence, mean_lengths, sequences_per_engine
from vrambench.spec import Job


class Transformers(RolloutEngine):
    title = "transformers"
    extrapolation_error = None
    shares_weights = True

    def memory(self, job: Job, beside: Terms) -> EngineMemory:
        shape, lengths, sequences = job.model, job.lengths, sequences_per_engine(job, 1)
        stream = actor_of(job, job.trainer).stream_bytes if job.trainer else 2
        prompt = lengths.max_prompt if lengths.profile is None else 2 * mean_lengths(lengths)[0]
        prompt = min(prompt, lengths.max_prompt)
        tokens = longest_sequence(lengths) - lengths.max_prompt + prompt
        per_token = 3 * 2 * shape.active_intermediate_size + 4 * stream * shape.hidden_size
        per_token = max(per_token, scan_bytes(shape) // 2)
        # A window is a view of the prompt's keys until the first new token. Recurrent states are fp32.
        cache_bytes = sum(
            kind.layers * stream * kind.token_elements * min(tokens, max(prompt, kind.window or tokens))
            + kind.layers * (stream * kind.conv_elements + 4 * kind.state_elements)
            for kind in shape.caches()
        )
        return EngineMemory(
            awake=[] if job.trainer else [("weights", shape.parameters * 2 / MIB, EXACT)],
            generating=[
                ("kv_cache", sequences * cache_bytes / MIB, EXACT),
                ("prefill_activations", sequences * prompt * per_token / MIB, EXACT),
                ("sampler", sequences * shape.vocab_size * 4 / MIB, "sampler_warm_up"),
            ],
        )


ENGINES.register("transformers", Transformers())
