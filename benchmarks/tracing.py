"""Trace two update steps of a real Hugging Face model with fake tensors, and report the peak of live bytes.

It runs on the CPU and allocates nothing, so it sees tensors only: no context, fragmentation or communicator.
Kernels that need a GPU (flash-attn's cross-entropy, TRL's Triton folds) work in place there, and are
replaced by operations that allocate the same.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vrambench.spec import Job, ModelShape, Trainer

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def traced_peak_mib(job: Job) -> float:
    """The peak of one GPU over an update of two micro-batches, each at the job's length caps."""
    trainer = job.trainer
    assert trainer is not None
    with _process_group(job.gpus) as mesh, FakeTensorMode(allow_non_fake_inputs=True):
        model = _model(job, trainer)
        if trainer.strategy == "fsdp2":
            policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
            for module in model.modules():
                if type(module).__name__.endswith("DecoderLayer"):
                    fully_shard(module, mesh=mesh, mp_policy=policy)
            fully_shard(model, mesh=mesh, mp_policy=policy)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, foreach=True)
        length = job.lengths.max_prompt + job.lengths.max_response
        packed = (1, trainer.micro_batch * length // trainer.sequence_parallel)
        tokens = torch.zeros(
            packed if job.framework == "verl" else (trainer.micro_batch, length), dtype=torch.long
        )

        def micro_batch() -> None:
            (_verl_loss if job.framework == "verl" else _trl_loss)(model, tokens, job, trainer).backward()

        micro_batch()
        optimizer.step()
        optimizer.zero_grad()
        if trainer.strategy != "fsdp2":
            # transformers' default optimizer is fused, and needs no temporary.
            states = [value for state in optimizer.state.values() for value in state.values()]
            with _LiveBytes([*model.parameters(), *states]) as counter:
                micro_batch()
                micro_batch()
            return counter.peak / 2**20
        tracker = FSDPMemTracker(model, optimizer)
        with tracker:
            micro_batch()
            tracker.reset_mod_stats()
            micro_batch()
            optimizer.step()
        return float(max(device["Total"] for device in tracker.get_tracker_snapshot("peak").values())) / 2**20


@contextmanager
def _process_group(ranks: int) -> Iterator[Any]:
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        yield init_device_mesh("cpu", (ranks,))
    finally:
        dist.destroy_process_group()


def _config(shape: ModelShape) -> Any:
    experts = {
        "num_experts": shape.experts,
        "num_experts_per_tok": shape.experts_per_token,
        "moe_intermediate_size": shape.expert_intermediate_size,
    }
    return transformers.AutoConfig.for_model(
        shape.model_type,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.intermediate_size,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        vocab_size=shape.vocab_size,
        tie_word_embeddings=shape.tied_embeddings,
        use_cache=False,
        **(experts if shape.experts else {}),
    )


def _model(job: Job, trainer: Trainer) -> Any:
    transformers.AttentionInterface.register("traced", _attention(trainer.sequence_parallel))
    options = {"experts_implementation": "grouped_mm"} if job.model.experts else {}
    with ExitStack() as stack:
        # Neither initialising nor moving works on fake parameters, and neither changes their size.
        stack.enter_context(patch.object(torch.nn.Module, "to", lambda module, *_, **__: module))
        stack.enter_context(patch.object(transformers.PreTrainedModel, "initialize_weights"))
        model = transformers.AutoModelForCausalLM.from_config(
            _config(job.model), attn_implementation="traced", dtype=_DTYPES[trainer.master_dtype], **options
        )
        if trainer.gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if trainer.lora_rank:
            model.enable_input_require_grads()
            targets = list(trainer.lora_targets) if trainer.lora_targets else "all-linear"
            model = get_peft_model(model, LoraConfig(r=trainer.lora_rank, target_modules=targets))
    return _Policy(model.train())


class _Policy(torch.nn.Module):
    """The model and its head under one root, as FSDP wraps them."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.get_base_model() if hasattr(model, "get_base_model") else model

    def forward(self, tokens: Any, head: Callable[[Any, Any], Any]) -> Any:
        return head(self.model.model(input_ids=tokens).last_hidden_state, self.model.lm_head)


def _attention(ways: int) -> Callable[..., Any]:
    """Flash attention, between Ulysses' two exchanges of sequence for heads."""

    def attend(_: Any, query: Any, key: Any, value: Any, *__: Any, **___: Any) -> Any:
        parts = [part.transpose(1, 2).to(torch.bfloat16) for part in (query, key, value)]
        if ways > 1:
            from verl.utils.ulysses import gather_heads_scatter_seq, gather_seq_scatter_heads

            group = dist.new_group(list(range(ways)))
            parts[1:] = [part.repeat_interleave(max(ways // part.size(2), 1), 2) for part in parts[1:]]
            parts = [gather_seq_scatter_heads(part, 1, 2, group=group) for part in parts]
        output = _Flash.apply(*parts)
        return (gather_heads_scatter_seq(output, 2, 1, group=group) if ways > 1 else output), None

    return attend


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Any, key: Any, value: Any) -> Any:
        output = query.new_empty(query.shape)
        context.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        return tuple(torch.empty_like(part) for part in context.saved_tensors[:3])


class _CrossEntropyInPlace(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, logits: Any) -> Any:
        context.save_for_backward(logits)
        return logits.new_empty(logits.shape[:-1], dtype=torch.float32)

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        return context.saved_tensors[0].detach()


def _verl_loss(model: Any, tokens: Any, job: Job, trainer: Trainer) -> Any:
    if trainer.fused_head:
        from verl.utils.experimental.torch_functional import FusedLinearForPPO

        return model(tokens, lambda hidden, head: FusedLinearForPPO()(hidden, head.weight, tokens)[0]).sum()
    logits = model(tokens, lambda hidden, head: head(hidden))
    temperature = job.rollout.temperature
    return _CrossEntropyInPlace.apply(logits if temperature == 1 else logits / temperature).sum()


def _trl_loss(model: Any, tokens: Any, job: Job, _: Trainer) -> Any:
    from trl.kernels import chunked_logprob

    def log_probabilities(hidden: Any, head: Any) -> Any:
        completions = hidden[:, job.lengths.max_prompt :].flatten(0, 1)
        targets = tokens[:, job.lengths.max_prompt :].flatten()
        function = chunked_logprob.ChunkedLogProbFunction
        return function.apply(completions, head.weight, None, targets, 1.0, 32768, None, 1.0, ("entropy",))[0]

    for name in ("_forward_tile", "_backward_tile", "_addmm_fp32"):
        setattr(chunked_logprob, name, lambda *_, **__: None)
    with torch.autocast("cpu", torch.bfloat16):
        return model(tokens, log_probabilities).sum()


class _LiveBytes(TorchDispatchMode):
    """PyTorch's plain `MemTracker` fails on frozen parameters, so storages are counted here."""

    def __init__(self, tensors: list[Any]) -> None:
        super().__init__()
        self.live = self.peak = 0
        self.seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self.count(tensors)

    def count(self, tensors: Any) -> None:
        for tensor in tree_leaves(tensors):
            if isinstance(tensor, torch.Tensor) and (storage := tensor.untyped_storage()) not in self.seen:
                self.seen.add(storage)
                self.live += storage.nbytes()
                weakref.finalize(storage, self.free, storage.nbytes())
        self.peak = max(self.peak, self.live)

    def free(self, size: int) -> None:
        self.live -= size

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        self.count(result)
        return result
