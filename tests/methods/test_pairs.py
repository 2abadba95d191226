"""DPO's losses that TRL's trainer lacks, its reference, and what becomes of pairs that cannot be used."""

import math
from unittest.mock import patch

import pytest
import torch
from architectures import assert_same_gradients
from harness import (
    CHATS,
    PAIRS,
    gradient_of,
    save_model_that_ends,
    set_weights,
    stock_model,
    token_logps,
    train,
)
from jobs import PROMPTS, read_rows, training_rows, write_rows
from tiny import END

import burnish
from burnish.model.backbone import Backbone
from burnish.model.language_model import LanguageModel
from burnish.runtime.models import Models

BOTH = pytest.mark.parametrize("kind", [burnish.DPO, burnish.RewardModel])


def run(model, **settings):
    return train(burnish.DPO, **{"model": model, "data": PAIRS, "steps": 2, "lr": 1e-3} | settings)


def naive_loss(settings, chosen, rejected, reference_gap):
    """Of one pair, from each side's token log-probs."""
    if settings.loss == "orpo":
        first, second = (side.mean().exp() / (1 - side.mean().exp()) for side in (chosen, rejected))
        return -settings.beta * (first / second).log().sigmoid().log()
    if settings.loss == "simpo":
        wins = (settings.beta * (chosen.mean() - rejected.mean()) - settings.simpo_gamma).sigmoid()
    else:
        wins = (settings.beta * (chosen.sum() - rejected.sum() - reference_gap)).sigmoid()
    return -(1 - settings.label_smoothing) * wins.log() - settings.label_smoothing * (1 - wins).log()


