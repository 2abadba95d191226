"""What a model's config implies. Where it can, a rule goes by a feature and not by an architecture's name."""

import contextlib
import importlib
import math
from collections.abc import Iterator
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

NO_CONTEXT_LIMIT = 2**31
ROUTER_NAMES = ("gate", "router")
"""Of the layers that pick a token's experts."""
# Their kernels read the weight of `out_proj` and never call the layer, so peft refuses to adapt it.
MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
ATTENDING = {"full_attention", "sliding_attention", "attention", "moe", "mlp"}
"""Kinds of layer in which tokens meet through attention, or not at all."""
MIXING = {"linear_attention", "mamba", "conv", "hybrid"}
INDEXER_BUDGETS = ("index_topk", "token_budget")


def is_multimodal(config: Any) -> bool:
    """Whether this is a causal text model with towers for pictures or sound around it."""
    text = config.get_text_config()
    is_known = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    attends_across = config.is_encoder_decoder or any(
        getattr(text, name, None)
        for name in ("is_encoder_decoder", "add_cross_attention", "encoder_hidden_size")
    )
    return is_known and text is not config and not attends_across


def is_causal(config: Any) -> bool:
    known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or is_multimodal(config)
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


def text_body(module: Any) -> Any:
    """The layers below the head that text passes through, and so none of a tower."""
    kind = type(module.config.get_text_config())
    inner = [each for each in module.modules() if isinstance(each, transformers.PreTrainedModel)]
    if module.config.get_text_config() is module.config and module.base_model is not module:
        return module.base_model
    return next((each for each in reversed(inner) if type(each.config) is kind), module.base_model)


def below_the_head(module: Any) -> Any:
    """With the towers, if it has a place for them: around the text's layers, it may replace placeholders."""
    body = module.base_model
    return text_body(module) if body.get_output_embeddings() is not None else body


def tower_parameters(module: Any) -> list[nn.Parameter]:
    """Those that no text reaches, projectors included."""
    if module.config.get_text_config() is module.config:
        return []
    parts = (text_body(module), module.get_output_embeddings(), getattr(module, "score", None))
    of_text = {each for part in parts if part is not None for each in part.parameters()}
    return [each for each in module.parameters() if each not in of_text]


def mixers_of(module: nn.Module) -> list[Any]:
    """The layers that carry a state from token to token. Each kind starts with a short convolution."""
    return [
        each
        for each in module.modules()
        if hasattr(each, "layer_idx") and any(isinstance(part, nn.Conv1d) for part in each.children())
    ]


def indexers_of(module: nn.Module) -> list[Any]:
    """The layers that pick the keys of sparse attention."""
    return [each for each in module.modules() if type(each).__name__.endswith("Indexer")]


def experts_of(module: nn.Module) -> dict[nn.Module, int]:
    """The layers that hold fused experts, and how many each has."""
    return {
        module.get_submodule(key.rpartition(".")[0]): len(each) for key, each in fused_experts(module).items()
    }


def fused_experts(module: nn.Module) -> dict[str, Tensor]:
    """A mixture keeps each matrix of all its experts in one weight: [experts, rows, columns]."""
    return {
        f"{name}.{key}": weight
        for name, layer in module.named_modules()
        if "expert" in f"{name.rpartition('.')[2]} {type(layer).__name__}".lower()
        for key, weight in layer.named_parameters(recurse=False)
        if weight.ndim == 3
    }


def is_router(module: nn.Module, name: str) -> bool:
    """Whether the layer is, or is part of, a gate that stands beside experts."""
    parts = name.split(".")
    blocks = (".".join(parts[:place]) for place, part in enumerate(parts) if part in ROUTER_NAMES)
    return any(
        "expert" in f"{inner} {type(layer).__name__}".lower()
        for block in blocks
        for inner, layer in module.get_submodule(block).named_modules()
    )


def router_coef(config: Any) -> float | None:
    """The weight of the model's loss for balancing its experts. None if transformers has none for it."""
    text = config.get_text_config()
    if not (hasattr(text, "output_router_logits") and type(text).__module__.startswith("transformers.")):
        return None
    has_experts = any(getattr(text, name, None) for name in ("num_experts", "num_local_experts"))
    code = importlib.import_module(type(text).__module__.replace(".configuration_", ".modeling_"))
    has_loss = has_experts and hasattr(code, "load_balancing_loss_func")
    return float(getattr(text, "router_aux_loss_coef", None) or 0) if has_loss else None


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
def narrowed(body: Any, size: int) -> Iterator[None]:
    """Meanwhile a sliding window and sparse attention see so few keys that a short probe goes past them."""
    limits = [(body.config.get_text_config(), "sliding_window", size)]
    for indexer in indexers_of(body):
        limits += [(indexer, name, size * getattr(indexer, "compress_ratio", 1)) for name in INDEXER_BUDGETS]
    changed = [(owner, name, old, new) for owner, name, new in limits if (old := getattr(owner, name, None))]
    for owner, name, _, new in changed:
        setattr(owner, name, new)
    try:
        yield
    finally:
        for owner, name, old, _ in changed:
            setattr(owner, name, old)


def obstacle_to_packing(body: Any) -> str | None:
    """What a self-check on short sequences could miss."""
    config, body = body.config.get_text_config(), text_body(body)
    if indexers_of(body):
        return "its attention is sparse"
    known = ATTENDING | (MIXING if mixers_of(body) else set())
    if kinds := set(getattr(config, "layer_types", None) or ()) - known:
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
