"""Tiny random models of many architectures, and stock transformers as the judge of their log-probs."""

import torch
from tiny import VOCABULARY_SIZE, tiny_config
from transformers import AutoModelForCausalLM

from burnish.groups import Completion, Group

WINDOW = {"sliding_window": 4}
ALTERNATING = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}

FAST = {
    "llama": {},
    "qwen2": {**ALTERNATING, "use_sliding_window": True},
    "qwen3": {"head_dim": 16},
    "mistral": WINDOW,
    "gemma2": {**WINDOW, "head_dim": 8, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": {**ALTERNATING, "head_dim": 8},
    "phi3": WINDOW,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.2},
    "cohere": {"logit_scale": 0.5},
    "qwen2_moe": {
        **ALTERNATING,
        **EXPERTS,
        "use_sliding_window": True,
        "shared_expert_intermediate_size": 16,
    },
    "gpt_oss": {**ALTERNATING, "head_dim": 8, "num_local_experts": 3, "num_experts_per_tok": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
PADDED = {
    "mamba": {"state_size": 4},
    "bloom": {},
    "roberta": {"is_decoder": True},
}


def build(model_type, seed=0, **overrides):
    torch.manual_seed(seed)
    config = tiny_config(model_type, **{**{**FAST, **PADDED}[model_type], **overrides})
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def random_groups(seed=0, groups=3, completions=3, longest=12):
    """Groups whose prompts share a prefix. One completion in each has tokens that are only context."""
    generator = torch.Generator().manual_seed(seed)

    def ids(shortest=1):
        length = int(torch.randint(shortest, longest, (), generator=generator))
        return torch.randint(3, VOCABULARY_SIZE, (length,), generator=generator).tolist()

    system = ids()
    made = [Group(system + ids(), [Completion(ids(2)) for _ in range(completions)]) for _ in range(groups)]
    for group in made:
        first = group.completions[0]
        first.trainable = [place % 2 == 1 for place in range(len(first.ids))]
    return made


def stock_logits(module, prompt, completion):
    """The logits behind each trainable token, from one unpadded sequence through the stock model."""
    logits = module(torch.tensor([prompt + completion.ids]), use_cache=False).logits[0].float()
    return logits[len(prompt) - 1 : -1][completion.scored]


def stock_logps(module, prompt, completion, temperature=1.0):
    targets = torch.tensor(completion.ids)[completion.scored]
    logps = (stock_logits(module, prompt, completion) / temperature).log_softmax(-1)
    return logps.gather(1, targets[:, None])[:, 0]


def gradients(module):
    return {name: p.grad.clone() for name, p in module.named_parameters() if p.grad is not None}


def assert_same_gradients(actual, expected, tolerance=1e-4):
    scale = max(float(grad.abs().max()) for grad in expected.values())
    assert scale > 0
    torch.testing.assert_close(actual, expected, atol=tolerance * scale, rtol=0)
