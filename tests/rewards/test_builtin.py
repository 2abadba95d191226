import pytest
from hypothesis import given, strategies as st

from burnish.rewards import Rewards, Sample


def score(spec, text, answer=None):
    return Rewards([spec]).score([Sample({"prompt": "?", "answer": answer}, text, [1])], None)


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("3 + 4 = 7.", "007", 1),
        ("7, or rather 8", 7, 0),
        ("She makes $18.00 a day", "16 - 3 - 4 = 9 eggs, 9 * 2 = 18\n#### 18", 1),
        ("1,234,567.50", 1234567.5, 1),
        ("1234", "#### 1,234", 1),
        (r"\boxed{1{,}000}", "1000", 1),
        ("1,2,3", 3, 1),
        ("12,3456", 3456, 1),
        ("x=-3", -3, 1),
        ("x = \u22123", "-3", 1),
        ("a loss of -$5", -5, 1),
        ("-3", 3, 0),
        ("pages 5-3", 3, 1),
        ("- 3", 3, 1),
        ("about .5", 0.5, 1),
        ("well...5", 5, 1),
        ("0.00001", 1e-5, 1),
        ("9007199254740993", "9007199254740992", 0),
        ("0", 0, 1),
        ("no idea", 0, 0),
        ("", "42 apples", 0),
    ],
)
def test_number(text, answer, expected):
    assert score("number", text, answer).total == [expected]


@given(st.decimals(-(10**12), 10**12, places=2), st.sampled_from(["{}", "{:,}"]), st.sampled_from(".,!) "))
def test_number_reads_any_formatted_value(value, form, ending):
    text = f"After 2 steps, it is {form.format(value)}{ending}"
    assert score("number", text, str(value)).total == [1]
    assert score("number", text, str(value + 1)).total == [0]


@pytest.mark.parametrize("answer", ["Paris", "3 or 4", float("nan")])
def test_an_answer_that_is_not_one_number_is_a_failure(answer):
    scores = score("number", "4", answer)
    assert (scores.total, scores.failures) == ([None], 1)


@pytest.mark.parametrize("spec", ["number", "exact"])
@pytest.mark.parametrize("answer", [None, " "])
def test_a_row_without_an_answer_is_not_scored(spec, answer):
    scores = score(spec, "", answer)
    assert (scores.total, scores.failures) == ([None], 0)


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [(" 007\n", "007", 1), ("7", "007", 0), ("7", 7, 1), ("paris", "Paris", 0)],
)
def test_exact(text, answer, expected):
    assert score("exact", text, answer).total == [expected]


def test_regex_searches_and_may_hold_colons():
    assert score(r"regex:Answer: \d+$", "So.\nAnswer: 12").total == [1]
    assert score(r"regex:Answer: \d+$", "Answer: twelve").total == [0]
