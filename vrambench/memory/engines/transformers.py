"""transformers' `generate`: a padded batch, prefilled at once."""

from vrambench.memory import joint
from vrambench.memory.engines.base import ENGINES, EngineMemory, RolloutEngine
from vrambench.memory.layers import scan_bytes
from vrambench.memory.states import actor_of
from vrambench.memory.terms import EXACT, MIB, Terms
from vrambench.memory.tokens import longest_sequence, mean_lengths, sequences_per_engine
from vrambench.memory.vision import prefill_encoding
from vrambench.memory.weights import engine_weights_mib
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
        if job.rollout.multi_turn:  # a later turn prefills all so far, and is cut only once it is generated
            prompt, tokens = tokens, tokens + lengths.max_response
        per_token = 3 * 2 * shape.active_intermediate_size + 4 * stream * shape.hidden_size
        per_token = max(per_token, scan_bytes(shape) // 2)
        # A window is a view of the prompt's keys until the first new token. Recurrent states are fp32.
        cache_bytes = sum(
            kind.layers * stream * kind.token_elements * min(tokens, max(prompt, kind.window or tokens))
            + kind.layers * (stream * kind.conv_elements + 4 * kind.state_elements)
            for kind in shape.caches()
        )
        if job.trainer and actor_of(job, job.trainer).base:  # its modules answer in the stream's dtype
            per_token += 3 * (stream - 2) * shape.active_intermediate_size
        images = prefill_encoding(job, sequences * prompt)
        return EngineMemory(
            awake=[]
            if job.trainer
            else [("weights", engine_weights_mib(job.changed({"rollout.tensor_parallel": 1})), EXACT)],
            generating=[
                ("kv_cache", sequences * cache_bytes / MIB, EXACT),
                ("prefill_activations", sequences * prompt * per_token / MIB, EXACT),
                *images.beside(sequences * prompt * per_token / MIB),
                ("sampler", sequences * shape.vocab_size * 4 / MIB, "sampler_warm_up"),
                *joint.scores(job, 2),
            ],
        )


ENGINES.register("transformers", Transformers())
