"""An adapter from another trainer loads whole, in every role, or is refused."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from harness import PAIRS, stock_model, train
from jobs import PROMPTS, grpo
from peers import IDS, ROWS, assert_same_logits, exported, logits_of, losses, moved_adapter, reply_loss, save
from safetensors.torch import load_file, save_file
from tiny import END, VOCABULARY_SIZE, save_tiny_model, tiny_config, tiny_tokenizer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import burnish
from burnish.config.target import Sampled
from burnish.groups import Batch, Completion, Group
from burnish.inference.loading import loaded, runtime_for
from burnish.model import adapters, hub
from burnish.rewards.models import RewardModel
from burnish.runtime.models import Models

TIED, BIASED = {"tie_word_embeddings": True}, {"attention_bias": True}
ENDS, MORE = ["embed_tokens", "lm_head"], VOCABULARY_SIZE + 2
NEW = [VOCABULARY_SIZE, VOCABULARY_SIZE + 1]
# The base's config, the adapter's, and the rows that the trainer gave the embeddings and saved.
KINDS = {
    "tied head": (TIED, {"target_modules": ["q_proj", "lm_head"]}, None),
    "tied embeddings": (TIED, {"target_modules": ["embed_tokens"]}, None),
    "tied copy of the embeddings": (TIED, {"modules_to_save": ["embed_tokens"]}, None),
    "copies kept tied": (TIED, {"modules_to_save": ENDS, "ensure_weight_tying": True}, None),
    "adapters kept tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, None),
    "carried head": ({}, {"target_modules": ["q_proj", *ENDS]}, VOCABULARY_SIZE),
    "added tokens, frozen": ({}, {}, MORE),
    "added tokens, tied head": (TIED, {"target_modules": ["lm_head"]}, MORE),
    "added tokens, copies": ({}, {"modules_to_save": ENDS}, MORE),
    "added tokens, trainable": (TIED, {"trainable_token_indices": NEW}, MORE),
    "padding cut off": ({"vocab_size": MORE + 8}, {}, MORE),
    "trainable tokens": ({}, {"trainable_token_indices": {"embed_tokens": [5, 9], "lm_head": [END]}}, None),
    "all biases": (BIASED, {"bias": "all", "modules_to_save": ["norm"]}, None),
    "own biases": (BIASED, {"bias": "lora_only", "lora_bias": True}, None),
    "pissa": ({}, {"init_lora_weights": "pissa"}, None),
    "olora": ({}, {"init_lora_weights": "olora"}, None),
    "dora": (TIED, {"use_dora": True, "target_modules": ["q_proj", "lm_head"]}, None),
    "rslora": ({}, {"use_rslora": True, "rank_pattern": {"layers.1.self_attn.q_proj": 2}}, None),
}


@pytest.fixture(scope="module", params=KINDS)
def foreign(request, tmp_path_factory):
    """An adapter's folder, and the model as it was when it was saved."""
    sizes, options, rows = KINDS[request.param]
    folder, tokenizer = tmp_path_factory.mktemp("foreign"), tiny_tokenizer()
    module = stock_model(save_tiny_model(folder / "base", **sizes))
    if rows:
        tokenizer.add_tokens(["<plan>", "</plan>"][: rows - VOCABULARY_SIZE])
        module.resize_token_embeddings(rows, mean_resizing=False)
        module.lm_head.weight.data[END] *= -2
    wrapped = moved_adapter(module, **options)
    return save(wrapped, folder / "adapter", tokenizer, save_embedding_layers=bool(rows)), wrapped


def test_it_trains_on_as_it_was_and_is_saved_and_exported_whole(foreign, tmp_path, capsys):
    folder, peer = foreign
    run = burnish.train(burnish.SFT(model=folder, data=ROWS, lr=1e-12, out=tmp_path / "run"))
    assert "padded" not in capsys.readouterr().err
    assert losses(run) == pytest.approx([reply_loss(peer).item()], abs=1e-4)
    assert_same_logits(exported(run, tmp_path / "export"), peer)
    base = stock_model(Path(folder).with_name("base"))
    base.resize_token_embeddings(peer.config.vocab_size, mean_resizing=False)
    assert_same_logits(peft.PeftModel.from_pretrained(base, run.final), peer)


