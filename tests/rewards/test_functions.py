import asyncio
import copy
import functools
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, strategies as st

from burnish.errors import InputError
from burnish.rewards import Rewards, Sample
from burnish.runlog.state import TrainerState

CHAT = [{"role": "user", "content": "Hi"}]


def samples(*texts, prompt="Hi", **columns):
    row = {"prompt": prompt, **columns}
    return [Sample(row, text, list(text.encode())) for text in texts]


def score(specs, batch, weights=None, state=None):
    rewards = Rewards(specs, weights)
    try:
        return rewards.score(batch, state)
    finally:
        rewards.close()


def length(completion):
    return len(completion)


@pytest.mark.parametrize(("prompt", "reply"), [("Hi", "a"), (CHAT, [{"role": "assistant", "content": "a"}])])
def test_batch_functions_get_trls_keywords(prompt, reply):
    seen = {}

    def spy(**kwargs):
        seen.update(kwargs)
        return [1]

    score([spy], samples("a", prompt=prompt, answer="007", completion="gold"), state=TrainerState(3))
    assert seen.pop("trainer_state").global_step == 3
    assert callable(seen.pop("log_metric")) and callable(seen.pop("log_extra"))
    assert seen == {
        "prompts": [prompt],
        "completions": [reply],
        "completion_ids": [[97]],
        "answer": ["007"],
    }


def test_trls_own_rewards_run_unchanged():
    trl = pytest.importorskip("trl.rewards")
    overlong = trl.get_soft_overlong_punishment(max_completion_len=20, soft_punish_cache=10)
    scores = score([trl.think_format_reward, overlong], samples("<think>a</think>b", "b", prompt=CHAT))
    assert scores.total == pytest.approx([1 - 0.7, 0])


def test_per_sample_functions_get_text_and_the_columns_they_name():
    def correct(completion, prompt, answer, bonus=0.5):
        return (completion == answer and prompt == CHAT) + bonus

    batch = samples("a", "b", prompt=CHAT, answer="a", other=1) + samples("a", bonus=2)
    assert score([correct], batch).total == [1.5, 0.5, 2]


def test_columns_that_some_rows_lack_stay_aligned():
    def hinted(completions, hint=None):
        return hint

    assert score([hinted], samples("a") + samples("b", hint=2)).total == [None, 2]


def test_partials_and_objects():
    def scaled(completions, scale, **kwargs):
        return [scale] * len(completions)

    class Counter:
        count = 0

        async def __call__(self, completion):
            self.count += 1
            return self.count

    scores = score([functools.partial(scaled, scale=3), Counter()], samples("a", "b", scale=100))
    assert scores.by_name == {"scaled": [3, 3], "Counter": [1, 2]}


def test_names_and_required_columns():
    rewards = Rewards(
        [
            "number",
            "exact",
            lambda completion, level, tip=0: 0,
            lambda completions, tests, log_metric: [],
            length,
        ]
    )
    assert rewards.names == ["number", "exact", "lambda", "lambda_2", "length"]
    assert rewards.required_columns == {
        "answer": "the reward 'number'",
        "level": "the reward 'lambda'",
        "tests": "the reward 'lambda_2'",
    }


@given(st.lists(st.tuples(*[st.none() | st.integers(-9, 9)] * 2), max_size=6))
def test_total_is_the_weighted_sum_of_the_rewards_that_apply(rows):
    batch = [Sample({"prompt": "", "a": a, "b": b}, "", []) for a, b in rows]
    scores = score([lambda completion, a: a, lambda completions, b: b], batch, [2, -0.5])
    assert scores.total == [None if a is b is None else 2 * (a or 0) - 0.5 * (b or 0) for a, b in rows]
    assert (scores.failures, scores.first_failure) == (0, None)


