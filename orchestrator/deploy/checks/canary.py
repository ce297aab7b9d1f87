"""The canary: short questions with known answers, which show whether a server talks nonsense."""

import json
import re
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from orchestrator.deploy.fleet.http import Http
from orchestrator.deploy.watching.probes import UNREADABLE
from orchestrator.progress.tasks import for_each
from orchestrator.spec.schema.sweep import QUESTIONS, Canary, Question
from orchestrator.spec.target import Target

# "cut off" means that the model was still reasoning at its token limit. "failed" means that the
# request got no usable reply.
Grade = Literal["right", "wrong", "garbled", "cut off", "failed"]

_THINKING = re.compile(r"\s*(Okay|Alright|Hmm|First|We need|We are asked|The user|Let me think)\b")
_LOOP = re.compile(r"(\S.{0,30}?)\1{11}", re.DOTALL)
# These match the words that deny an answer, just before its mention or just after it.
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
_CUT_OFF_REASONS = ("length", "max_tokens")  # Older releases of ATOM give the second.
# A server refuses a chat request with one of these if its model has no chat template.
_NO_CHAT_STATUSES = (400, 404, 405, 422, 501)


@dataclass(frozen=True)
class Answer:
    """A server's graded answer to one test question."""

    question: str
    grade: Grade
    text: str


@dataclass(frozen=True)
class Round:
    """The graded answers from asking a server all of the canary's test questions once."""

    when: str  # a phrase for messages, such as "on the endpoint"
    answers: list[Answer]
    allowed_wrong: int

    def count(self, grade: Grade) -> int:
        return len(self._with_grade(grade))

    @property
    def failure(self) -> str:
        """A message if any answer was garbled or too many were wrong, and else ""."""
        garbled = self._with_grade("garbled")
        bad = garbled + self._with_grade("wrong", "failed")
        if len(bad) <= self.allowed_wrong and not garbled:
            return ""
        return (
            f"the canary failed {self.when}: {len(bad)} of {len(self.answers)} answers to its "
            f'test questions were bad. "{bad[0].question}" got {bad[0].text[:100]!r} '
            f"({bad[0].grade})"
        )

    @property
    def doubt(self) -> str:
        """A message if too few answers were right, and else "".

        Without a `failure`, the cause is that answers were cut off while the model was reasoning.
        """
        if len(self.answers) - self.count("right") <= self.allowed_wrong:
            return ""
        return "the canary's answers were cut off while reasoning: raise sweep.canary.max_tokens"

    def _with_grade(self, *grades: Grade) -> list[Answer]:
        return [answer for answer in self.answers if answer.grade in grades]


def questions_of(canary: Canary) -> list[Question]:
    """Return the topology's own test questions, or the default ones if it gives none."""
    defaults = [Question(ask=ask, answer=answers) for ask, answers in QUESTIONS.items()]
    return canary.questions or defaults


def ask_round(canary: Canary, target: Target, http: Http, when: str) -> Round:
    """Ask the target server all of the canary's test questions, and grade its answers.

    The questions are sent at once, so that all of them overlap even a short benchmark's traffic.
    """
    questions = questions_of(canary)

    def ask(index: int) -> Answer:
        return _ask(questions[index], canary.max_tokens, target.for_streams(index, 1), http)

    answers = list(for_each(ask, range(len(questions))).values())
    allowed_wrong = len(questions) // 5 if canary.allowed_wrong is None else canary.allowed_wrong
    return Round(when, answers, min(allowed_wrong, len(questions) - 1))


def grade(answers: Sequence[str], reasoning: str, content: str, *, was_cut: bool) -> Grade:
    """Grade a model's reply against the accepted `answers`.

    `was_cut` says that the reply ended at its token limit. A model that has reached a conclusion
    is judged by the conclusion, and one that was still reasoning is judged by its reasoning.
    """
    if _is_garbled(reasoning + content):
        return "garbled"
    thought, end_tag, conclusion = content.rpartition("</think>")
    # A chat template may itself add the <think>, so that only the wording shows reasoning.
    if not end_tag and ("<think>" in content or (was_cut and _THINKING.match(content))):
        thought, conclusion = content, ""
    is_thinking = was_cut and bool(reasoning or thought) and not conclusion.strip()
    judged_text = reasoning + thought if is_thinking else conclusion
    if _affirms(f" {judged_text}", answers):
        return "right"
    return "cut off" if is_thinking else "wrong"


