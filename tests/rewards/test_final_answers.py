"""Graders read the final answer, and never the reasoning."""

import pytest

from burnish.errors import InputError
from burnish.rewards import Rewards, Sample
from burnish.rewards.builtin import Format, exact, number
from burnish.rewards.verifiable import math

WORKED = "She sold 48/2 = <<48/2=24>>24 more.\n#### 1,072"
FAMILIES = [
    "<think>{}</think>{}",
    "{}</think>\n{}",
    "[THINK]{}[/THINK]{}",
    "<|channel>thought\n{}<channel|>{}",
    "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}",
]


def graded(spec, completion, answer, labels=(), begun=False):
    rewards = Rewards([spec], workers=0)
    rewards.add_labels([answer, *labels])
    sample = Sample({"prompt": "Q", "answer": answer}, completion, [], starts_in_reasoning=begun)
    scores = rewards.score([sample], None)
    assert not scores.failures
    return scores.total[0]


@pytest.mark.parametrize("spec", ["exact", "number", "math", "choice"])
@pytest.mark.parametrize("form", [*FAMILIES, "<reasoning>{}</reasoning>{}", "{} <answer> {} </answer> Bye 9"])
def test_only_the_final_answer_counts(spec, form):
    completion = form.format(r"Is it \boxed{14}?", "15")
    assert graded(spec, completion, "15", ["14"]) == 1 and graded(spec, completion, "14", ["15"]) == 0


@pytest.mark.parametrize("spec", ["exact", "number", "math", "choice"])
def test_reasoning_that_never_ends_has_no_answer(spec):
    assert graded(spec, "<think>15", "15") == 0 and graded(spec, "15", "15", begun=True) == 0
    assert graded(spec, "Hm</think>15", "15", begun=True) == 1


@pytest.mark.parametrize("form", FAMILIES)
def test_format_knows_the_marks_of_every_family(form):
    assert Format("think")(form.format("Hm", "Oslo")) == 1 and Format("think")(form.format("Hm", "")) == 0


@pytest.mark.parametrize("grader", [exact, number, math])
def test_a_worked_solution_stands_for_its_result(grader):
    for right in ("1072", "1,072", WORKED, "Another way.\n#### 1072", "<answer>1072</answer>"):
        assert grader(right, WORKED) == 1, right
    assert grader("24", WORKED) == grader("", WORKED) == 0


@pytest.mark.parametrize(
    ("completion", "answer", "value"),
    [
        (r"\boxed{0.00001}", 0.00001, 1),
        (r"\boxed{1e-5}", "0.00001", 1),
        (r"\boxed{2 \times 10^{9}}", "2E9", 1),
        (r"\boxed{e - 5}", 1e-05, 0),
        (r"\boxed{0.0000002}", 1e-07, 0),
        (r"<answer>2\sqrt{3}</answer>", r"\sqrt{12}", 1),
        (r"<answer>2\sqrt{3}</answer>", "2", 0),
        ("<answer>It is 72.</answer>", 72, 1),
        ("**72**", 72, 1),
        ("The answer is 24? No.\n#### 72", 72, 1),
        ("The answer is 24? No.\n#### 72", 24, 0),
    ],
)
def test_math_reads_exponents_and_bare_answers(completion, answer, value):
    assert math(completion, answer) == value


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        ("It is 3/4.", 0.75, 4),
        (r"\frac{1}{2}", "1/2", 2),
        ("1e-05", 0.00001, 5),
        (r"\frac{-1}{2}", -0.5, 2),
        ("3 x 10^8", 3e8, 8),
        ("9 cm^2", 9, 2),
    ],
)
def test_number_reads_a_whole_number_and_not_its_tail(completion, right, wrong):
    assert number(completion, right) == 1 and number(completion, wrong) == 0


LABELS = ["card_lost", "virtual_card_lost", "Refund_late?", "age", "\u9000\u6b3e"]


@pytest.mark.parametrize(
    ("completion", "answer", "value"),
    [
        ("card_lost", "card_lost", 1),
        ("I would say: Card lost.", "card_lost", 1),
        ("refund-late", "Refund_late?", 1),
        ("card_lost or age", "card_lost", 0),
        ("card_lost, card lost", "card_lost", 1),
        ("virtual_card_lost", "virtual_card_lost", 1),
        ("virtual_card_lost", "card_lost", 0),
        ("a message", "age", 0),
        ("", "age", 0),
        ("It is 1.", 1, 1),
        ("-1", 1, 0),
        ("1.5", 1, 0),
        ("2", 2.0, 1),
        ("\u0939\u0948", "\u0939\u093e\u0901", 0),
        ("\u6211\u8981\u9000\u6b3e", "\u9000\u6b3e", 1),
    ],
)
def test_choice(completion, answer, value):
    assert graded("choice", completion, answer, LABELS) == value


@pytest.mark.parametrize("labels", [["C", "C++"], ["A+", "A-"], ["?"]])
def test_choice_refuses_labels_that_only_punctuation_tells_apart(labels):
    with pytest.raises(InputError, match="--reward exact"):
        Rewards(["choice"]).add_labels(labels)


@pytest.mark.parametrize("grader", [exact, number, math])
@pytest.mark.parametrize(
    ("solution", "result"),
    [
        (r"Of 2, it is $\boxed{\frac{1}{2}}$.", r"\boxed{\frac{1}{2}}"),
        (r"So 2 + 3 = $\boxed{5}$ dollars.", "5"),
        ("#### Step 1\nAdd 70 and 2.\n#### 72\nThe answer is: 72", "72"),
    ],
)
def test_solutions_as_math_and_metamath_write_them(grader, solution, result):
    assert grader(result, solution) == 1 and grader("2", solution) == 0
