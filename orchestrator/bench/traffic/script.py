"""Builds a batch from conversations whose prompts share their beginnings."""

import json
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from orchestrator.bench.load.messages import Batch, Request
from orchestrator.bench.tokenization.vocabulary import Vocabulary
from orchestrator.spec.target import Target

Speaker = Literal["system", "user", "assistant"]


class Piece(NamedTuple):
    """A stretch of a script's corpus."""

    start: int
    end: int
    tokens: int


class Message(NamedTuple):
    speaker: Speaker
    pieces: list[Piece]


class Turn(NamedTuple):
    """A request. Its prompt is all the conversation's messages so far."""

    messages: Sequence[Message]  # those since the turn before, beginning with that one's answer
    output_tokens: int


class Script:
    """Earlier answers are written down too, so that the load need not read what the server says."""

    def __init__(self, vocabulary: Vocabulary, target: Target, think_time: float) -> None:
        self._vocabulary, self._target, self._think_time = vocabulary, target, think_time
        self._corpus, self._written = bytearray(), dict[str, Piece]()
        self._overhead = vocabulary.overhead
        # This is a tree of the prompts so far. A node and a piece lead to the next node.
        self._sent: dict[tuple[int, Piece], int] = {}

    def add(self, escaped: bytes, tokens: int = 0) -> Piece:
        start = len(self._corpus)
        self._corpus += escaped
        return Piece(start, len(self._corpus), tokens)

    def text(self, text: str) -> Piece:
        """Equal texts are one piece, which is how a shared system prompt is known."""
        if text not in self._written:
            tokens = len(self._vocabulary.encode(text))
            self._written[text] = self.add(json.dumps(text)[1:-1].encode(), tokens)
        return self._written[text]

    def requests(self, turns: Iterable[Turn]) -> list[Request]:
        """Call it for the conversations in the order in which they will be sent."""
        requests, pieces = list[Request](), list[Piece]()
        for turn in turns:
            for message in turn.messages:
                pieces += self._framed(message, is_first=not pieces)
            tokens, reusable = sum(piece.tokens for piece in pieces), self._reusable(pieces)
            *earlier, last = [*pieces, *self._syntax('"}')]
            requests.append(
                Request(
                    *last[:2],
                    input_tokens=tokens + self._overhead,
                    output_tokens=turn.output_tokens,
                    earlier=tuple(piece[:2] for piece in earlier),
                    reusable_tokens=reusable,
                    pause=self._think_time if requests else None,
                )
            )
        return requests

    def batch(self, requests: list[Request], concurrency: int) -> Batch:
        frame, is_chat = self._vocabulary, self._target.is_chat
        corpus = bytes(self._corpus)
        return Batch(
            self._target, corpus, frame.before, frame.after, requests, concurrency, is_chat
        )

    def _framed(self, message: Message, *, is_first: bool) -> list[Piece]:
        """Plain text has the template's own ends around an answer, or else an empty line."""
        if self._target.is_chat:
            opening = f'{{"role": "{message.speaker}", "content": "'
            return [*self._syntax(opening if is_first else f'"}}, {opening}'), *message.pieces]
        vocabulary, pieces = self._vocabulary, list(message.pieces)
        if message.speaker == "assistant":
            return [
                self.text(vocabulary.after or "\n\n"),
                *pieces,
                self.text(vocabulary.before or "\n\n"),
            ]
        return [*pieces, self.text("\n\n")] if message.speaker == "system" else pieces

    def _syntax(self, text: str) -> list[Piece]:
        if self._target.is_chat and (key := f"\0{text}") not in self._written:
            self._written[key] = self.add(text.encode())
        return [self._written[f"\0{text}"]] if self._target.is_chat else []

    def _reusable(self, pieces: Sequence[Piece]) -> int:
        """Counts the tokens that a cache with no limit would have by now."""
        node = tokens = 0
        for piece in pieces:
            tokens += piece.tokens * ((node, piece) in self._sent)
            node = self._sent.setdefault((node, piece), len(self._sent) + 1)
        return tokens