def test_it_has_pefts_gradients(foreign):
    folder, peer = foreign
    (update,) = train(burnish.SFT, model=folder, data=ROWS).updates
    trained = {name: each for name, each in peer.named_parameters() if each.requires_grad}
    expected = dict(zip(trained, torch.autograd.grad(reply_loss(peer), [*trained.values()]), strict=True))
    torch.testing.assert_close(update.gradient, expected, atol=1e-4, rtol=1e-3)


def test_the_reference_stays_at_the_adapter_also_after_resuming(foreign, tmp_path):
    folder, peer = foreign
    run = grpo(folder, tmp_path, kl_coef=0.1)
    first, second = (row for row in run.history if "kl" in row)
    assert first["kl"] == pytest.approx(0, abs=1e-7) and second["kl"] > 1e-6
    assert second["sampling/sampling_logp_difference/max"] < 1e-4

    settings = burnish.SFT(model=folder, data=ROWS, out="", lora_rank=4, lr=1, device="cpu", dtype="float32")
    models = Models(settings, tmp_path / "checkpoint-2")
    policy, reference = models.policy(), models.reference()
    batch = Batch([Group(IDS[0, :1].tolist(), [Completion(IDS[0, 1:].tolist())])], torch.device("cpu"))
    expected = logits_of(peer)[0, :-1].log_softmax(-1).gather(1, IDS[0, 1:, None])[:, 0]
    torch.testing.assert_close(reference.logps(batch), expected, atol=2e-4, rtol=0)
    assert not torch.allclose(policy.logps(batch), expected, atol=1e-3)


def test_it_merges_into_a_policy_and_into_a_critic(foreign):
    folder, peer = foreign
    (step,) = train(burnish.SFT, model=folder, data=ROWS, lora_rank=0).steps
    assert step.log["loss"] == pytest.approx(reply_loss(peer).item(), abs=1e-4)
    critic = adapters.load_merged(AutoModelForSequenceClassification, folder, new_head=True, num_labels=1)
    with torch.no_grad():
        torch.testing.assert_close(critic.model(IDS)[0], peer.model.model(IDS)[0], atol=1e-4, rtol=0)
    assert critic.score.out_features == 1


def test_an_adapter_made_beside_a_vision_tower_loads_on_that_class(tmp_path):
    torch.manual_seed(0)
    text = tiny_config("qwen3_5_text", head_dim=16, num_hidden_layers=1, layer_types=["full_attention"])
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    kind = transformers.Qwen3_5ForConditionalGeneration
    base = save(kind(transformers.Qwen3_5Config(text_config=text, vision_config=vision)), tmp_path / "base")
    peer = moved_adapter(kind.from_pretrained(base), target_modules=r"model\.(lang.*q_proj|visual.*qkv)")
    folder = save(peer, tmp_path / "adapter")
    for rank in (None, 0):
        out = tmp_path / f"run-{rank}"
        burnish.train(burnish.SFT(model=folder, data=ROWS, lr=1e-12, lora_rank=rank, out=out))
        run = burnish.resume(burnish.Run(out), steps=2)
        assert losses(run) == pytest.approx([reply_loss(peer).item()] * 2, abs=1e-4)
        assert_same_logits(exported(run, tmp_path / f"export-{rank}"), peer)
    again = peft.PeftModel.from_pretrained(kind.from_pretrained(base), tmp_path / "run-None/final")
    assert_same_logits(again, peer)
    run = grpo(folder, tmp_path / "online", kl_coef=0.1)
    assert run.history[-1]["sampling/sampling_logp_difference/max"] < 1e-4


def test_a_classifiers_adapter_scores_with_its_own_head(tiny_model, tmp_path):
    module = AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1)
    peer = moved_adapter(module, task_type="SEQ_CLS")
    folder = save(peer, tmp_path / "adapter", tiny_tokenizer(chat_template=None))
    reward = RewardModel(folder, trust_remote_code=False)
    reward.start("cpu", "float32")
    expected = peer(**tiny_tokenizer()("Hi there", return_tensors="pt")).logits.item()
    assert reward(["Hi"], [" there"], [False]) == pytest.approx([expected], abs=1e-4)

    run = burnish.train(burnish.RewardModel(model=folder, data=PAIRS, lr=1e-12, out=tmp_path / "run"))
    assert_same_logits(AutoModelForSequenceClassification.from_pretrained(run.final), peer)
    with pytest.raises(burnish.InputError, match="is a classifier's adapter"):
        train(burnish.SFT, model=folder, data=[{"text": "Hi"}])


