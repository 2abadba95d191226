"""The record of how a run that is measured in minutes planned its steps, from which it can be repeated."""

import re
from dataclasses import dataclass
from typing import Self

PACE = r"\d[\d.e+-]* minutes:( \d{1,12}/\d{1,12})*"


@dataclass(frozen=True)
class Pace:
    """Written as `5.0 minutes: 0/32 1/41 9/37 37/37`."""

    minutes: float
    plans: list[list[int]]
    """Each is the steps that were done, and those that the run then planned to end with."""

    @classmethod
    def read(cls, text: str | None, minutes: float) -> Self:
        """One that was made for other minutes counts for nothing."""
        found = re.findall(r"(\d+)/(\d+)", text) if text and text.startswith(f"{minutes} minutes:") else []
        return cls(minutes, [[int(done), int(steps)] for done, steps in found])

    def __str__(self) -> str:
        return f"{self.minutes} minutes:" + "".join(f" {done}/{steps}" for done, steps in self.plans)

    @property
    def is_whole(self) -> bool:
        """Whether it goes from a run's start to its end."""
        return bool(self.plans) and self.plans[0][0] == 0 and self.plans[-1][0] == self.plans[-1][1] > 0

    def steps_after(self, steps_done: int) -> int:
        return max([steps for done, steps in self.plans if done <= steps_done][-1], steps_done)
