"""What a workload and its observers share while one point is measured."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

from orchestrator.bench.first_tokens import set_first_tokens, tokens_in_first_chunk
from orchestrator.bench.load.generator import LoadGenerator, Measurement, ShouldContinue
from orchestrator.bench.load.messages import Batch, Outcome, Request
from orchestrator.bench.server import Server
from orchestrator.bench.tokenization.vocabulary import Vocabulary
from orchestrator.bench.traffic.batches import short_request
from orchestrator.progress.events import Progress
from orchestrator.progress.reporter import Show
from orchestrator.progress.tasks import TaskGroup
from orchestrator.results import Reason
from orchestrator.results.schema.point import Slot
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.schema.sweep import Sweep
from orchestrator.spec.target import Target

PROBE_SECONDS = 25


@dataclass
class Attempt:
    server: Server
    sweep: Sweep
    vocabulary: Vocabulary
    folder: RunFolder
    slot: Slot
    is_first: bool  # whether this is the first point that the sweep measures
    generator: LoadGenerator  # it starts no process until it is used
    tasks: TaskGroup
    show: Show
    notes: list[Reason] = field(default_factory=list)
    reasons_to_stop: list[Reason] = field(default_factory=list)  # any of these ends the sweep
    is_flushed: bool = False  # whether the servers' prefix caches were emptied for it
    are_prompts_new: bool = True  # This is false if the server may have seen a dataset's rows.

    @property
    def concurrency(self) -> int:
        return self.slot.concurrency

    @property
    def target(self) -> Target:
        server, sweep = self.server, self.sweep
        is_chat = sweep.endpoint == "chat" or bool(sweep.trace)
        return Target(
            server.url,
            server.model,
            server.api_key,
            is_chat,
            sweep.stall_timeout,
            sweep.keep_alive,
            server.other_urls,
            server.chat_fields,
        )

    def stop_sweep(self, code: str, why: str) -> None:
        self.reasons_to_stop.append(Reason("invalid", code, why))

    def must_stop(self) -> bool:
        self.tasks.check()
        if losses := [x for x in self.server.losses() if x not in self.reasons_to_stop]:
            self.reasons_to_stop += losses
            self.show(Progress(f"stopping, since {self.reasons_to_stop[0].text}"))
        return bool(self.reasons_to_stop)

    def wait_for(self, futures: Sequence[Future[Any]], step: str) -> None:
        """Gives up if a worker is lost, since its requests may hang for an hour."""
        while wait(futures, timeout=0.1).not_done and not self.must_stop():
            self.show(Progress(step))

    def is_simulated(self, measurement: Measurement) -> bool:
        return self.server.simulated or any(report.simulated for report in measurement.reports)

    def send(self, batch: Batch, processes: int, carry_on: ShouldContinue) -> Measurement:
        """Send the batch, and then count the tokens that came with each answer's first text."""
        measurement = self.generator.run(batch, processes, carry_on)
        # The simulator's words are not the tokenizer's, and a busy machine runs its steps together.
        if not self.is_simulated(measurement):
            for outcome in measurement.outcomes:
                set_first_tokens(outcome, tokens_in_first_chunk(outcome, self.vocabulary))
        return measurement

    def probe(self, words: int, osl: int) -> tuple[Request, Outcome]:
        """Sends one short request, which is in no figure."""
        batch = short_request(self.sweep, self.vocabulary, self.target, words, osl)
        measurement = self.send(batch, 1, lambda _, seconds: seconds < PROBE_SECONDS)
        return batch.requests[0], measurement.outcomes[0]