@pytest.mark.parametrize("token_budget", [1, 999])
@pytest.mark.parametrize(
    "settings",
    [
        {"label_smoothing": 0.2},
        {"sft_coef": 0.5, "batch_size": 2, "steps": 3},
        {"loss": "simpo", "label_smoothing": 0.1, "simpo_gamma": 0.8},
        {"loss": "orpo", "beta": 0.5},
    ],
    ids=["label smoothing", "SFT term, over two epochs", "simpo", "orpo"],
)
def test_gradient_and_loss_follow_the_formula(tiny_model, settings, token_budget):
    trace = run(tiny_model, token_budget=token_budget, **settings)
    settings, policy, reference = trace.settings, stock_model(tiny_model), stock_model(tiny_model)
    reference.requires_grad_(False)
    for step in trace.steps:
        (update,), losses, chosen_logps = step.updates, [], []
        set_weights(policy, update.weights).zero_grad()
        for pair in zip(update.sequences[0::2], update.sequences[1::2], strict=True):
            chosen, rejected = (token_logps(policy, each) for each in pair)
            gap = token_logps(reference, pair[0]).sum() - token_logps(reference, pair[1]).sum()
            losses.append(naive_loss(settings, chosen, rejected, gap))
            chosen_logps.append(chosen)
        loss = torch.stack(losses).mean() - settings.sft_coef * torch.cat(chosen_logps).mean()
        loss.backward()
        assert_same_gradients(update.gradient, gradient_of(policy.named_parameters()))
        assert step.log["loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_simpo_and_orpo_load_no_reference_and_have_their_own_defaults(tiny_model):
    with patch.object(Models, "reference", side_effect=AssertionError):
        simpo, orpo = (run(tiny_model, loss=loss, steps=1).settings for loss in ("simpo", "orpo"))
    assert [(each.beta, each.sft_coef) for each in (simpo, orpo)] == [(2, 0), (0.1, 1)]


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_an_untrained_policy_ties_every_pair(tiny_model, tmp_path, lora_rank):
    settings = burnish.DPO(model=tiny_model, data=PAIRS, eval=PAIRS, lora_rank=lora_rank, out=tmp_path)
    before, log, _ = burnish.train(settings).history
    assert (before["eval_accuracy"], before["eval_accuracy_stderr"]) == (0.5, 0)
    assert (log["rewards/margins"], log["rewards/accuracies"], log["accuracy"]) == (0, 0, 0.5)
    assert log["loss"] == pytest.approx(math.log(2))


def test_the_reference_scores_a_pair_when_first_used_and_never_again(tiny_model, tmp_path):
    scored, real = [], LanguageModel.logps

    def logps(model, batch, *arguments):
        if not any(each.requires_grad for each in model.module.parameters()):
            scored.extend((group.split, group.row.index) for group in batch.groups)
        return real(model, batch, *arguments)

    settings = {"data": PAIRS, "eval": PAIRS[:2], "batch_size": 2, "steps": 1, "eval_every": 2}
    with patch.object(LanguageModel, "logps", logps):
        burnish.train(burnish.DPO(model=tiny_model, out=tmp_path, **settings))
        assert len(scored) == 2 + 2
        burnish.resume(tmp_path, steps=6)
    assert sorted(scored) == [("eval", 0), ("eval", 1), ("train", 0), ("train", 1), ("train", 2)]


def test_a_changed_row_is_not_given_the_old_rows_reference(tiny_model, tmp_path):
    data = write_rows(tmp_path / "pairs.jsonl", PAIRS)
    run = burnish.train(burnish.DPO(model=tiny_model, data=data, steps=1, lr=0, out=tmp_path / "run"))
    write_rows(tmp_path / "pairs.jsonl", [PAIRS[0] | {"chosen": "A deep shade of blue"}, *PAIRS[1:]])
    last = burnish.resume(run, steps=2, allow_changed_data=True).history[-1]
    assert [last["rewards/chosen"], last["rewards/rejected"]] == pytest.approx([0, 0], abs=1e-4)


def test_a_pairs_prompt_is_computed_once(tiny_model):
    with patch.object(Backbone, "run", autospec=True, side_effect=Backbone.run) as forward:
        trace = run(tiny_model, data=[PAIRS[0] | {"prompt": "x" * 200}], steps=1, token_budget=1)
    chosen, rejected = trace.updates[0].sequences
    assert len(forward.call_args.args[1]) <= len(chosen.prompt) + len(chosen.ids) + len(rejected.ids)


AWKWARD = [
    {"prompt": "a", "chosen": "Yes, gladly", "rejected": "No"},
    {"prompt": "b", "chosen": "Sure", "rejected": "Na"},
    {"prompt": "c", "chosen": "Fine " * 20, "rejected": "No"},
    {"prompt": "d", "chosen": "Ok", "rejected": "Never ever"},
    {"prompt": "e", "chosen": "Same", "rejected": "Same"},
    {"prompt": "f" * 60, "chosen": "Past the", "rejected": "limit"},
    {"prompt": "g", "chosen": "x" * 60 + "1", "rejected": "x" * 60 + "2"},
    {"prompt": "h", "chosen": "Something", "rejected": " "},
]


@BOTH
def test_unusable_pairs_are_reported_before_training_and_make_no_nan(kind, tiny_model, tmp_path, capsys):
    settings = {"data": AWKWARD, "eval": AWKWARD, "max_length": 50, "batch_size": 1}
    run = burnish.train(kind(model=tiny_model, out=tmp_path, **settings))
    report = " ".join(capsys.readouterr().err.partition(f"{kind.method} on ")[0].split())
    for part in (
        "1 have equal sides; 2 are lost to truncation; 1 are cut at 50 tokens",
        "picking the longer side is right for 75%; 4 in all are skipped",
        "row 5 is skipped: it has equal sides",
        "row 6 is skipped: it has nothing to score in its first 50 tokens",
        "row 7 is skipped: it has sides that differ only past 50 tokens",
        "row 8 is skipped: it has nothing in 'rejected'",
    ):
        assert part in report
    assert sum(row.get("skipped_rows", 0) for row in training_rows(run)) == 4
    assert sum("loss" in row for row in run.history) == run.history[0]["eval_skipped_rows"] == 4
    assert all(math.isfinite(value) for row in run.history for value in row.values())


@BOTH
def test_a_file_with_no_usable_pair_is_refused(kind, tiny_model, tmp_path):
    with pytest.raises(burnish.InputError, match=r"None of the 1 rows.*equal sides"):
        burnish.train(kind(model=tiny_model, data=AWKWARD[4:5], out=tmp_path))


def test_the_end_token_is_trained_when_it_is_also_the_pad_token(tmp_path):
    model = save_model_that_ends(tmp_path, pad_token_id=END)
    for kind, data in ((burnish.DPO, PAIRS), (burnish.SFT, CHATS)):
        (update,) = train(kind, model=model, data=data).updates
        assert {each.ids[each.scored[-1]] for each in update.sequences} == {END}
        assert update.gradient["lm_head.weight"][END].any()


@BOTH
def test_a_messages_column_beside_the_pair_is_only_carried(kind, tiny_model, tmp_path):
    rows = [row | {"messages": [{"role": "user", "content": "Unrelated"}]} for row in PAIRS]
    run = burnish.train(kind(model=tiny_model, data=rows, out=tmp_path))
    chosen, rejected = read_rows(run.folder / "samples.jsonl")
    sides = {each["side"]: each["completion"].strip() for each in (chosen, rejected)}
    assert {"prompt": chosen["prompt"], **sides} in PAIRS


@pytest.mark.parametrize(
    ("kind", "rows", "reason"),
    [
        (burnish.DPO, PROMPTS, r"reads preference pairs.*'chosen'"),
        (burnish.RewardModel, CHATS, "reads preference pairs"),
        (burnish.DPO, [{"question": "Hi", "chosen": "Yes", "rejected": "No"}], "--column prompt=question"),
        (burnish.SFT, PAIRS, r"reads 'messages'.*'completion'"),
        (burnish.SFT, [{"messages": "Hello"}], "must be a list of messages"),
        (burnish.SFT, [{"messages": [{"role": "user", "content": "Hi"}]}], "no assistant turn"),
        (burnish.PPO, [{"question": "Hi"}], "reads prompts"),
        (burnish.RLOO, [{"text": "Hi"}], "reads prompts"),
        (burnish.Distill, [{"chosen": "Yes", "rejected": "No"}], "reads prompts"),
    ],
)
def test_data_of_another_shape_is_refused_with_the_reason(kind, rows, reason, tiny_model, tmp_path):
    needs = {"teacher": tiny_model, "reward": "regex:a"}
    given = {name: value for name, value in needs.items() if name in kind.model_fields}
    given = given if issubclass(kind, burnish.OnlineMethod.Settings) else {}
    data = write_rows(tmp_path / "rows.jsonl", rows)
    with pytest.raises(burnish.InputError, match=reason):
        burnish.train(kind(model=tiny_model, data=data, out=tmp_path / "run", **given))
    assert not (tmp_path / "run").exists()
