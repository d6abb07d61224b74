"""A job of round figures, whose memory can be worked out on paper.

Counts are in Mi (2**20) elements, so that a count times an element's bytes is MiB. A layer has 15: 1 each for
the queries and the output, 1/2 each for the keys and values, and 3 * 4 for the MLP. Eight layers have 120.
The embedding and the head have 64 each, so the root has 128 and the model 248. Adapters of rank 64 have 11.

Each of 4 GPUs gets 8 sequences of 1 Ki tokens, in micro-batches of 2 Ki. A KiB for each token is 2 MiB, and
one bf16 copy of the logits is 2 Ki * 64 Ki * 2 bytes = 256 MiB.
"""

from collections import Counter

from vrambench.memory.timeline import timeline
from vrambench.spec import Device, Job, Lengths, ModelShape, Rollout, Trainer, Versions

KI, MI = 1 << 10, 1 << 20
MODEL = ModelShape(
    name="toy",
    model_type="llama",
    hidden_size=KI,
    intermediate_size=4 * KI,
    layers=8,
    heads=8,
    kv_heads=4,
    head_dim=128,
    vocab_size=64 * KI,
    tied_embeddings=False,
    max_positions=4 * KI,
    layer_vectors=0,
    outer_parameters=0,
)
_JOB = Job(
    framework="verl",
    model=MODEL,
    device=Device("toy", 20500, 20000),
    gpus=4,
    lengths=Lengths(256, 768),
    versions=Versions(verl="0.9.1", vllm="0.24.0"),
    rollout=Rollout(samples=2, max_num_seqs=64, bucket_mib=512),
    trainer=Trainer(batch_size=16, micro_batch=2, strategy="fsdp2"),
)
TRL = {"framework": "trl", "versions": Versions(trl="1.20.0", vllm="0.24.0")}
APART = {"rollout.colocated": False}
_FLOOR = ("driver", "other_processes", "contexts", "kernels")


def toy(*changes, **trainer):
    """Mappings change the job by dotted path, and keywords its trainer."""
    merged = {path: value for each in changes for path, value in each.items()}
    return _JOB.changed(merged | {f"trainer.{name}": value for name, value in trainer.items()})


def by_name(terms, without=_FLOOR):
    """MiB with every fitted constant at 1, so that no refit moves a test."""
    total = Counter()
    for name, mib, _ in terms:
        total[name] += mib
    return {name: round(mib, 6) for name, mib in total.items() if round(mib, 6) and name not in without}


def moments(job, stage, without=_FLOOR):
    """The terms of each moment of a stage."""
    return [by_name(moment.terms, without) for moment in timeline(job).moments if moment.stage == stage]
