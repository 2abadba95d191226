import random

import pytest

from burnish.runlog.estimate import Estimate, paired_change


@pytest.mark.parametrize(
    ("rows", "quantile"), [(2, 12.706), (3, 4.303), (6, 2.571), (31, 2.042), (1001, 1.962)]
)
def test_the_margin_is_students(rows, quantile):
    assert Estimate(0, 1, rows).margin == pytest.approx(quantile, rel=0.01)


@pytest.mark.parametrize("rows", [4, 16, 64])
def test_noise_is_rarely_called_a_change(rows):
    rng = random.Random(rows)

    def scores():
        return [(float(rng.random() < 0.3), 1) for _ in range(rows)]

    assert sum(paired_change(scores(), scores())[1] for _ in range(1000)) <= 65
