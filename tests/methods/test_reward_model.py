"""What `reward-model` saves gives the scores that it was trained to give, whoever loads it."""

import pytest
import torch
from harness import CHATS, PAIRS, save_model_that_ends
from jobs import PROMPTS, read_rows, training_rows
from tiny import END, save_tiny_model, tiny_config, tiny_tokenizer
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import burnish
from burnish.rewards import Rewards, Sample
from burnish.runlog.state import TrainerState


def save_encoder(folder):
    """RoBERTa reads fewer tokens than it has positions."""
    torch.manual_seed(0)
    AutoModel.from_config(tiny_config("roberta", max_position_embeddings=42)).save_pretrained(folder)
    tokenizer = tiny_tokenizer(None)
    tokenizer.model_max_length = 40
    tokenizer.save_pretrained(folder)
    return folder


MODELS = {
    "decoder": save_tiny_model,
    "pad is end": lambda folder: save_model_that_ends(folder, pad_token_id=END),
    "encoder": save_encoder,
}


@pytest.mark.parametrize(
    ("base", "settings"),
    [
        ("decoder", {}),
        ("decoder", {"lora_rank": 2}),
        ("pad is end", {}),
        ("pad is end", {"raw_prompts": True}),
        ("encoder", {}),
        ("encoder", {"lora_rank": 2}),
    ],
)
def test_it_loads_as_a_classifier_and_as_a_reward(base, settings, tmp_path):
    model = MODELS[base](tmp_path / "base")
    settings = {"data": PAIRS, "eval": PAIRS, "steps": 2, "lr": 3e-3, **settings}
    run = burnish.train(burnish.RewardModel(model=model, out=tmp_path / "run", **settings))
    samples = read_rows(run.folder / "samples.jsonl")[-2 * len(PAIRS) :]
    trained = pytest.approx([each["reward"] for each in samples], abs=1e-4)
    exchanges = [(row["prompt"], row[side]) for row in PAIRS for side in ("chosen", "rejected")]
    assert len({each["reward"] for each in samples}) == len(exchanges)

    classifier = AutoModelForSequenceClassification.from_pretrained(run.final)
    tokenizer = AutoTokenizer.from_pretrained(run.final)
    texts = [prompt + reply for prompt, reply in exchanges]
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in exchanges]
        texts = tokenizer.apply_chat_template(chats, tokenize=False)
    with torch.no_grad():
        assert (
            classifier(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0].tolist() == trained
        )

    rewards = Rewards([f"model:{run.final}"], None)
    rewards.start("cpu")
    try:
        scores = rewards.score([Sample({"prompt": a}, b, []) for a, b in exchanges], TrainerState())
    finally:
        rewards.close()
    assert scores.total == trained


def test_rows_are_cut_to_what_an_encoder_reads(tmp_path):
    rows = [{"prompt": "Hi", "chosen": "a" * 60, "rejected": "b"}]
    run = burnish.train(
        burnish.RewardModel(model=save_encoder(tmp_path / "base"), data=rows, out=tmp_path / "run")
    )
    assert (run.history[0]["frac_rows_truncated"], run.history[0]["num_tokens"]) == (1, 40 + 3)


def test_a_trained_head_with_two_outputs_is_not_replaced(tmp_path):
    model = save_tiny_model(tmp_path / "base", auto_class=AutoModelForSequenceClassification, num_labels=2)
    with pytest.raises(burnish.InputError, match="trained head with 2 outputs"):
        burnish.train(burnish.RewardModel(model=model, data=PAIRS, out=tmp_path / "run"))


def test_raw_prompts_are_refused_for_messages(tiny_model, tmp_path):
    rows = [PAIRS[0] | {"prompt": [{"role": "user", "content": "Hi"}]}]
    with pytest.raises(burnish.InputError, match=r"row 1 holds messages.*Drop --raw-prompts"):
        burnish.train(burnish.RewardModel(model=tiny_model, data=rows, raw_prompts=True, out=tmp_path))


@pytest.mark.parametrize("lora_rank", [None, 2], ids=["full", "lora"])
def test_sft_feeds_the_reward_model_and_both_feed_ppo(tiny_model, tmp_path, lora_rank):
    common = {"steps": 2, "lr": 3e-3, "lora_rank": lora_rank}
    tuned = burnish.train(burnish.SFT(model=tiny_model, data=CHATS, out=tmp_path / "sft", **common)).final
    judge = burnish.train(burnish.RewardModel(model=tuned, data=PAIRS, out=tmp_path / "rm", **common)).final
    online = {"data": PROMPTS, "reward": f"model:{judge}", "critic": judge, "max_new_tokens": 4}
    first, second = training_rows(
        burnish.train(burnish.PPO(model=tuned, out=tmp_path / "ppo", **online, **common))
    )
    assert first["objective/kl"] == 0 != second["objective/kl"]
    assert first["reward_std"] > 0 and first["reward_failures"] == 0
