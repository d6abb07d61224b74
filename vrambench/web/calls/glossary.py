"""What each term of a stage is, in a sentence. docs/memory-model.md has the formulas."""

from vrambench.report.terms import NamedTerm

_TERMS = {
    "driver": "The driver's own reserve, which nvidia-smi counts as used.",
    "contexts": "Each process on the card has a CUDA context, and NCCL's buffers for each group.",
    "kernels": "The kernels and cuBLAS workspaces that the trainer's first step loads.",
    "other_processes": "What you said is already in use on each card.",
    "cuda_graphs": "The decoding steps that the engine has captured. Eager mode has none.",
    "engine_workspace": "What the engine holds outside its budget, partly even while it sleeps.",
    "engine_reservation": "The engine's share of the card, all of which must be free when it starts.",
    "discarded_head": "A model with tied embeddings gets an output head that is never freed.",
    "gathered_weights": "Whole layers, put together from their shards while they are at work.",
    "loading": "The largest unit of the model, which is whole on the card while it is being sharded.",
    "reference_weights": "The frozen copy that the KL term compares with.",
    "master_weights": "The full-precision copy that the optimizer updates.",
    "optimizer_step": "A temporary copy that the optimizer makes as it updates the weights.",
    "unsharded_gradients": "Whole gradients, kept until the last micro-batch.",
    "saved_activations": "What the forward pass keeps for the backward pass. Checkpointing keeps far less.",
    "layer_activations": "The working memory of one layer. It grows with the tokens in a micro-batch.",
    "prefill_activations": "The engine's working memory while it reads prompts.",
    "sampler": "Copies of the next token's scores, for each sequence that is being generated.",
    "allocator_cache": "PyTorch gives this back before it fails, so it can fill a card but not overflow it.",
    "allocator_holes": "Free space that is trapped between live tensors.",
    "trainer_cache": "Free to the trainer, but the engine is another process and cannot use it.",
    "logged_excess": "What your calibration found beyond the other terms.",
}
_GROUPS = {
    "trainer weights": "This card's part of the model that is trained. It shrinks with sharding or offload.",
    "reward model": "A model that only scores the responses.",
    "optimizer": "Adam's two moments for each trained parameter. LoRA and offload shrink them.",
    "gradients": "One value for each trained parameter, during the update.",
    "engine weights": "The copy of the model that generates, split by tensor parallelism.",
    "KV cache": "Keys and values of the sequences being generated. An engine fills its share with them.",
    "activations": "Intermediate results. They grow with the tokens that are processed at once.",
    "logits": "A score for each word of the vocabulary at each token. A fused head avoids most of them.",
    "weight sync": "Buffers that hold the weights on their way to the engine or to a checkpoint.",
}


def explained(term: NamedTerm) -> str:
    """A term without a sentence of its own has that of its group."""
    return _TERMS.get(term.key) or _GROUPS.get(term.group.title, "")
