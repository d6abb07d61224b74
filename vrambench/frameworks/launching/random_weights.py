"""A model with random weights, from a folder that has only its configuration."""

import sys
from pathlib import Path
from typing import Any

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
