"""Requests from the user's own file."""

from pathlib import PurePath

import msgspec

from orchestrator.bench.attempt import Attempt
from orchestrator.bench.load.generator import Measurement
from orchestrator.bench.observers import Observer
from orchestrator.bench.observers.cache import PlannedCache
from orchestrator.bench.tokenization.vocabulary import Vocabulary
from orchestrator.bench.traffic.batches import Batches
from orchestrator.bench.traffic.dataset import dataset_of
from orchestrator.bench.traffic.dialogues import Dialogues
from orchestrator.bench.traffic.mooncake import own_rate, trace_batches
from orchestrator.bench.traffic.rows import Traced
from orchestrator.bench.workloads.own_load import OwnLoad
from orchestrator.results import Point, Reason
from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.plan import Plan
from orchestrator.spec.target import Target


class FromDataset(OwnLoad):
    observers = (PlannedCache,)

    def refuse_unfit(self, plan: Plan | None, *, here: bool) -> None:
        if self.sweep.shared_prefix:
            message, remedy = (
                "does not go with a dataset",
                "Remove it. The rows say what they share.",
            )
            raise InputError.of("bad-value", message, remedy, Origin("sweep.shared_prefix"))
        dataset, context = dataset_of(self.sweep), plan.context_length if plan else None
        if dataset.trace and not _fitting(dataset.trace, context):
            message = f"no row fits the servers' context of {context} tokens"
            remedy = "Relaunch with a higher limits.context_length."
            raise InputError.of(
                "request-too-long", message, remedy, Origin(str(self.sweep.dataset))
            )

    def refuse_unbuildable(self, vocabulary: Vocabulary, plan: Plan | None) -> None:
        if plan and (rows := dataset_of(self.sweep).dialogues):
            one = self.sweep.model_copy(update={"num_prompts": 1, "warmups": 0})
            dialogues = Dialogues(rows, one, vocabulary, plan.context_length)
            dialogues.batches(1, Target("", ""), 1, may_be_cached=False)

    def batches(self, attempt: Attempt) -> Batches:
        sweep, dataset, (concurrency, _, repeat) = self.sweep, dataset_of(self.sweep), attempt.slot
        context = attempt.server.plan.context_length if attempt.server.plan else None
        if dataset.trace:
            rows = _fitting(first := dataset.trace[: sweep.num_prompts], context)
            too_long = len(first) - len(rows)
            rows = rows if sweep.timestamps else rows[: sweep.measured_count(concurrency)]
            if sweep.timestamps and not sweep.request_rate and not own_rate(rows):
                text = (
                    "the trace's rows have no timestamps that differ, so they go in a closed loop"
                )
                attempt.notes.append(Reason("note", "untimed-trace", text))
            batches = trace_batches(
                rows, sweep, concurrency, attempt.vocabulary, attempt.target, repeat
            )
        else:
            dialogues = Dialogues(dataset.dialogues, sweep, attempt.vocabulary, context)
            # Somebody else's server gets the rows as they are at first, and its hits are judged.
            is_warm = not (attempt.is_flushed or (attempt.is_first and not attempt.server.plan))
            batches = dialogues.batches(concurrency, attempt.target, repeat, may_be_cached=is_warm)
            attempt.are_prompts_new = is_warm  # Only then is each row given a new beginning.
            too_long = dialogues.too_long
        left_out = {f"of those drawn are longer than the context of {context}": too_long}
        for why, count in (left_out | {"ask nothing": dataset.without_a_question}).items():
            if count:
                attempt.notes.append(
                    Reason("note", "rows-left-out", f"{count} rows {why}, and were left out")
                )
        return batches

    def run(self, attempt: Attempt, observer: Observer) -> Measurement:
        """Text that is joined or framed has no exact length, so the server's count is believed."""
        measurement = super().run(attempt, observer)
        for request, outcome in zip(measurement.batch.requests, measurement.outcomes, strict=True):
            request.input_tokens = outcome.input_tokens or request.input_tokens
        return measurement

    def described(self, point: Point) -> Point:
        name, digest = PurePath(str(self.sweep.dataset)).name, dataset_of(self.sweep).digest
        lengths = {"isl": 0, "osl": 0, "range_ratio": None}
        return msgspec.structs.replace(point, **lengths, dataset=name, dataset_digest=digest)


def _fitting(rows: list[Traced], context: int | None) -> list[Traced]:
    return [row for row in rows if not context or row.input_length + row.output_length < context]