def edit_config(folder, **changes):
    path = Path(folder, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


ROLES = {
    "policy": lambda adapter, _: train(burnish.SFT, model=adapter, data=ROWS),
    "merged": lambda adapter, _: train(burnish.SFT, model=adapter, data=ROWS, lora_rank=0),
    "teacher": lambda adapter, base: train(
        burnish.Distill, model=base, teacher=adapter, data=PROMPTS, max_new_tokens=2
    ),
}


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_modules": ["q_proj"]}, "no place for its model.layers.0.self_attn.v_proj.lora_A"),
        ({"target_modules": ["q_proj", "v_proj", "o_proj"]}, "lacks model.layers.0.self_attn.o_proj.lora_A"),
        ({"modules_to_save": ["lm_head"]}, "lacks lm_head"),
        ({"r": 2}, r"lora_A.weight has the shape \[4, 32\], and the model needs \[2, 32\]"),
        ({"init_lora_weights": "pissa_niter_2"}, "cannot be repeated"),
        ({"alora_invocation_tokens": [5]}, "activated LoRA"),
        ({"layer_replication": [[0, 1], [0, 1]]}, "repeats layers"),
        ({"base_model_name_or_path": "/no/such/base"}, "as its base, which is gone"),
    ],
    ids=["spare", "missing", "missing copy", "rank", "random init", "activated", "repeated", "no base"],
)
def test_one_that_cannot_load_whole_is_refused(changes, message, role, tiny_model, tmp_path):
    folder = save(moved_adapter(stock_model(tiny_model), target_modules=["q_proj", "v_proj"]), tmp_path)
    edit_config(folder, **changes)
    with pytest.raises(burnish.InputError, match=message):
        ROLES[role](folder, tiny_model)


def test_added_tokens_need_rows_in_both_layers(tiny_model, tmp_path):
    module = stock_model(tiny_model)
    module.resize_token_embeddings(MORE, mean_resizing=False)
    folder = save(moved_adapter(module, modules_to_save=["lm_head"]), tmp_path, save_embedding_layers=False)
    with pytest.raises(burnish.InputError, match=r"lacks the new rows of model\.embed_tokens"):
        train(burnish.SFT, model=folder, data=ROWS)


def test_a_head_that_was_untied_for_training_stays_apart(tmp_path):
    base = save_tiny_model(tmp_path / "base", **TIED)
    module = stock_model(base)
    module.lm_head.weight = torch.nn.Parameter(-module.lm_head.weight.detach())
    peer = moved_adapter(module)
    folder = save(peer, tmp_path / "adapter", save_embedding_layers=True)
    assert_same_logits(adapters.load_merged(AutoModelForCausalLM, folder), peer)


def test_a_stray_tensor_is_refused(tiny_model, tmp_path):
    folder = save(moved_adapter(stock_model(tiny_model)), tmp_path)
    path = tmp_path / "adapter_model.safetensors"
    tensors = {key: each.clone() for key, each in load_file(path).items()}
    save_file(tensors | {"v_head.weight": torch.ones(1, 32)}, path)
    with pytest.raises(burnish.InputError, match=r"no place for its v_head\.weight"):
        adapters.load_merged(AutoModelForCausalLM, folder)


def test_a_moved_base_is_named_by_new_checkpoints_and_can_be_given_for_old_ones(tiny_model, tmp_path):
    old, new = shutil.copytree(tiny_model, tmp_path / "old"), tmp_path / "new"
    settings = {"data": ROWS, "lora_rank": 2, "lr": 1e-2, "steps": 1}
    run = burnish.train(burnish.SFT(model=old, out=tmp_path / "run", **settings))
    first = str(shutil.copytree(run.final, tmp_path / "first"))
    old.rename(new)
    config = run.folder / "config.toml"
    config.write_text(config.read_text().replace(str(old), str(new)))
    run = burnish.resume(run, steps=2)
    assert peft.PeftConfig.from_pretrained(run.final).base_model_name_or_path == str(new)

    with hub.trained_from(first, str(new)):
        with loaded(runtime := runtime_for(Sampled(model=first))):
            runtime.model.backbone.use_attention()
            sampled = runtime.model.module
        merged = adapters.load_merged(AutoModelForCausalLM, first)
    for each in (sampled, merged):
        assert_same_logits(each, peft.PeftModel.from_pretrained(stock_model(new), first))
    with pytest.raises(burnish.InputError, match="which is gone"):
        hub.load_config(first)
