"""Vision towers from a `vision_config`, counted as transformers builds them.

The largest inputs are those of each family's published processor, which `config.json` does not hold.
"""

from collections.abc import Callable
from dataclasses import replace

from vrambench.spec.tower import Tower

Size = Callable[[str, int], int]  # a key's value, or the default that follows it

_QWEN_IMAGE_TOKENS = 16384


def _layer(hidden: int, inner: int, *, gated: bool, biases: bool, norm_vectors: int) -> int:
    matrices = 4 * hidden * hidden + (2 + gated) * hidden * inner
    return matrices + biases * (5 * hidden + (1 + gated) * inner) + 2 * norm_vectors * hidden


def _merger(inputs: int, outputs: int) -> int:
    return (inputs + 1) * (inputs + outputs)


def _qwen(size: Size, out: int, layers: int, hidden: int, inner: int, patch: int, *, gated: bool) -> Tower:
    """Qwen2.5-VL's gated layers have RMS norms, and the others layer norms."""
    merged, norms = size("spatial_merge_size", 2) ** 2, 1 if gated else 2
    elements = 3 * size("temporal_patch_size", 2) * patch**2
    return Tower(
        layers=layers,
        hidden_size=hidden,
        intermediate_size=inner,
        gated_mlp=gated,
        layer_parameters=_layer(hidden, inner, gated=gated, biases=True, norm_vectors=norms),
        outer_parameters=(elements + norms) * hidden + _merger(merged * hidden, out),
        patch_elements=elements,
        patches_per_token=merged,
        output_size=out,
        image_tokens=_QWEN_IMAGE_TOKENS,
        token_pixels=merged * patch**2,
        video_tokens=_QWEN_IMAGE_TOKENS,
        long_videos=True,
    )


def _qwen2(size: Size, out: int, taps: int) -> Tower:
    hidden = size("embed_dim", 1280)
    inner = hidden * size("mlp_ratio", 4)
    return _qwen(size, out, size("depth", 32), hidden, inner, size("patch_size", 14), gated=False)


def _qwen2_5(size: Size, out: int, taps: int) -> Tower:
    widths = size("hidden_size", 1280), size("intermediate_size", 3420)
    return _qwen(size, out, size("depth", 32), *widths, size("patch_size", 14), gated=True)


def _qwen3(size: Size, out: int, taps: int) -> Tower:
    """DeepStack gives each of `taps` layers a merger of its own."""
    hidden, inner = size("hidden_size", 1152), size("intermediate_size", 4304)
    tower = _qwen(size, out, size("depth", 27), hidden, inner, size("patch_size", 16), gated=False)
    merged = tower.patches_per_token * hidden
    more = (size("num_position_embeddings", 2304) + 1) * hidden + taps * (_merger(merged, out) + 2 * merged)
    return replace(
        tower,
        outer_parameters=tower.outer_parameters + more,
        output_size=out * (1 + taps),
        video_tokens=12288,
        long_videos=False,
    )


def _glm(size: Size, out: int, taps: int) -> Tower:
    """Its layers' MLPs are as wide as the decoder; `intermediate_size` is the merger's."""
    hidden, patch = size("hidden_size", 1536), size("patch_size", 14)
    tower = _qwen(size, out, size("depth", 24), hidden, out, patch, gated=True)
    embeddings = (tower.patch_elements + (size("image_size", 336) // patch) ** 2 + 3) * hidden
    merger = out * (tower.patches_per_token * hidden + out + 3 * size("intermediate_size", 13696) + 3)
    return replace(
        tower,
        layer_parameters=_layer(hidden, out, gated=True, biases=False, norm_vectors=1),
        outer_parameters=embeddings + merger,
        image_tokens=6144,
        video_tokens=30000,
        long_videos=False,
    )


def _siglip(size: Size, out: int, taps: int) -> Tower:
    """Gemma 3 scales every image to one size, and pools it to 256 tokens."""
    hidden, inner, patch = size("hidden_size", 1152), size("intermediate_size", 4304), size("patch_size", 14)
    patches, tokens = (size("image_size", 896) // patch) ** 2, 256
    layer = _layer(hidden, inner, gated=False, biases=True, norm_vectors=2)
    outer = (3 * patch**2 + patches + out + 4) * hidden
    shape = size("num_hidden_layers", 27), hidden, inner, False
    return Tower(*shape, layer, outer, 3 * patch**2, max(1, patches // tokens), out, tokens)


def _gemma4(size: Size, out: int, taps: int) -> Tower:
    """Images keep their shape within a budget of tokens. A video is 32 frames, of 78 tokens each in vLLM."""
    hidden, inner, head = size("hidden_size", 768), size("intermediate_size", 3072), size("head_dim", 64)
    heads = size("num_attention_heads", 12) + size("num_key_value_heads", 12)
    layer = (2 * heads * head + 3 * inner + 4) * hidden + 2 * head
    elements = 3 * size("patch_size", 16) ** 2
    outer = (elements + 2 * size("position_embedding_size", 10240) + out) * hidden
    shape = size("num_hidden_layers", 16), hidden, inner, True
    pooled, tokens = size("pooling_kernel_size", 3) ** 2, size("default_output_length", 280)
    return Tower(*shape, layer, outer, elements, pooled, out, tokens, video_tokens=32 * 78)


def _pixtral(size: Size, out: int, taps: int) -> Tower:
    hidden, inner, patch = size("hidden_size", 1024), size("intermediate_size", 4096), size("patch_size", 14)
    layer = _layer(hidden, inner, gated=True, biases=False, norm_vectors=1)
    outer = (3 * patch**2 + 2 + 4 * hidden + out) * hidden + out * out
    tokens = max(1, (size("image_size", 1540) // patch) ** 2 // 4)
    shape = size("num_hidden_layers", 24), hidden, inner, True
    return Tower(*shape, layer, outer, 3 * patch**2, 4, out, tokens, square_mask=True)


def _moonvit(size: Size, out: int, taps: int) -> Tower:
    """Kimi-K2.5 spells the same keys with a prefix."""
    hidden, inner, layers = (
        size(f"vt_{key}", size(key, usual))
        for key, usual in (("hidden_size", 1152), ("intermediate_size", 4304), ("num_hidden_layers", 27))
    )
    elements = 3 * size("patch_size", 14) ** 2
    positions = size("init_pos_emb_height", 64) * size("init_pos_emb_width", 64)
    layer = _layer(hidden, inner, gated=False, biases=True, norm_vectors=2)
    outer = (elements + positions + 5) * hidden + _merger(4 * hidden, out)
    return Tower(layers, hidden, inner, False, layer, outer, elements, 4, out, 4096)


# By the whole model's `model_type`, since that decides the projection and how images are cut.
TOWERS: dict[str, Callable[[Size, int, int], Tower]] = {
    "qwen2_vl": _qwen2,
    "qwen2_5_vl": _qwen2_5,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _qwen3),
    **dict.fromkeys(("glm4v", "glm4v_moe"), _glm),
    "gemma3": _siglip,
    "gemma4": _gemma4,
    "mistral3": _pixtral,
    **dict.fromkeys(("kimi_vl", "kimi_k25"), _moonvit),
}
