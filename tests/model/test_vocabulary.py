"""A tokenizer is compared with the model's embeddings at load."""

import pytest
from harness import train
from jobs import grpo
from peers import ROWS
from tiny import VOCABULARY_SIZE, save_tiny_model, tiny_tokenizer
from transformers import AutoModelForSequenceClassification

import burnish
from burnish.config.target import Sampled
from burnish.inference.loading import loaded, runtime_for

TOO_FEW = f"embeddings for {VOCABULARY_SIZE} tokens, but the tokenizer has {VOCABULARY_SIZE + 1}: '<new>'"


def with_a_new_token(folder, role=None, **options):
    save_tiny_model(folder, **options)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<new>"], special_tokens=True)
    if role:
        tokenizer._set_model_specific_special_tokens({role: "<new>"})
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_token_with_no_row_is_refused(rank, tmp_path):
    with pytest.raises(burnish.InputError, match=TOO_FEW):
        train(burnish.SFT, model=with_a_new_token(tmp_path), data=ROWS, lora_rank=rank)


def test_also_in_a_model_that_only_samples(tmp_path):
    settings = Sampled(model=with_a_new_token(tmp_path))
    with pytest.raises(burnish.InputError, match=TOO_FEW), loaded(runtime_for(settings)):
        pass


def test_also_in_a_reward_model(tiny_model, tmp_path):
    judge = with_a_new_token(tmp_path / "judge", auto_class=AutoModelForSequenceClassification, num_labels=1)
    with pytest.raises(burnish.InputError, match=TOO_FEW):
        grpo(tiny_model, tmp_path / "run", reward=f"model:{judge}")


def test_a_placeholder_for_images_needs_no_row(tmp_path):
    assert train(burnish.SFT, model=with_a_new_token(tmp_path, "image_token"), data=ROWS).steps
