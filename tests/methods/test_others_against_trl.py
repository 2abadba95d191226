"""TRL's trainers are given a run's rows or completions and its weights, and must find the same gradients."""

import statistics

import pytest
import trl
from architectures import assert_same_gradients
from datasets import Dataset
from harness import CHATS, PAIRS, REWARDS, given_rewards, gradient_of, set_weights, train
from tiny import tiny_tokenizer
from transformers import TrainerCallback

import burnish

pytestmark = pytest.mark.filterwarnings("ignore:.*gradient_checkpointing")

# Nothing follows a turn's end token, where TRL would go on training and burnish stops.
PLAIN = (
    "{% for message in messages %}<|start|>{{ message.role }}:{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
)
MARKED = PLAIN.replace(
    "{{ message.content }}<|end|>",
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ message.content }}<|end|>{% endif %}",
)
CHAT_PAIRS = [
    {name: [{"role": "user" if name == "prompt" else "assistant", "content": row[name]}] for name in row}
    for row in PAIRS
]
PAIRS_WITHOUT_PROMPT = [
    {side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in CHAT_PAIRS
]
DPO_KEYS = [f"{kind}/{side}" for kind in ("rewards", "logps", "logits") for side in ("chosen", "rejected")]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "plain.jinja"
    path.write_text(PLAIN)
    return str(path)


def config(kind, trace, folder, **options):
    return kind(
        output_dir=str(folder),
        max_steps=len(trace.updates),
        per_device_train_batch_size=len(trace.steps[0].sampled) or trace.settings.batch_size,
        max_grad_norm=0,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )


def assert_agrees(trace, trainer, keys=()):
    """Every update's gradient, and every step's loss and `keys`. Returns TRL's log."""
    gradients = []

    class Follow(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            set_weights(model, trace.updates[state.global_step].weights)

        def on_pre_optimizer_step(self, args, state, control, model, **_):
            gradients.append(gradient_of(model.named_parameters()))

    trainer.add_callback(Follow())
    trainer.train()
    for update, expected in zip(trace.updates, gradients, strict=True):
        assert_same_gradients(update.gradient, expected)
    rows = iter(trainer.state.log_history)
    for step in trace.steps:
        own = [next(rows) for _ in step.updates]
        expected = {key: statistics.fmean(row[key] for row in own) for key in ("loss", *keys)}
        assert {key: step.log[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)
    return trainer.state.log_history


def on_rows(settings_class, rows, **settings):
    """Two steps on all the rows, so that the second starts from weights that are not the reference's."""
    return train(settings_class, **{"data": rows, "batch_size": len(rows), "steps": 2, "lr": 3e-3} | settings)


def give_completions(trainer, trace):
    def sampled():
        return trace.steps[trainer.state.global_step // trace.settings.passes].sampled

    trainer._tokenize_prompts = lambda prompts: ([list(each.prompt) for each in sampled()], None, {})
    trainer._generate_single_turn = lambda *_, **__: [list(each.ids) for each in sampled()]
    return trainer


@pytest.mark.parametrize(
    ("rows", "ours", "theirs"),
    [
        (CHAT_PAIRS, {}, {}),
        (PAIRS_WITHOUT_PROMPT, {"loss": "ipo", "token_budget": 1}, {"loss_type": ["ipo"]}),
        (CHAT_PAIRS, {"loss": "hinge", "lr": 5e-4}, {"loss_type": ["hinge"]}),
        (
            PAIRS,
            {"raw_prompts": True, "sft_coef": 0.5},
            {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]},
        ),
    ],
    ids=["sigmoid", "ipo, prompt in both sides", "hinge", "plain text, SFT term"],
)
def test_dpo(tiny_model, template, tmp_path, rows, ours, theirs):
    trace = on_rows(burnish.DPO, rows, model=tiny_model, chat_template=template, beta=0.2, **ours)
    trainer = trl.DPOTrainer(
        tiny_model,
        args=config(trl.DPOConfig, trace, tmp_path, beta=0.2, **theirs),
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny_tokenizer(PLAIN),
    )
    log = assert_agrees(trace, trainer, [*DPO_KEYS, "rewards/margins", "num_tokens"])
    assert trace.steps[1].log["rewards/accuracies"] == pytest.approx(log[1]["rewards/accuracies"])
    assert trace.steps[1].log["rewards/margins"] > 0.1


@pytest.mark.parametrize(
    ("rows", "ours", "theirs"),
    [
        (CHATS, {}, {"assistant_only_loss": True}),
        (CHATS, {"token_budget": 1}, {"assistant_only_loss": True}),
        ([{"prompt": row["prompt"], "completion": row["chosen"]} for row in CHAT_PAIRS], {}, {}),
        (
            [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS],
            {"raw_prompts": True},
            {},
        ),
        ([{"text": row["rejected"]} for row in PAIRS], {}, {}),
    ],
    ids=["packed chats", "one chat at a time", "chat completion", "plain completion", "text"],
)
def test_sft(tiny_model, template, tmp_path, rows, ours, theirs):
    trace = on_rows(burnish.SFT, rows, model=tiny_model, chat_template=template, **ours)
    trainer = trl.SFTTrainer(
        tiny_model,
        args=config(trl.SFTConfig, trace, tmp_path, **theirs),
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny_tokenizer(MARKED),
    )
    assert_agrees(trace, trainer, ["mean_token_accuracy"])


@pytest.mark.parametrize(("center_coef", "token_budget"), [(0, None), (0.1, 1)])
def test_reward_model(classifier, tmp_path, center_coef, token_budget):
    settings = {"model": classifier, "center_coef": center_coef, "token_budget": token_budget, "lr": 3e-4}
    trace = on_rows(burnish.RewardModel, CHAT_PAIRS, **settings)
    trainer = trl.RewardTrainer(
        classifier,
        args=config(trl.RewardConfig, trace, tmp_path, center_rewards_coefficient=center_coef or None),
        train_dataset=Dataset.from_list(CHAT_PAIRS),
    )
    assert_agrees(trace, trainer, ["accuracy", "margin", "min_reward", "mean_reward", "max_reward"])


@pytest.mark.parametrize(
    "ours",
    [{"kl_coef": 0.3}, {"kl_coef": 0.3, "passes": 2, "temperature": 1.25}, {"kl_coef": 0, "passes": 2}],
)
def test_rloo(model, tmp_path, ours):
    trace = train(
        burnish.RLOO, model=model, steps=2, max_new_tokens=8, lr=1e-3, **given_rewards(REWARDS) | ours
    )
    settings = trace.settings

    def given(trainer_state, **_):
        sampled = trace.steps[trainer_state.global_step // settings.passes].sampled
        return [REWARDS[each.row][each.number] for each in sampled]

    options = {
        "beta": settings.kl_coef,
        "temperature": settings.temperature,
        "num_iterations": settings.passes,
    }
    trainer = trl.RLOOTrainer(
        model,
        given,
        config(trl.RLOOConfig, trace, tmp_path, num_generations=settings.group_size, **options),
        train_dataset=Dataset.from_dict({"prompt": ["unused"] * 12}),
    )
    log = assert_agrees(trace, give_completions(trainer, trace))
    last, rows = trace.steps[1].log, log[settings.passes : 2 * settings.passes]
    clipped = statistics.fmean(row["clip_ratio/region_mean"] for row in rows)
    assert last["policy/clipfrac_avg"] == pytest.approx(clipped)
    assert (clipped > 0) == (settings.passes > 1)
    if settings.kl_coef:
        assert last["objective/kl"] == pytest.approx(
            rows[0]["kl"] * last["completions/mean_length"], abs=1e-4
        )


@pytest.mark.parametrize(("divergence", "beta"), [("reverse", 1.0), ("forward", 0.0), ("jsd", 0.3)])
def test_full_vocabulary_distillation(model, teacher, tmp_path, divergence, beta):
    settings = {"estimator": "full", "divergence": divergence, "jsd_beta": 0.3, "temperature": 1.25}
    rows = [{"prompt": f"Say {'la ' * row}"} for row in range(6)]
    trace = on_rows(burnish.Distill, rows, model=model, teacher=teacher, max_new_tokens=8, **settings)
    trainer = trl.DistillationTrainer(
        model,
        teacher_model=teacher,
        args=config(trl.DistillationConfig, trace, tmp_path, beta=beta, temperature=1.25),
        train_dataset=Dataset.from_list(rows),
    )
    assert_agrees(trace, give_completions(trainer, trace), ["entropy"])
