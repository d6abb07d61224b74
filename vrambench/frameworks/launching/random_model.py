"""A model folder made from a shape alone: its configuration, a tokenizer, and random weights.

Run as a module it writes the weights, so that torch and their memory leave with that process.
"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Any

from vrambench.catalog import registry
from vrambench.catalog.models import local_file
from vrambench.errors import InputError
from vrambench.files.atomic import write_json, write_text
from vrambench.files.locations import cache_dir
from vrambench.files.schema import read_json
from vrambench.spec import ModelShape, codec

# After a space, each is one token in the tokenizer made here and in those of real models.
_COMMON = (
    "the of and to in is that for it as with was on be by at this have from or one had not but what all "
    "were when we there can an your which their said if do will each about how up out them then she many "
    "some so these would other into has more her two like him see time"
)
WORDS = _COMMON.split()
_SPECIAL = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
PARAMETERS_KEY = "vrambench_parameters"  # in config.json: how many the shape has that it was written from
_SHAPE_TOLERANCE = 0.002


def random_model(folder: Path, **loading: Any) -> Any:
    """On torch's default device. The process ends unless transformers builds what the shape describes."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    configuration = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(configuration).num_parameters()
    expected = getattr(configuration, PARAMETERS_KEY, built)
    if abs(built / expected - 1) > _SHAPE_TOLERANCE:
        sys.exit(
            f"its shape builds {built:,} parameters, not {expected:,}. "
            "Give --model a folder that holds its config.json, or leave out --random-weights."
        )
    return AutoModelForCausalLM.from_config(configuration, **loading)


def model_folder(shape: ModelShape, *, weights: bool) -> Path:
    """Where `write_model` puts it."""
    key = sha256(json.dumps([codec.encode(shape), weights]).encode()).hexdigest()[:12]
    return cache_dir().resolve() / "random-models" / f"{shape.model_type}-{key}"


def write_model(shape: ModelShape, note: Callable[[str], object], *, weights: bool) -> None:
    """Make the folder unless it is there. It appears whole or not at all."""
    folder = model_folder(shape, weights=weights)
    if folder.is_dir():
        return
    draft = folder.with_name(f".{folder.name}.{os.urandom(4).hex()}")
    try:
        write_json(draft / "config.json", _configuration(shape) | {PARAMETERS_KEY: shape.parameters})
        _write_tokenizer(draft, shape)
        if weights:
            note(f"Writing {shape.parameters * 2 / 1e9:.1f} GB of random weights to {folder}")
            command = [sys.executable, "-P", "-m", __name__, str(draft)]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode:
                lines = [line for line in done.stderr.splitlines() if line.strip()]
                why = next((line for line in lines if "Error: " in line), "".join(lines[-1:]))
                why = why or f"status {done.returncode}"
                raise InputError(f"random weights cannot be made for {shape.name}: {why}")
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():  # else another runner was quicker
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _configuration(shape: ModelShape) -> dict[str, Any]:
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    if own := local_file(shape.name, "config.json"):
        return dict(read_json(own), **tokens)
    if bundled := registry.entries().get(shape.name):
        return bundled | tokens
    experts = {
        "num_experts": shape.experts,
        "num_local_experts": shape.experts,
        "num_experts_per_tok": shape.experts_per_token,
        "moe_intermediate_size": shape.expert_intermediate_size,
    }
    return {
        "model_type": shape.model_type,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.intermediate_size,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "vocab_size": shape.vocab_size,
        "tie_word_embeddings": shape.tied_embeddings,
        "max_position_embeddings": shape.max_positions,
        **(experts if shape.experts else {}),
        **tokens,
    }


def _write_tokenizer(folder: Path, shape: ModelShape) -> None:
    """Byte-level pairs, because transformers rebuilds Qwen2's tokenizer as such whatever the files say.
    It covers the whole vocabulary, since a random model samples all of it."""
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    special = list(_SPECIAL.values())
    tokenizer.train_from_iterator([f" {_COMMON}"], 1000, 1, False, special)
    document = json.loads(tokenizer.to_str())
    vocabulary = document["model"]["vocab"]
    if len(vocabulary) > shape.vocab_size:
        raise InputError(f"random weights need a vocabulary of {len(vocabulary)}; {shape.name} has fewer.")
    vocabulary.update({f"w{number}": number for number in range(len(vocabulary), shape.vocab_size)})
    write_text(folder / "tokenizer.json", json.dumps(document))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": shape.max_positions}
    write_json(folder / "tokenizer_config.json", {**settings, **_SPECIAL, "chat_template": _TEMPLATE})


if __name__ == "__main__":
    import torch

    torch.manual_seed(0)
    random_model(Path(sys.argv[1]), dtype=torch.bfloat16).save_pretrained(sys.argv[1], max_shard_size="4GB")
