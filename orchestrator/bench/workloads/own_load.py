"""A workload that orch's own load generator sends: a warm-up, and then what is measured."""

import re
from abc import abstractmethod
from collections import Counter

from orchestrator.bench.attempt import Attempt
from orchestrator.bench.load.generator import Measurement, choose_process_count
from orchestrator.bench.load.messages import HANG_CAUSES, Batch
from orchestrator.bench.observers import Observer, Stage
from orchestrator.bench.tokenization.vocabulary import TemplateUse
from orchestrator.bench.traffic.batches import Batches
from orchestrator.bench.workloads.base import Workload
from orchestrator.progress.events import Progress
from orchestrator.results import Point, Reason
from orchestrator.results.verdict import describe_failures, judge_client, judge_traffic
from orchestrator.spec.plan.secrets import mask

MOST_PROCESSES = 16
_LOOPBACK = re.compile(r"https?://(127\.|localhost|\[::1)")


class OwnLoad(Workload):
    @property
    def template_use(self) -> TemplateUse:
        if self.sweep.endpoint == "chat":  # the server applies it, and only its length is needed
            return "never" if self.sweep.chat_template is False else "if any"
        return "always" if self.sweep.chat_template else "never"

    @abstractmethod
    def batches(self, attempt: Attempt) -> Batches: ...

    def run(self, attempt: Attempt, observer: Observer) -> Measurement:
        concurrency = attempt.concurrency
        label = f"concurrency {attempt.slot.load_level}"
        attempt.show(Progress(f"{label}, making prompts"))
        batches = self.batches(attempt)
        observer.begin(
            Stage(is_measured=False, is_full=len(batches.warmup.requests) >= concurrency)
        )
        warmup = self._send(attempt, observer, batches.warmup, None, f"{label}, warm-up")
        attempt.notes += _note_failures(attempt, warmup, "warm-up request")
        observer.begin(Stage(is_measured=True))
        measurement = self._send(attempt, observer, batches.measured, warmup, label)
        _note_failures(attempt, measurement, "request")
        return measurement

    def judge(self, point: Point) -> list[Reason]:
        sweep, is_enough = self.sweep, point.num_prompts >= point.max_concurrency * self.sweep.turns
        has_pauses = sweep.turns > 1 and sweep.think_time > 0 and is_enough
        return [*judge_traffic(point, has_pauses=has_pauses), *judge_client(point)]

    def _send(
        self,
        attempt: Attempt,
        observer: Observer,
        batch: Batch,
        warmup: Measurement | None,
        label: str,
    ) -> Measurement:
        if attempt.must_stop() or not batch.requests:
            return Measurement.unsent(batch)

        def carry_on(finished: int, seconds: float) -> bool:
            observer.tick(finished, seconds)
            attempt.show(Progress(label, finished, len(batch.requests)))
            return not attempt.must_stop()

        shares_machine = bool(_LOOPBACK.match(attempt.server.url))
        cores = min(attempt.generator.cores - shares_machine, MOST_PROCESSES)
        processes = self.sweep.processes or choose_process_count(batch.concurrency, warmup, cores)
        return attempt.send(batch, processes, carry_on)


def _note_failures(attempt: Attempt, measurement: Measurement, what: str) -> list[Reason]:
    """Gives a note on any that failed. If every request hung, it stops the sweep instead."""
    failures = (outcome.failure for outcome in measurement.outcomes)
    causes = Counter(cause for cause in failures if cause not in ("not sent", "stopped"))
    succeeded = causes.pop("", 0)
    if not causes or attempt.must_stop():
        return []
    examples = {k: mask(text, attempt.server.secrets) for k, text in measurement.examples.items()}
    how_many = "at least one" if succeeded else "every"
    text = f"{how_many} {what} failed: {describe_failures(causes, examples)}"
    if succeeded or HANG_CAUSES.isdisjoint(causes):
        return [Reason("note", "some-failed" if succeeded else "all-failed", text)]
    attempt.stop_sweep("all-hung", text)
    return []
