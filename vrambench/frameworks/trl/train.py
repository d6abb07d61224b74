"""The TRL job that `vrambench measure` launches: `python -m vrambench.frameworks.trl.train SETTINGS`.

SETTINGS is a JSON object with the options of `GRPOConfig` and `ModelConfig`, and `dataset_name`, a Parquet
file of prompts. A model folder without weights gets random ones.
"""

import gc
import json
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any
from zlib import crc32

from vrambench.frameworks.launching.random_model import random_model
from vrambench.frameworks.trl.marks import mark_trainer


def arbitrary_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It differs between responses, so that every update has a gradient."""
    return [crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]


def train(settings: dict[str, Any]) -> None:
    """Build the trainer as TRL's own GRPO script does, mark it, and run it."""
    gc.disable()  # collecting among the libraries' lasting objects is a quarter of a rehearsal's time
    import pyarrow.parquet as pq
    from datasets import Dataset
    from transformers import set_seed
    from trl import GRPOConfig, GRPOTrainer, ModelConfig, get_peft_config

    gc.freeze()
    gc.enable()
    # datasets 5.2 would make a fingerprint by pickling pyarrow 27's own types, which can fail.
    prompts = Dataset(pq.read_table(settings.pop("dataset_name"), columns=["prompt"]), fingerprint="prompts")
    of_model = {item.name for item in fields(ModelConfig)} - {item.name for item in fields(GRPOConfig)}
    model = ModelConfig(**{name: value for name, value in settings.items() if name in of_model})
    config = GRPOConfig(**{name: value for name, value in settings.items() if name not in of_model})
    loading = {"dtype": model.dtype, "attn_implementation": model.attn_implementation}
    config.model_init_kwargs = loading | (config.model_init_kwargs or {})
    set_seed(config.seed)
    one_batch = prompts.select(range(max(1, config.generation_batch_size // config.num_generations)))
    trainer = GRPOTrainer(
        model=_policy(model, config),
        reward_funcs=arbitrary_reward,
        args=config,
        train_dataset=prompts,
        eval_dataset=None if config.eval_strategy == "no" else one_batch,
        peft_config=get_peft_config(model),
    )
    mark_trainer(trainer)
    trainer.train()


def _policy(model: Any, config: Any) -> Any:
    """The model's name, or for a folder without weights, a model with random ones."""
    folder = Path(model.model_name_or_path)
    if not folder.is_dir() or any(folder.glob("*.safetensors")) or any(folder.glob("*.bin")):
        return model.model_name_or_path
    from transformers import AutoTokenizer

    with config.device:  # seconds on a GPU, where the host takes minutes
        policy = random_model(folder, **config.model_init_kwargs)
    if model.use_peft or not config.beta:
        config.model_init_kwargs = None
        return policy
    # TRL loads a separate reference model by the policy's path.
    saved = Path(config.output_dir) / "model"
    policy.save_pretrained(saved)
    AutoTokenizer.from_pretrained(folder).save_pretrained(saved)
    return str(saved)


if __name__ == "__main__":
    train(json.loads(sys.argv[1]))