def _affirms(text: str, answers: Sequence[str]) -> bool:
    """Return whether the text mentions one of the answers without denying it."""
    any_answer = "|".join(map(re.escape, answers))
    # The answer must be a whole word, and not a part of another number such as 0.42, -42 or 42,000.
    mention = rf"(?<!\w)(?<!\d[.,])(?<![\s=(][-\u2212])(?:{any_answer})(?!\w|\.\d*[1-9]|,\d{{3}})"
    return any(
        not _DENIAL_BEFORE.search(text, max(match.start() - 80, 0), match.start())
        and not _DENIAL_AFTER.match(text, match.end())
        for match in re.finditer(mention, text, re.IGNORECASE)
    )


def _is_garbled(text: str) -> bool:
    return _mixes_scripts(text) or _has_random_letters(text) or _repeats_itself(text)


def _mixes_scripts(text: str) -> bool:
    """Return whether much of the text is not ASCII, and its letters span three writing systems."""
    letters = [character for character in text if character.isalpha()]
    scripts = {unicodedata.name(letter, "?").split()[0] for letter in letters}
    is_foreign = sum(not letter.isascii() for letter in letters) > 0.1 * len(letters)
    # Japanese mixes these two with Chinese characters.
    return is_foreign and len(scripts - {"HIRAGANA", "KATAKANA"}) > 2


def _has_random_letters(text: str) -> bool:
    """Return whether many of the text's words have no vowel."""
    words = re.findall(r"\b[a-z]{4,}\b", text)
    without_vowel = [word for word in words if not re.search("[aeiouy]", word)]
    return len(without_vowel) > max(2, 0.15 * len(words))


def _repeats_itself(text: str) -> bool:
    """Return whether the text says one short piece over and over."""
    # The repeated piece must have a letter, since a line of dashes is normal.
    if any(re.search(r"[^\W\d_]", match[1]) for match in _LOOP.finditer(text[:4000])):
        return True
    compressed = zlib.compress(text.encode(errors="replace"))
    return len(text) > 200 and len(compressed) < 0.05 * len(text)


def _ask(question: Question, max_tokens: int, target: Target, http: Http) -> Answer:
    """Ask one question as a chat or, if the server refuses chat, as a plain completion."""
    options: dict[str, Any] = {"model": target.model, "max_tokens": max_tokens, "temperature": 0}
    chat = {"messages": [{"role": "user", "content": question.ask}], **target.chat_fields}
    plain = {"prompt": f"Question: {question.ask}\nAnswer:", "stop": ["\nQuestion"]}
    timeout = 6 * target.stall_timeout
    try:
        reply = http(f"{target.url}/v1/chat/completions", timeout, target.api_key, options | chat)
        if reply.status in _NO_CHAT_STATUSES:
            reply = http(f"{target.url}/v1/completions", timeout, target.api_key, options | plain)
        if reply.status != 200:
            return Answer(question.ask, "failed", f"HTTP {reply.status}: {reply.text}")
        reasoning, content, was_cut = _parse_reply(reply.text)
    except UNREADABLE as error:
        return Answer(question.ask, "failed", f"no usable answer: {error}")
    answer_grade = grade(question.answer, reasoning, content, was_cut=was_cut)
    return Answer(question.ask, answer_grade, (content or reasoning)[:500])


def _parse_reply(body: str) -> tuple[str, str, bool]:
    """Return a completion's reasoning, its content, and whether it ended at the token limit."""
    # Some servers stream their reply even when they are not asked to.
    events = re.findall(r"^data: ?(\{.*\})\r?$", body, re.MULTILINE) or [body]
    choices = [choice for event in events for choice in json.loads(event)["choices"][:1]]
    reasoning = content = ""
    for choice in choices:
        part = choice.get("message") or choice.get("delta") or choice
        reasoning += part.get("reasoning_content") or part.get("reasoning") or ""
        content += part.get("content") or part.get("text") or ""
    was_cut = any(choice.get("finish_reason") in _CUT_OFF_REASONS for choice in choices)
    return reasoning, content, was_cut
