"""The requests of one point, from a dataset of text."""

import itertools
from collections.abc import Iterator, Sequence

from orchestrator.bench.load.messages import Request
from orchestrator.bench.tokenization.vocabulary import Vocabulary
from orchestrator.bench.traffic.batches import Batches, chances, schedule
from orchestrator.bench.traffic.rows import Dialogue
from orchestrator.bench.traffic.script import Message, Script, Turn
from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.target import Target

_MARKER_WORDS = 4
_FRAME_TOKENS = 16  # are left for the template around each message, which the server may add


class Dialogues:
    """`too_long` counts the rows that the servers' context made it pass over."""

    def __init__(
        self, rows: Sequence[Dialogue], sweep: Sweep, vocabulary: Vocabulary, context: int | None
    ) -> None:
        self._rows, self._sweep, self._vocabulary, self._context = rows, sweep, vocabulary, context
        self.too_long = 0

    def batches(
        self, concurrency: int, target: Target, repeat: int, *, may_be_cached: bool
    ) -> Batches:
        """A row that the server may have seen gets a few random words before it.

        All the rows of one pass through the file get the same, so they share what they did.
        """
        sweep, vocabulary = self._sweep, self._vocabulary
        script, (seeded, chance) = (
            Script(vocabulary, target, sweep.think_time),
            chances(sweep, concurrency, repeat),
        )

        def conversations() -> Iterator[list[Turn]]:
            for number in itertools.count():
                is_marked = (number or may_be_cached) and not sweep.reuse_prompts
                words = chance.choice(vocabulary.words, _MARKER_WORDS) if is_marked else ()
                fitting = 0
                for row in self._rows:
                    if turns := self._turns(row, script, "".join(f"{word} " for word in words)):
                        fitting += 1
                        yield turns
                    else:
                        self.too_long += not number
                if not fitting:
                    message = f"no row fits the servers' context of {self._context} tokens"
                    remedy = "Relaunch with a higher limits.context_length, or lower --osl."
                    raise InputError.of(
                        "request-too-long", message, remedy, Origin(str(sweep.dataset))
                    )

        supply = conversations()

        def take(count: int) -> list[list[Turn]]:
            taken: list[list[Turn]] = []
            while count > 0:
                taken.append(next(supply)[:count])
                count -= len(taken[-1])
            return taken

        def requests(taken: list[list[Turn]]) -> list[Request]:
            return [request for turns in taken for request in script.requests(turns)]

        measuring = take(sweep.measured_count(concurrency))
        warmup, measured = requests(take(sweep.warmup_count(concurrency))), requests(measuring)
        schedule(measured, sweep, seeded)
        return Batches(script.batch(warmup, concurrency), script.batch(measured, concurrency))

    def _turns(self, row: Dialogue, script: Script, marker: str) -> list[Turn]:
        """Each answer is asked to be as long as the row says, or as the one that it has."""
        said = [(speaker, text) for speaker, text in row.said if text.strip()]
        asking = [n for n, (speaker, _) in enumerate(said) if speaker == "user"]
        asking = [n for n in asking if n + 1 not in asking]
        asking = asking[-self._sweep.turns :] if row.is_one_request else asking[: self._sweep.turns]
        if not row.is_one_request:  # ShareGPT's rows may begin in the middle of an answer.
            said = [
                (s, text if s != "assistant" or n > asking[0] else "")
                for n, (s, text) in enumerate(said)
            ]
        messages = [
            Message(s, [script.text(text)] if text else []) for s, text in said[: asking[-1] + 2]
        ]
        first = next(message for message in messages if message.pieces)
        first.pieces[:0] = [script.text(marker)] * bool(marker)
        turns, start, tokens = [], 0, self._vocabulary.overhead
        for place in asking:
            new = [message for message in messages[start : place + 1] if message.pieces]
            answers = [m for m in messages[place + 1 : place + 2] if m.speaker == "assistant"]
            own = sum(piece.tokens for message in answers for piece in message.pieces)
            stated = row.output_tokens if place == asking[-1] or not own else None
            output = stated or own or self._sweep.osl
            tokens += sum(_FRAME_TOKENS + sum(p.tokens for p in m.pieces) for m in new)
            if self._context and tokens + output > self._context:
                break
            turns.append(Turn(new, output))
            start = place + 1
        return turns
