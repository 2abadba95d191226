"""What a model's config implies. Where it can, a rule goes by a feature and not by an architecture's name."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import transformers
from transformers.modeling_layers import GradientCheckpointingLayer

NO_CONTEXT_LIMIT = 2**31
ROUTER_NAMES = ("gate", "router")
"""Of the layers that pick a token's experts."""
# Their kernels read the weight of `out_proj` and never call the layer, so peft refuses to adapt it.
MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def is_causal(config: Any) -> bool:
    known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    brings_its_own = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    # BERT and its kin load as causal models, and then see the very tokens that they predict.
    sees_ahead = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return (known or brings_its_own) and not (sees_ahead and not getattr(config, "is_decoder", False))


def context_of(config: Any) -> int:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    return positions if positions > 0 else NO_CONTEXT_LIMIT


def declared_end_ids(module: Any) -> list[int]:
    """Those of the generation config, then those of the model's."""
    declared = (
        module.generation_config.eos_token_id,
        getattr(module.config.get_text_config(), "eos_token_id", None),
    )
    lists = (ids if isinstance(ids, list | tuple) else [ids] for ids in declared if ids is not None)
    return [token for ids in lists for token in ids]


def blocks_of(module: Any) -> list[GradientCheckpointingLayer]:
    """The layers that the model stacks, in order."""
    return [each for each in module.modules() if isinstance(each, GradientCheckpointingLayer)]


def layer_configs(config: Any) -> list[Any]:
    """One for each layer. Where they differ, as Gemma 4's head sizes do, the whole config refuses to tell."""
    count = getattr(config, "num_hidden_layers", 1)
    if getattr(config, "is_heterogeneous", False):
        return [config.per_layer_config[index] for index in range(count)]
    return [config] * count


def attention_widths(config: Any, width: int) -> tuple[int, int]:
    """A token's queries, and its keys, in one layer. `width` is that of the embeddings."""
    heads = getattr(config, "num_attention_heads", None) or 1
    head_size = getattr(config, "head_dim", None) or width // heads
    return heads * head_size, (getattr(config, "num_key_value_heads", None) or heads) * head_size


def inner_width(config: Any, width: int) -> int:
    """That of the feed-forward layers which one token passes in a block, its experts together."""

    def largest(name: str) -> int:
        value = getattr(config, name, None) or 0
        return max(value) if isinstance(value, list | tuple) else value

    dense = largest("intermediate_size") or 4 * width
    if not (experts := largest("num_experts_per_tok")):
        return dense
    return experts * (largest("moe_intermediate_size") or dense) + largest("shared_expert_intermediate_size")


def logit_scale_and_cap(config: Any) -> tuple[float, float | None]:
    """Granite divides the logits, Cohere multiplies them and Gemma caps them, all outside the head."""
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    return scale, getattr(config, "final_logit_softcapping", None)


def stock_attention(config: Any) -> str:
    """The model's own attention, unless it is soft-capped: transformers' fused one leaves that out."""
    is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return "eager" if is_capped else config._attn_implementation


def layer_windows(config: Any) -> list[int | None]:
    """Each layer's sliding window. Some models tell only their mask about it, so the config is the source."""
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


@contextlib.contextmanager
def narrow_window(config: Any, size: int) -> Iterator[None]:
    """Meanwhile a sliding window, if there is one, has this size."""
    window = getattr(config, "sliding_window", None)
    if not window:
        yield
        return
    config.sliding_window = size
    try:
        yield
    finally:
        config.sliding_window = window


def obstacle_to_packing(config: Any) -> str | None:
    """What a self-check on short sequences could miss."""
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds:
        return f"it has {' and '.join(sorted(kinds))} layers"
    if getattr(config, "attn_temperature_tuning", False) or getattr(config, "attention_chunk_size", None):
        return "its attention depends on a token's place in the row"
    return None


def fixed_rope_length(config: Any) -> float:
    """The length up to which a token's rotation does not depend on the longest sequence beside it."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [math.inf]
    for each in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if each.get("rope_type") == "longrope":
            limits.append(each["original_max_position_embeddings"])
        elif each.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings)
    return min(limits)
