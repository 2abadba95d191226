"""Tiny random checkpoints of current families, each in its published class, and whole runs on them.

Plain transformers and peft are the judges of a run's gradient, its export and its adapter.
"""

import json
import tomllib
from pathlib import Path

import peft
import torch
import transformers
from harness import CHATS, PAIRS, REWARDS, given_rewards, gradient_of, set_weights, token_logps, train
from safetensors import safe_open
from tiny import VOCABULARY_SIZE, tiny_config, tiny_tokenizer
from torch.nn.utils.rnn import pad_sequence

import burnish
from burnish.cli import main

HEAD = {"head_dim": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1}
DELTA = HEAD | {"layer_types": ["linear_attention", "full_attention"]}
DELTA |= {f"linear_{side}_head_dim": 8 for side in ("key", "value")}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
LATENT = ROUTED | {"num_key_value_heads": 4, "topk_group": 1, "first_k_dense_replace": 1, "v_head_dim": 8}
LATENT |= {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
SLIDING = HEAD | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIGLIP = TOWER | {"image_size": 16, "patch_size": 8}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}


def sections(*sizes, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sizes} | more}


HYBRID = {
    "qwen3_5_text": DELTA | sections(2, 1, 1, partial_rotary_factor=0.5),
    "qwen3_next": DELTA | EXPERTS | {"shared_expert_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "num_local_experts": 4}
    | {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8, "shared_intermediate_size": 16},
    "nemotron_h": HEAD
    | ROUTED
    | {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "moe_shared_expert_intermediate_size": 16}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 8},
}
TEXT = HYBRID | {
    "llama": {},
    "qwen3_moe": HEAD | EXPERTS | {"router_aux_loss_coef": 0.5},
    "gpt_oss": SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32},
    "deepseek_v3": LATENT,
    "glm_moe_dsa": LATENT | {"index_topk": 8, "index_head_dim": 16, "index_n_heads": 2},
}
# The text model's type and settings, and the vision tower's.
MULTIMODAL = {
    "qwen3_5": ("qwen3_5_text", HYBRID["qwen3_5_text"], QWEN_TOWER),
    "qwen3_vl": ("qwen3_vl_text", HEAD | sections(4, 2, 2), QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "gemma3": ("gemma3_text", SLIDING, SIGLIP),
    "gemma4": (
        "gemma4_text",
        SLIDING
        | {"global_head_dim": 32, "hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 300},
        TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    ),
    "mistral3": ("mistral", HEAD, SIGLIP | {"head_dim": 8}),
    "llama4": (
        "llama4_text",
        HEAD | {"num_local_experts": 4, "intermediate_size_mlp": 48, "attention_chunk_size": 8},
        SIGLIP
        | {"intermediate_size": 64}
        | {f"{each}_dim": 16 for each in ("vision_output", "projector_input", "projector_output")},
    ),
}
PROCESSOR = {"preprocessor_config.json": '{"do_resize": false}', "processor_config.json": '{"patch_size": 8}'}
PROCESSOR["chat_template.json"] = '{"chat_template": "<image>"}'


def build(name, **changes):
    torch.manual_seed(0)
    changes |= {"vocab_size": VOCABULARY_SIZE + 1}  # Qwen's tokenizers add an end of text.
    if name in TEXT:
        return transformers.AutoModelForCausalLM.from_config(tiny_config(name, **TEXT[name] | changes)).eval()
    kind, text, tower = MULTIMODAL[name]
    text = tiny_config(kind, **text | changes)
    config = transformers.AutoConfig.for_model(name, text_config=text, vision_config=tower)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def publish(module, folder):
    module.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    for name, text in PROCESSOR.items() if module.config.sub_configs else ():
        Path(folder, name).write_text(text)
    return str(folder)


def published(folder):
    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    module, report = getattr(transformers, name).from_pretrained(folder, **options)
    assert not report["missing_keys"]
    return module


def tensors_in(folder):
    files = [safe_open(path, "pt") for path in Path(folder).glob("model*.safetensors")]
    return {key: file.get_tensor(key) for file in files for key in file.keys()}  # noqa: SIM118


METHODS = {
    "grpo": (burnish.GRPO, lambda: given_rewards(REWARDS) | {"max_new_tokens": 6, "reward_workers": 0}),
    "dpo": (burnish.DPO, lambda: {"data": PAIRS, "batch_size": 3, "beta": 0.1}),
    "sft": (burnish.SFT, lambda: {"data": CHATS, "batch_size": 3}),
}


def naive_loss(method, module, start, sequences):
    logps = [token_logps(module, each) for each in sequences]
    tokens = sum(map(len, logps))
    if method == "sft":
        return -torch.cat(logps).sum() / tokens
    if method == "grpo":
        rewards = torch.tensor(REWARDS)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
        return (
            -sum(advantages[s.row, s.number] * each.sum() for s, each in zip(sequences, logps, strict=True))
            / tokens
        )
    with torch.no_grad():
        reference = torch.stack([token_logps(start, each).sum() for each in sequences])
    chosen, rejected = (torch.stack([each.sum() for each in logps]) - reference).view(-1, 2).T
    return -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()


def router_loss(module, sequences):
    """As TRL takes it: transformers' own, on one padded batch."""
    rows = [torch.tensor(each.prompt + each.ids) for each in sequences]
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    return module(
        pad_sequence(rows, batch_first=True), attention_mask=mask, output_router_logits=True
    ).aux_loss


def assert_trains_as_plain(model, folder, method, **settings):
    """Two steps, so that an adapter's first matrices have a gradient too. Returns the second's log."""
    kind, given = METHODS[method]
    run, export = Path(folder, "run"), Path(folder, "export")
    trace = train(kind, model=model, out=str(run), steps=2, lr=3e-3, halt=False, **given() | settings)
    update, log = trace.updates[-1], trace.steps[-1].log

    judge = published(model)
    if settings.get("lora_rank"):
        judge = peft.PeftModel.from_pretrained(judge, run / "final", is_trainable=True).eval()
    weights = {name: each.detach().clone() for name, each in judge.named_parameters()}
    loss = naive_loss(
        method, set_weights(judge, weights | update.weights), published(model), update.sequences
    )
    if coef := tomllib.loads((run / "config.toml").read_text())["router_coef"]:
        loss = loss + coef * (balance := router_loss(judge, update.sequences))
        assert abs(log["aux_loss"] - balance.item()) < 1e-4
    loss.backward()
    expected = gradient_of(
        (name, each)
        for name, each in judge.named_parameters()
        if name in update.gradient or (each.grad is not None and each.grad.any())
    )
    scale = max(float(each.abs().max()) for each in expected.values())
    torch.testing.assert_close(update.gradient, expected, atol=2e-3 * scale, rtol=0)

    assert main(["export", str(run), "--out", str(export), "--checkpoint", "last"]) == 0
    ids = torch.arange(3, VOCABULARY_SIZE, 11)[None]
    with torch.no_grad():
        trained = set_weights(judge, weights | trace.final_weights)(ids).logits
        assert (trained - published(model)(ids).logits).abs().max() > 1e-2
        if settings.get("lora_rank"):
            torch.testing.assert_close(set_weights(judge, weights)(ids).logits, trained, atol=0, rtol=0)
        torch.testing.assert_close(published(export)(ids).logits, trained, atol=1e-3, rtol=0)
    assert type(published(export)) is type(published(model))
    assert tensors_in(export).keys() == tensors_in(model).keys()
    assert {path.name for path in Path(model).glob("*processor*")} <= {path.name for path in export.iterdir()}
    return log