@pytest.mark.parametrize("bad", [float("nan"), float("-inf"), "1.0", np.str_("1"), [1], 10**400])
def test_a_bad_value_leaves_only_its_sample_unscored(bad):
    scores = score([lambda completions: [np.float32(1), bad, True], length], samples("a", "b", "c"))
    assert (scores.total, scores.failures) == ([2, None, 2], 1)


@pytest.mark.parametrize("returned", [[1], [1, 1, 1], 1.0, None, "11", {0: 1, 1: 1}])
def test_a_bad_list_leaves_the_batch_unscored(returned, caplog):
    scores = score([lambda completions: returned, length], samples("a", "b"))
    assert (scores.total, scores.failures) == ([None, None], 2)
    assert "'lambda' returned" in caplog.text


def test_arrays_are_lists():
    assert score([lambda completions: np.array([0.5, 2])], samples("a", "b")).total == [0.5, 2]


def test_the_first_traceback_of_each_reward_is_logged(caplog):
    def divides(completion):
        return 1 / len(completion)

    async def exits(completion):
        return 1 if completion else sys.exit(3)

    rewards = Rewards([divides, exits])
    for _ in range(2):
        scores = rewards.score(samples("", "a", ""), None)
        assert (scores.total, scores.failures) == ([None, 2, None], 2)
        assert scores.first_failure == "The reward 'divides' raised ZeroDivisionError: division by zero."
    rewards.close()
    first, second = caplog.messages
    assert "'divides'" in first and "1 / len(completion)" in first
    assert "'exits'" in second and "SystemExit" in second


def test_an_interrupt_is_not_a_failure():
    def interrupted(completion):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        score([interrupted], samples("a"))


def test_mutating_arguments_affects_nobody_else():
    def vandal(prompts, completion_ids, tags, trainer_state):
        trainer_state.log_history[0].clear()
        for prompt, ids, tag in zip(prompts, completion_ids, tags, strict=True):
            prompt[0]["content"] += "!"
            ids.clear()
            tag.append(1)
        return [len(tag) for tag in tags]

    batch = samples("a", "b", prompt=copy.deepcopy(CHAT), tags=[])
    before, state = copy.deepcopy(batch), TrainerState(log_history=[{"loss": 1}])
    scores = score([vandal, vandal], batch, state=state)
    assert scores.by_name == {"vandal": [1, 1], "vandal_2": [1, 1]}
    assert batch == before and state.log_history == [{"loss": 1}]


def test_async_functions_run_together_on_one_lasting_loop_even_inside_another():
    everyone = asyncio.Barrier(3)

    async def each(completion):
        await asyncio.wait_for(everyone.wait(), 10)
        return 1

    async def whole(completions):
        return [await each("")] * len(completions)

    async def notebook():
        rewards = Rewards([each, whole])
        totals = [rewards.score(samples("a", "b"), None).total for _ in range(2)]
        rewards.close()
        return totals

    assert asyncio.run(notebook()) == [[2, 2], [2, 2]]
    assert "burnish-event-loop" not in [thread.name for thread in threading.enumerate()]


def test_logged_metrics_and_extras(caplog):
    def whole(completions, log_metric, log_extra):
        log_metric("count", len(completions))
        log_extra("upper", [text.upper() for text in completions])
        log_extra("short", [1])
        return [0, 0]

    def each(completion, log_metric, log_extra):
        log_metric("length", len(completion))
        if completion == "bc":
            log_extra("note", "long")

    scores = score([whole, each], samples("a", "bc"))
    assert scores.metrics == {"count": [2], "length": [1, 2]}
    assert scores.extras == {"upper": ["A", "BC"], "note": [None, "long"]}
    assert "1 values of 'short'" in caplog.text


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda text: 1, "never sees the completion"),
        (lambda completions, prompt: [], "cannot be given `prompt`"),
        (lambda completion, /: 1, "positional-only"),
        (SimpleNamespace, "is a class"),
        (3, "not a function"),
    ],
)
def test_unusable_functions_are_refused(function, message):
    with pytest.raises(InputError, match=message):
        Rewards([function])
