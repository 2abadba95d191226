"""Runs `burnish.train` and records what it sampled and which gradients reached the optimiser.

`train` is the only place where the tests of a method look inside a run.
"""

import itertools
import json
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import torch
from tiny import END, PAD, START, tiny_config, tiny_tokenizer
from transformers import AutoModelForCausalLM

import burnish
from burnish.runtime.sampling import Sampler
from burnish.training.optimizer import Optimizer
from burnish.training.update import Updater


@dataclass(frozen=True)
class Sequence:
    """A completion with its prompt. `group` counts the rows drawn before it; `number` is its place there."""

    row: int
    group: int
    number: int
    prompt: tuple[int, ...]
    ids: tuple[int, ...]
    scored: tuple[int, ...]
    truncated: bool


@dataclass
class Update:
    sequences: list[Sequence]
    weights: dict[str, torch.Tensor]
    """Before the update."""
    gradient: dict[str, torch.Tensor] | None = None
    """Before clipping. None if the optimiser did not step."""


@dataclass
class Step:
    sampled: list[Sequence] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    log: dict[str, float] = field(default_factory=dict)
    samples: list[dict] = field(default_factory=list)
    """The step's rows of samples.jsonl."""

    @property
    def weights(self):
        """Those that the step began, and so sampled, with."""
        return self.updates[0].weights


@dataclass
class Trace:
    settings: object
    steps: list[Step]
    final_weights: dict[str, torch.Tensor]

    @property
    def updates(self):
        return [update for step in self.steps for update in step.updates]


def train(settings_class, method=None, **values):
    """Train with no evaluation, in `out` or else in a folder that is then thrown away."""
    steps, known, parameters = [], {}, {}
    real_sample, real_update, real_apply = Sampler.sample, Updater.run, Optimizer.step

    def sequences(groups):
        # A completion is recorded when first seen, so a later change to its ids cannot fool a test.
        for group in groups:
            for number, each in enumerate(group.completions):
                tokens = map(tuple, (group.prompt, each.ids, each.scored))
                known.setdefault(
                    each, Sequence(group.row.index, group.serial, number, *tokens, each.truncated)
                )
        return [known[each] for group in groups for each in group.completions]

    def weights():
        return {name: each.detach().clone() for name, each in parameters.items()}

    def step_of(runtime):
        if len(steps) == runtime.state.global_step:
            steps.append(Step())
        return steps[-1]

    def sample(sampler, groups, *arguments):
        real_sample(sampler, groups, *arguments)
        step_of(sampler.runtime).sampled += sequences(groups)

    def update(updater, groups, *arguments):
        parameters.update({name: each for name, (each, _) in updater.models.parameters().items()})
        step_of(updater.method.runtime).updates.append(Update(sequences(groups), weights()))
        return real_update(updater, groups, *arguments)

    def apply(optimizer, *arguments):
        steps[-1].updates[-1].gradient = gradient_of(parameters.items())
        return real_apply(optimizer, *arguments)

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Updater, "run", update),
        patch.object(Sampler, "sample", sample),
        patch.object(Optimizer, "step", apply),
    ):
        out = Path(values.get("out") or Path(folder, "run"))
        settings = settings_class(**{"out": str(out), "device": "cpu", "dtype": "float32", **values})
        burnish.train(settings, method=method)
        for row in _read_lines(out / "metrics.jsonl"):
            steps[row["step"] - 1].log = row
        for row in _read_lines(out / "samples.jsonl"):
            steps[row["step"] - 1].samples.append(row)
    return Trace(settings, steps, weights())


def _read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def gradient_of(named_parameters):
    return {name: torch.zeros_like(p) if p.grad is None else p.grad.clone() for name, p in named_parameters}


def set_weights(module, weights):
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.copy_(weights[name])
    return module


def stock_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def token_logps(module, sequence, temperature=1.0):
    """Of a sequence's trained tokens, from one plain forward pass."""
    logits = module(torch.tensor([sequence.prompt + sequence.ids])).logits[0, len(sequence.prompt) - 1 : -1]
    logps = (logits / temperature).log_softmax(-1)[range(len(sequence.ids)), list(sequence.ids)]
    return logps[list(sequence.scored)]


def save_model_that_ends(folder, dtype=torch.float32, **overrides):
    """A tiny model that draws its end token often, so that its completions differ in length."""
    torch.manual_seed(0)
    module = AutoModelForCausalLM.from_config(tiny_config(**overrides))
    with torch.no_grad():
        # One feature that every token has acts as a bias on the logits.
        module.model.embed_tokens.weight[:, 0] = 12
        module.lm_head.weight[:, 0] = 0
        module.lm_head.weight[[PAD, START, END]] = 0
        module.lm_head.weight[[PAD, START, END], 0] = torch.tensor([-5, -5, 1.15])
    module.to(dtype).save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token_id = module.config.pad_token_id
    tokenizer.save_pretrained(folder)
    return str(folder)


def given_rewards(table):
    """Settings under which completion `number` of row `row` always earns `table[row][number]`."""
    size = len(table[0])

    def given(completions, place):
        numbers = itertools.cycle(range(size))
        return [table[int(row)][number] for row, number in zip(place, numbers, strict=False)]

    data = [{"prompt": f"Say {'la ' * row}{row}", "place": row} for row in range(len(table))]
    return {"data": data, "reward": [given], "group_size": size, "batch_size": len(table)}


REWARDS = [[0.0, 1.0, 0.25, 1.0], [0.5, 0.5, 0.5, 0.5], [-1.0, 3.0, 0.0, 0.1]]
PAIRS = [
    {"prompt": "Name a colour.", "chosen": "Red", "rejected": "Rather not, sorry"},
    {"prompt": "And 2 + 2?", "chosen": "It is four.", "rejected": "It is 5"},
    {"prompt": "Hi", "chosen": "Hello there", "rejected": "Go"},
]
CHATS = [
    {"messages": [{"role": role, "content": text} for role, text in turns]}
    for turns in (
        [
            ("system", "Be brief."),
            ("user", "Hi"),
            ("assistant", "Hello"),
            ("user", "Bye"),
            ("assistant", "So"),
        ],
        [("user", "Name a colour."), ("assistant", "Red, or else blue.")],
        [("user", "1?"), ("assistant", "2"), ("user", "3?"), ("assistant", "4"), ("user", "Thanks")],
    )
]
