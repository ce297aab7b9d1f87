"""Short questions with known answers, which show whether a server's text means anything."""

import json
import re
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from orchestrator.deploy.fleet.http import Http, HttpError
from orchestrator.progress.tasks import for_each
from orchestrator.spec.schema.sweep import QUESTIONS, Canary, Question
from orchestrator.spec.target import Target

Grade = Literal["right", "wrong", "garbled", "cut off", "failed"]

_THINKING = re.compile(r"\s*(Okay|Alright|Hmm|First|We need|We are asked|The user|Let me think)\b")
_LOOP = re.compile(r"(\S.{0,30}?)\1{11}", re.DOTALL)
# What denies an answer, when it comes just before it or just after it.
_DENIAL_BEFORE = re.compile(
    r"(\bnot|n['\u2019]t|\bcannot|\bnever|\bneither|\bnor|\b(rather|other) than|\binstead of|≠|!=)"
    r"(\s+(a|an|the|be|in|on|at|to|of|city|equals?|really|actually|exactly|called))*[\s*_\"'$]*\Z",
    re.IGNORECASE,
)
_DENIAL_AFTER = re.compile(
    r"[*_\"'$]*(\?\s+no\b|\s+(is|was|would be)(\s+not|n['\u2019]t)\s+(the|its?|correct|right)\b"
    r"|\s+(is|was|would be)\s+(wrong|incorrect)\b)",
    re.IGNORECASE,
)
_CUT = ("length", "max_tokens")  # older ATOM says the second
_NO_CHAT = (400, 404, 405, 422, 501)  # a base model has no chat template


@dataclass(frozen=True)
class Answer:
    question: str
    grade: Grade
    text: str


@dataclass(frozen=True)
class Round:
    when: str
    answers: list[Answer]
    allowed_wrong: int

    def _graded(self, *grades: Grade) -> list[Answer]:
        return [answer for answer in self.answers if answer.grade in grades]

    @property
    def failure(self) -> str:
        bad = self._graded("garbled") + self._graded("wrong", "failed")
        if len(bad) <= self.allowed_wrong and not self._graded("garbled"):
            return ""
        return (
            f"the canary failed {self.when}: {len(bad)} of {len(self.answers)} answers were bad. "
            f'"{bad[0].question}" got {bad[0].text[:100]!r} ({bad[0].grade})'
        )

    @property
    def doubt(self) -> str:
        if len(self.answers) - len(self._graded("right")) <= self.allowed_wrong:
            return ""
        return "the canary's answers were cut off while reasoning: raise sweep.canary.max_tokens"


def ask_round(canary: Canary, target: Target, http: Http, when: str) -> Round:
    """Asks all the questions at once, so that a short point's load is still on for each."""
    defaults = [Question(ask=ask, answer=answers) for ask, answers in QUESTIONS.items()]
    questions = canary.questions or defaults
    answers = for_each(
        lambda n: _ask(questions[n], canary.max_tokens, target.for_streams(n, 1), http),
        range(len(questions)),
    )
    allowed = len(questions) // 5 if canary.allowed_wrong is None else canary.allowed_wrong
    return Round(when, list(answers.values()), min(allowed, len(questions) - 1))


def grade(answers: Sequence[str], reasoning: str, content: str, *, was_cut: bool) -> Grade:
    thought, closed, conclusion = content.rpartition("</think>")
    # A template may have opened the thought itself, so that only its manner shows.
    if not closed and ("<think>" in content or (was_cut and _THINKING.match(content))):
        thought, conclusion = content, ""
    if _is_garbled(reasoning + content):
        return "garbled"
    # A model that has concluded is judged by its conclusion, and one that has not by its thoughts.
    is_thinking = was_cut and bool(reasoning or thought) and not conclusion.strip()
    judged = reasoning + thought if is_thinking else conclusion
    if _affirms(f" {judged}", answers):
        return "right"
    return "cut off" if is_thinking else "wrong"


def _affirms(text: str, answers: Sequence[str]) -> bool:
    # A whole word, and not a part of another number, such as 0.42, -42 or 42,000.
    either = "|".join(map(re.escape, answers))
    mention = rf"(?<!\w)(?<!\d[.,])(?<![\s=(][-\u2212])(?:{either})(?!\w|\.\d*[1-9]|,\d{{3}})"
    return any(
        not _DENIAL_BEFORE.search(text, max(found.start() - 80, 0), found.start())
        and not _DENIAL_AFTER.match(text, found.end())
        for found in re.finditer(mention, text, re.IGNORECASE)
    )


def _is_garbled(text: str) -> bool:
    """A jumble of scripts or of letters, or one short piece over and over."""
    letters = [character for character in text if character.isalpha()]
    scripts = {unicodedata.name(letter, "?").split()[0] for letter in letters}
    is_foreign = sum(not letter.isascii() for letter in letters) > 0.1 * len(letters)
    words = re.findall(r"\b[a-z]{4,}\b", text)
    is_jumble = sum(not re.search("[aeiouy]", word) for word in words) > max(2, 0.15 * len(words))
    # A rule of dashes is no loop.
    is_loop = any(re.search(r"[^\W\d_]", found[1]) for found in _LOOP.finditer(text[:4000]))
    is_loop |= len(text) > 200 and len(zlib.compress(text.encode(errors="replace"))) < 0.05 * len(
        text
    )
    return (is_foreign and len(scripts - {"HIRAGANA", "KATAKANA"}) > 2) or is_jumble or is_loop


def _ask(question: Question, max_tokens: int, target: Target, http: Http) -> Answer:
    body: dict[str, Any] = {"model": target.model, "max_tokens": max_tokens, "temperature": 0}
    attempts: dict[str, dict[str, Any]] = {
        "chat/completions": {
            "messages": [{"role": "user", "content": question.ask}],
            **target.chat_fields,
        },
        "completions": {"prompt": f"Question: {question.ask}\nAnswer:", "stop": ["\nQuestion"]},
    }
    try:
        for path, prompt in attempts.items():
            url, patience = f"{target.url}/v1/{path}", 6 * target.stall_timeout
            response = http(url, patience, target.api_key, body | prompt)
            if response.status not in _NO_CHAT:
                break
        if response.status != 200:
            return Answer(question.ask, "failed", f"HTTP {response.status}: {response.text}")
        reasoning, content, was_cut = _read(response.text)
    except (HttpError, ValueError, LookupError, TypeError, AttributeError) as error:
        return Answer(question.ask, "failed", f"no usable answer: {error}")
    graded = grade(question.answer, reasoning, content, was_cut=was_cut)
    return Answer(question.ask, graded, (content or reasoning)[:500])


def _read(body: str) -> tuple[str, str, bool]:
    """Some servers stream even when they are not asked to."""
    events = re.findall(r"^data: ?(\{.*\})\r?$", body, re.MULTILINE) or [body]
    choices = [choice for event in events for choice in json.loads(event)["choices"][:1]]
    parts = [choice.get("message") or choice.get("delta") or choice for choice in choices]
    reasoning = "".join(p.get("reasoning_content") or p.get("reasoning") or "" for p in parts)
    content = "".join(part.get("content") or part.get("text") or "" for part in parts)
    return reasoning, content, any(choice.get("finish_reason") in _CUT for choice in choices)
