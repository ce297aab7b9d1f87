"""The parts that every kind of traffic is built from: random text, conversations and arrival times.

A batch holds all its prompts' text once, in a corpus that is already escaped for JSON. A request
names the byte ranges of the corpus that make up its prompt.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from orchestrator.bench.load.messages import Batch, Request
from orchestrator.bench.tokenization.vocabulary import Vocabulary
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.target import Target

Rng = np.random.Generator
Speaker = Literal["system", "user", "assistant"]


@dataclass(frozen=True)
class Batches:
    """The requests of one point: those that warm the server up, and those that are measured."""

    warmup: Batch
    measured: Batch


def random_generators(sweep: Sweep, concurrency: int, repeat: int) -> tuple[Rng, Rng]:
    """Return a point's two random generators: one for arrival times, and one for prompt text.

    The first follows the sweep's seed. The second does so only with `reuse_prompts`, because a
    prefix cache may outlive any number of commands, and so no text should ever be sent twice.
    """
    seeded = np.random.default_rng([sweep.seed, sweep.isl, sweep.osl, concurrency, repeat])
    return seeded, seeded if sweep.reuse_prompts else np.random.default_rng()


def schedule_arrivals(requests: Sequence[Request], sweep: Sweep, rng: Rng) -> None:
    """Set when each conversation begins, as a Poisson process, if the sweep has a request rate.

    The gaps are scaled to give exactly that rate, which a hundred draws would miss by a tenth.
    """
    rate = sweep.request_rate
    if not isinstance(rate, float | int):
        return
    first_turns = [request for request in requests if request.pause is None]
    later = first_turns[1:]  # The very first request is due at once.
    times = rng.exponential(size=len(later)).cumsum()
    for request, time in zip(later, times, strict=True):
        request.due = float(time / times[-1] * len(later) / rate)


class Span(NamedTuple):
    """A byte range, with its token count, of the shared text that prompts are cut from."""

    start: int
    end: int
    tokens: int


class RandomText:
    """A run of random one-token words, any slice of which is a prompt of an exact length."""

    def __init__(self, words: int, vocabulary: Vocabulary, rng: Rng) -> None:
        choices = [f" {word}".encode() for word in vocabulary.words]
        drawn = [choices[index] for index in rng.integers(len(choices), size=words)]
        self.text = b"".join(drawn)
        self.offsets = np.cumsum([0, *map(len, drawn)])  # The byte at which each word starts.

    def span(self, first_word: int, words: int) -> Span:
        return Span(int(self.offsets[first_word]), int(self.offsets[first_word + words]), words)


class Message(NamedTuple):
    speaker: Speaker
    spans: list[Span]

    @property
    def tokens(self) -> int:
        return sum(span.tokens for span in self.spans)


class Turn(NamedTuple):
    """One request of a conversation. Its prompt is all of the conversation's messages so far."""

    messages: Sequence[Message]  # The messages since the turn before, starting with its answer.
    output_tokens: int


class ConversationBuilder:
    """Builds the requests of conversations, whose prompts share their beginnings.

    The earlier answers in a prompt are written here beforehand, so that the load generator never
    has to read the server's text.
    """

    def __init__(self, vocabulary: Vocabulary, target: Target, think_time: float) -> None:
        self._vocabulary = vocabulary
        self._target = target
        self._think_time = think_time
        self._overhead = vocabulary.overhead
        self._corpus = bytearray()
        self._texts: dict[str, Span] = {}
        self._json_fragments: dict[str, Span] = {}
        # This is a trie of the prompts so far. A node's number and a span lead to the next node.
        self._prefix_tree: dict[tuple[int, Span], int] = {}

    def add_bytes(self, escaped: bytes, tokens: int = 0) -> Span:
        """Add JSON-escaped bytes to the text that prompts are cut from, and return their range."""
        start = len(self._corpus)
        self._corpus += escaped
        return Span(start, len(self._corpus), tokens)

    def add_text(self, text: str) -> Span:
        """Add a text, if new, to the buffer that prompts are cut from, and return its byte range.

        Equal texts get the same range, which is how a shared system prompt is recognised.
        """
        if text not in self._texts:
            tokens = len(self._vocabulary.encode(text))
            self._texts[text] = self.add_bytes(json.dumps(text)[1:-1].encode(), tokens)
        return self._texts[text]

    def requests(self, turns: Iterable[Turn]) -> list[Request]:
        """Return a request for each turn of one conversation.

        Call this for conversations in the order in which they will be sent, since each request
        records how much of its prompt an earlier one has put in the server's prefix cache.
        """
        requests: list[Request] = []
        prompt: list[Span] = []
        for turn in turns:
            for message in turn.messages:
                prompt += self._format(message, is_first=not prompt)
            spans = [*prompt, self._add_json('"}')] if self._target.is_chat else prompt
            *earlier, last = spans
            requests.append(
                Request(
                    last.start,
                    last.end,
                    input_tokens=sum(span.tokens for span in prompt) + self._overhead,
                    output_tokens=turn.output_tokens,
                    earlier=tuple((span.start, span.end) for span in earlier),
                    reusable_tokens=self._remember_prompt(prompt),
                    pause=self._think_time if requests else None,
                )
            )
        return requests

    def batch(self, requests: list[Request], concurrency: int) -> Batch:
        """Return a batch of these requests, with all the prompt text that has been added so far."""
        return Batch(
            self._target,
            bytes(self._corpus),
            self._vocabulary.before,
            self._vocabulary.after,
            requests,
            concurrency,
            has_messages=self._target.is_chat,
        )

    def _format(self, message: Message, *, is_first: bool) -> list[Span]:
        """Return a message's spans, with the JSON or the separators that its endpoint needs."""
        if self._target.is_chat:
            opening = f'{{"role": "{message.speaker}", "content": "'
            return [self._add_json(opening if is_first else f'"}}, {opening}'), *message.spans]
        if message.speaker == "assistant":
            # The chat template's ending comes before an answer, and its beginning after one.
            before_answer = self.add_text(self._vocabulary.after or "\n\n")
            after_answer = self.add_text(self._vocabulary.before or "\n\n")
            return [before_answer, *message.spans, after_answer]
        if message.speaker == "system":
            return [*message.spans, self.add_text("\n\n")]
        return list(message.spans)

    def _add_json(self, fragment: str) -> Span:
        """Add JSON syntax, if new, to the text that prompts are cut from, and return its range.

        The fragment is not escaped, and counts as no tokens.
        """
        if fragment not in self._json_fragments:
            self._json_fragments[fragment] = self.add_bytes(fragment.encode())
        return self._json_fragments[fragment]

    def _remember_prompt(self, prompt: Sequence[Span]) -> int:
        """Record a prompt as sent, and return the tokens of its prefix that earlier ones had."""
        node = cached_tokens = 0
        for span in prompt:
            if (node, span) in self._prefix_tree:
                cached_tokens += span.tokens
            node = self._prefix_tree.setdefault((node, span), len(self._prefix_tree) + 1)
        return cached_tokens
