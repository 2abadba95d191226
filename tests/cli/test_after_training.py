"""eval, samples, chat and export, on the runs of a tiny model."""

import io
import itertools
import json
import shutil

import pytest
import torch
import transformers
from hypothesis import given, strategies as st
from jobs import HELD_OUT, grpo, read_rows, write_rows
from peft import AutoPeftModelForCausalLM
from resuming import jobs

import burnish
from burnish.cli import main
from burnish.runlog.scorecard import pass_at, wilson
from burnish.runtime.models import Models

REWARD = "regex:^[a-zA-Z]{2}"


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """An adapter that has learned to write letters."""
    settings = {"steps": 12, "group_size": 8, "lora_rank": 8, "eval_every": 4, "system_prompt": "Be `brief`."}
    return grpo(tiny_model, tmp_path_factory.mktemp("letters") / "run", eval=HELD_OUT, **settings)


@pytest.fixture
def command(capsys):
    def call(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return call


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.integers(1, 7))
def test_pass_at_k_is_the_share_of_subsets_with_a_pass(passes, k):
    subsets = list(itertools.combinations(passes, k := min(k, len(passes))))
    assert pass_at(k, len(passes), sum(passes)) == pytest.approx(sum(map(any, subsets)) / len(subsets))


@given(st.floats(0.01, 0.99), st.integers(1, 1000))
def test_each_end_of_wilsons_interval_is_just_compatible_with_the_share(share, rows):
    for end in wilson(share, rows):
        assert abs(share - end) == pytest.approx(1.96 * (end * (1 - end) / rows) ** 0.5)


def test_eval_of_a_run_repeats_its_own_evaluations(run, command):
    card = json.loads(command("eval", run.folder, "--checkpoint", "last", "--json"))
    logged = [row["eval_reward"] for row in run.history if "eval_reward" in row]
    assert card["measures"]["reward"]["mean"] == pytest.approx(logged[-1])
    assert card["base"]["measures"]["reward"]["mean"] == pytest.approx(logged[0])
    assert card["change"]["reward"]["mean"] == pytest.approx(logged[-1] - logged[0])


def test_eval_samples_and_compares_with_the_base(run, command, tmp_path):
    data = write_rows(tmp_path / "new.jsonl", [{"question": f"And {n}?"} for n in range(12)])
    flags = ["--data", data, "--column", "prompt=question", "--reward", REWARD, "--samples", 5]
    printed = command("eval", run.folder, *flags)
    assert "Against its base: better." in printed and "cut off by --max-new-tokens" in printed
    card = json.loads(command("eval", run.folder, *flags, "--no-vs-base", "--json"))
    means = [card["measures"][f"pass@{k}"]["mean"] for k in (1, 2, 4, 5)]
    assert means == sorted(means) and means[0] == pytest.approx(card["measures"]["reward"]["mean"])
    assert "base" not in card


def test_a_pass_goes_by_the_first_reward_alone(run, command):
    card = json.loads(command("eval", run.final, "--reward", "regex:^$a", "--reward", "regex:.*", "--json"))
    means = {name: each["mean"] for name, each in card["measures"].items()}
    assert means == {"reward": 1, "rewards/regex": 0, "rewards/regex_2": 1, "pass@1": 0}
    assert card["model"].endswith("step 12") and card["change"]["reward"]["low"] is None


def test_an_adapter_stays_apart_from_a_narrow_base(run):
    settings = burnish.SFT(model=run.final, data="", out="", device="cpu", dtype="bfloat16")
    assert any("lora_B" in name for name in Models(settings).for_sampling(settings.model).module.state_dict())


def test_eval_finds_the_rows_that_a_run_held_out(tiny_model, tmp_path, command):
    run = grpo(tiny_model, tmp_path, holdout=0.3, seed=3, steps=1)
    card = json.loads(command("eval", tmp_path, "--json"))
    assert card["measures"]["reward"]["mean"] == pytest.approx(run.history[-1]["eval_reward"])
    assert card["rows"] == 4


