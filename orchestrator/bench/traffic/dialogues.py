"""Makes the requests of one point from the dialogues of a dataset."""

import itertools
from collections.abc import Iterator, Sequence

from orchestrator.bench.load.messages import Request
from orchestrator.bench.tokenization.vocabulary import Vocabulary
from orchestrator.bench.traffic.batches import (
    Batches,
    ConversationBuilder,
    Message,
    Rng,
    Turn,
    random_generators,
    schedule_arrivals,
)
from orchestrator.bench.traffic.dataset_file import Dialogue
from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.target import Target

_RANDOM_PREFIX_WORDS = 4
# This much of the context is left for the chat template that the server may put around a message.
_TEMPLATE_TOKENS_PER_MESSAGE = 16

_Conversation = list[Turn]


class DialogueRequests:
    """Turns a dataset's dialogues into requests, and skips the rows that exceed the context."""

    def __init__(
        self,
        rows: Sequence[Dialogue],
        sweep: Sweep,
        vocabulary: Vocabulary,
        context_length: int | None,
    ) -> None:
        self._rows = rows
        self._sweep = sweep
        self._vocabulary = vocabulary
        self._context_length = context_length
        self.rows_too_long = 0  # How many rows `batches` has skipped.

    def batches(
        self, concurrency: int, target: Target, repeat: int, *, may_be_cached: bool
    ) -> Batches:
        """Return a point's warm-up and measured requests, cycling through the dataset's dialogues.

        `may_be_cached` says that the server's prefix cache may already hold those dialogues.
        """
        sweep = self._sweep
        builder = ConversationBuilder(self._vocabulary, target, sweep.think_time)
        arrival_rng, text_rng = random_generators(sweep, concurrency, repeat)
        conversations = self._endless_conversations(builder, text_rng, may_be_cached)

        def requests_of(chosen: list[_Conversation]) -> list[Request]:
            return [request for turns in chosen for request in builder.requests(turns)]

        # The measured rows are taken first, so that they do not depend on the size of the warm-up.
        to_measure = _take_turns(conversations, sweep.measured_count(concurrency))
        to_warm_up = _take_turns(conversations, sweep.warmup_count(concurrency))
        warmup = requests_of(to_warm_up)
        measured = requests_of(to_measure)
        schedule_arrivals(measured, sweep, arrival_rng)
        return Batches(builder.batch(warmup, concurrency), builder.batch(measured, concurrency))

    def _endless_conversations(
        self, builder: ConversationBuilder, rng: Rng, may_be_cached: bool
    ) -> Iterator[_Conversation]:
        """Yield the turns of each dialogue of the dataset that fits the context, in a cycle.

        Unless `reuse_prompts` is set, dialogues that the server may have cached get a few random
        words before them. All those of one pass get the same words, so that they still share the
        prefixes that they shared in the file.
        """
        for pass_number in itertools.count():
            is_first_pass = pass_number == 0
            prefix = ""
            if (may_be_cached or not is_first_pass) and not self._sweep.reuse_prompts:
                words = rng.choice(self._vocabulary.words, _RANDOM_PREFIX_WORDS)
                prefix = "".join(f"{word} " for word in words)
            has_usable_row = False
            for row in self._rows:
                if turns := self._turns(row, builder, prefix):
                    has_usable_row = True
                    yield turns
                elif is_first_pass:
                    self.rows_too_long += 1
            if not has_usable_row:
                message = f"no row fits the servers' context of {self._context_length} tokens"
                remedy = "Relaunch with a higher limits.context_length, or lower --osl."
                origin = Origin(str(self._sweep.dataset))
                raise InputError.of("request-too-long", message, remedy, origin)

    def _turns(self, row: Dialogue, builder: ConversationBuilder, prefix: str) -> _Conversation:
        """Return a dialogue's turns, one for each request, as far as they fit in the context.

        `prefix` is put before the dialogue's first message.
        """
        messages, question_indexes = self._messages(row, builder)
        if prefix:
            first = next(message for message in messages if message.spans)
            first.spans.insert(0, builder.add_text(prefix))
        turns = []
        start = 0
        prompt_tokens = self._vocabulary.overhead
        for index in question_indexes:
            new_messages = [message for message in messages[start : index + 1] if message.spans]
            prompt_tokens += sum(
                message.tokens + _TEMPLATE_TOKENS_PER_MESSAGE for message in new_messages
            )
            # The length that a row states is that of its last answer. An earlier answer is asked to
            # be as long as the row's own answer at that place.
            has_answer = index + 1 < len(messages) and messages[index + 1].speaker == "assistant"
            answer_tokens = messages[index + 1].tokens if has_answer else 0
            if index == question_indexes[-1]:
                output_tokens = row.output_tokens or answer_tokens or self._sweep.osl
            else:
                output_tokens = answer_tokens or row.output_tokens or self._sweep.osl
            if self._context_length and prompt_tokens + output_tokens > self._context_length:
                break
            turns.append(Turn(new_messages, output_tokens))
            start = index + 1
        return turns

    def _messages(
        self, row: Dialogue, builder: ConversationBuilder
    ) -> tuple[list[Message], list[int]]:
        """Return a dialogue's messages, and the indexes of the user's that each end a request."""
        texts = [(speaker, text) for speaker, text in row.messages if text.strip()]
        from_user = [index for index, (speaker, _) in enumerate(texts) if speaker == "user"]
        # Several messages in a row from the user are one question.
        questions = [index for index in from_user if index + 1 not in from_user]
        turns = self._sweep.turns
        questions = questions[-turns:] if row.is_one_request else questions[:turns]
        messages = []
        for index, (speaker, text) in enumerate(texts[: questions[-1] + 2]):
            # A row of ShareGPT may begin in the middle of an answer, which is left out.
            is_stray = not row.is_one_request and speaker == "assistant" and index < questions[0]
            messages.append(Message(speaker, [] if is_stray else [builder.add_text(text)]))
        return messages, questions


def _take_turns(conversations: Iterator[_Conversation], count: int) -> list[_Conversation]:
    """Take conversations until they have `count` turns in all. The last may be cut short."""
    taken = []
    while count > 0:
        turns = next(conversations)[:count]
        taken.append(turns)
        count -= len(turns)
    return taken
