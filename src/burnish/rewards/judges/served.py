"""A judge behind a server that speaks OpenAI's protocol. The official client waits and retries."""

import logging
import os
import re
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from functools import cached_property
from typing import Any

from burnish.data.chat.reasoning import after_reasoning
from burnish.display.text import one_line
from burnish.errors import InputError
from burnish.extras import import_extra
from burnish.rewards.judges.judge import Judge, Verdict
from burnish.workers.calls import Failure

log = logging.getLogger("burnish")

KEY = "OPENAI_API_KEY"
UNANSWERED_IN_A_ROW = 3
RETRIES, ASKS, SECONDS = 5, 2, 120.0
"""Of a request that fails; of a question whose reply cannot be read; and for one request."""
_GRADE = "How well does the answer meet the rubric, from 0 to 10? End your reply with the line 'Score: N'."
_COMPARE = (
    "Which answer meets the rubric better? End your reply with 'Winner: A', 'Winner: B' or 'Winner: tie'."
)
# Only the reply's end counts, since the judge may quote an answer that has a score of its own in it.
_SCORE = re.compile(r"score\W*?:[\s*]*(10(?:\.0+)?|\d(?:\.\d+)?)(?:\s*/\s*10)?[\s*.'`]*\Z", re.IGNORECASE)
_WINNER = re.compile(r"winner\W*?:[\s*]*(a|b|tie)[\s*.'`]*\Z", re.IGNORECASE)


class ServedJudge(Judge):
    def __init__(self, name: str, rubric: str, url: str, concurrency: int, seconds: float | None) -> None:
        super().__init__(rubric)
        self._openai = import_extra("openai", "judge", "--judge-url")
        self.name, self._url, self._concurrency, self._seconds = name, url, concurrency, seconds or SECONDS
        self._unanswered, self._has_warned = 0, False

    def start(self) -> None:
        """One request, so that a wrong address, key or name is bad input. A busy server is none."""
        try:
            self._request(
                "Reply with OK.", self._client.with_options(max_retries=1, timeout=min(self._seconds, 20))
            )
        except self._openai.APIStatusError as error:
            if error.status_code < 500 and error.status_code not in (408, 409, 429):
                fix = f"Set {KEY}." if error.status_code in (401, 403) else "Check its name and --judge-url."
                raise InputError(
                    f"{self._url} refuses the judge '{self.name}': {_said(error)}. {fix}"
                ) from None
        except (self._openai.APITimeoutError, ValueError):
            pass
        except self._openai.APIConnectionError:
            raise InputError(
                f"Nothing answers at {self._url}. Start the server, or mend --judge-url."
            ) from None

    def close(self) -> None:
        if client := vars(self).pop("_client", None):
            client.close()

    def grade(self, cases: list[str]) -> list[Verdict]:
        return self._ask_all(cases, _GRADE, _SCORE, lambda score: float(score) / 10)

    def compare(self, cases: list[str]) -> list[Verdict]:
        return self._ask_all(
            cases, _COMPARE, _WINNER, lambda side: {"a": 1.0, "b": 0.0, "tie": 0.5}[side.lower()]
        )

    @cached_property
    def _client(self) -> Any:
        # A server of one's own needs no key, but the client insists on one.
        key = os.environ.get(KEY) or "none"
        return self._openai.OpenAI(
            base_url=self._url, api_key=key, max_retries=RETRIES, timeout=self._seconds
        )

    def _ask_all(
        self, cases: list[str], question: str, form: re.Pattern[str], value_of: Callable[[str], float]
    ) -> list[Verdict]:
        """Equal cases are asked once, so that the judge's own noise gives neither an advantage."""
        distinct, threads = list(dict.fromkeys(cases)), ThreadPoolExecutor(self._concurrency, "burnish-judge")
        self._unanswered = 0
        try:
            asked = {
                case: threads.submit(self._ask, f"{case}\n\n{question}", form, self._client)
                for case in distinct
            }
            waiting = set(asked.values())
            while waiting:
                done, waiting = wait(waiting, self._seconds, FIRST_COMPLETED)
                if not (done or self._has_warned):
                    self._has_warned = True
                    log.warning(
                        "The judge at %s has answered nothing for %g s. Requests are tried again.",
                        self._url,
                        self._seconds,
                    )
            replies = {case: each.result() for case, each in asked.items()}
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        return [value_of(reply) if isinstance(reply := replies[case], str) else reply for case in cases]

    def _ask(self, text: str, form: re.Pattern[str], client: Any) -> str | Failure:
        for _ in range(ASKS):
            if self._unanswered >= UNANSWERED_IN_A_ROW:
                return Failure("was given up", "for the rest of the batch, since its server does not answer")
            try:
                reply, self._unanswered = self._request(text, client), 0
            except self._openai.OpenAIError as error:
                self._unanswered += isinstance(error, self._openai.APIConnectionError)
                return Failure("raised", f"{type(error).__name__}: {_said(error)}")
            except ValueError as error:
                reply = str(error)
            if found := form.search(after_reasoning(reply)):
                return found[1]
        return Failure("returned", f"a reply with no verdict at its end: {_said(reply)!r}")

    def _request(self, text: str, client: Any) -> str:
        """Raises ValueError if the answer is no completion."""
        answer = client.chat.completions.create(model=self.name, messages=[{"role": "user", "content": text}])
        try:
            return answer.choices[0].message.content + ""
        except (AttributeError, LookupError, TypeError):
            raise ValueError("something that is no chat completion") from None


def _said(error: object) -> str:
    """With the server's own reason, in whatever shape it came. That may quote the key back."""
    key, text = os.environ.get(KEY), str(getattr(error, "body", None) or error)
    return one_line(text.replace(key, "[the key]") if key else text, 200).rstrip(".")