def test_samples_are_ranked_and_filtered(run, command):
    every = read_rows(run.folder / "samples.jsonl")

    def chosen(*flags):
        return list(map(json.loads, command("samples", run.folder, "--json", *flags).splitlines()))

    assert chosen() == [each for each in every if each["step"] == 12]
    assert chosen("--step", 4, "--split", "eval") == [
        e for e in every if (e["step"], e["split"]) == (4, "eval")
    ]
    rewards = sorted(each["reward"] for each in every)
    assert [each["reward"] for each in chosen("--worst", 40)] == rewards[:40]
    assert [each["reward"] for each in chosen("--best", 3)] == rewards[::-1][:3]
    printed = command("samples", run.folder, "--step", 1)
    assert printed.count("--- step 1, train") == 24
    assert not any(ord(each) < 32 and each not in "\n\t" for each in printed)


def test_chat_gives_what_transformers_generates_and_keeps_the_history(run, command, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n\nMore\n/new\nHi\n"))
    lines = command("chat", run.folder, "--vs-base").split("\nmodel> ")
    answers = [line.partition(" [cut off")[0] for line in lines[1:]]
    assert len(answers) == 3 and answers[0] == answers[2] and lines[0].startswith("base>  ")

    model, tokenizer = AutoPeftModelForCausalLM.from_pretrained(run.best), tokenizer_of(run.best)
    turns = [("system", "Be `brief`."), ("user", "Hi"), ("assistant", answers[0]), ("user", "More")]
    chat = [{"role": role, "content": text} for role, text in turns]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert answers[1] == tokenizer.decode(model.generate(**inputs, max_new_tokens=6)[0, -6:])


def tokenizer_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def test_an_export_is_the_merged_model_with_a_card_that_runs(run, command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command("export", run.folder, "--out", "letters")
    assert not list(tmp_path.glob("letters/adapter*"))
    ids = torch.arange(3, 20)[None]
    merged = transformers.AutoModelForCausalLM.from_pretrained("letters")
    expected = AutoPeftModelForCausalLM.from_pretrained(run.best)(ids).logits
    torch.testing.assert_close(merged(ids).logits, expected, atol=1e-4, rtol=0)

    card = (tmp_path / "letters/README.md").read_text()
    assert f"{max(row.get('eval_reward', 0) for row in run.history):.3f} ±" in card
    assert "lora_rank = 8" in card and "jobs.py:letters" in card and str(run.folder.parent.parent) not in card
    exec(card.partition("```python\n")[2].partition("\n```")[0], {})
    assert "'role': 'assistant'" in capsys.readouterr().out
    assert "not an empty folder" in command("export", run.folder, "--out", "letters", status=2)


def test_a_reward_model_exports_as_a_classifier_and_does_not_chat(tiny_model, tmp_path, command):
    kind, settings = jobs(tiny_model)["reward-model-lora"]
    run = burnish.train(kind(out=tmp_path / "run", **settings | {"steps": 2}))
    command("export", run.folder, "--out", tmp_path / "judge", "--checkpoint", "last")
    ours, theirs = (
        transformers.pipeline("text-classification", str(e)) for e in (tmp_path / "judge", run.final)
    )
    assert ours("Is 3 odd?") == theirs("Is 3 odd?")
    assert "writes no text" in command("chat", run.folder, status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval MODEL --reward number", "--data is required"),
        ("eval MODEL --data d.jsonl", "--reward is required"),
        ("eval RUN --samples 4 --temperature 0", "Greedy samples are all alike"),
        ("eval RUN --sampels 4", "Did you mean --samples?"),
        ("eval RUN --top-p 2", "--top-p should be"),
        ("eval RUN --data missing.csv", "missing.csv does not exist"),
        ("samples RUN --step 99", "It has steps 0 to 12 of eval, train."),
        ("samples RUN --best 1 --worst 1", "either"),
        ("samples MODEL", "has no samples.jsonl"),
        ("chat MODEL --vs-base", "needs a run's folder"),
        pytest.param(
            f"chat MODEL --system-prompt {'x' * 600}", "or the system prompt", id="long system prompt"
        ),
        ("export MODEL --out x", "holds no run"),
    ],
)
def test_bad_input_is_explained(arguments, message, run, tiny_model, command):
    words = [{"RUN": run.folder, "MODEL": tiny_model}.get(word, word) for word in arguments.split()]
    assert message in command(*words, status=2)


def test_a_damaged_checkpoint_is_not_exported(run, tmp_path, command):
    copy = burnish.Run(shutil.copytree(run.folder, tmp_path / "run"))
    (copy.best / "adapter_model.safetensors").write_bytes(b"")
    assert "is damaged" in command("export", copy.folder, "--out", tmp_path / "model", status=2)
