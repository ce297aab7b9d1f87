"""Random prompts of set lengths, which may share a prefix or form conversations."""

from orchestrator.bench.attempt import Attempt
from orchestrator.bench.observers.cache import PlannedCache
from orchestrator.bench.observers.expected import ExpectedFigures
from orchestrator.bench.observers.input_count import InputCount
from orchestrator.bench.tokenization.vocabulary import Vocabulary
from orchestrator.bench.traffic.batches import Batches, build_batches, refuse_unbuildable
from orchestrator.bench.traffic.conversations import conversation_batches, room_for_a_turn
from orchestrator.bench.workloads.own_load import OwnLoad
from orchestrator.spec.diagnostics import InputError, Origin
from orchestrator.spec.plan import Plan


class RandomPrompts(OwnLoad):
    observers = (InputCount, PlannedCache, ExpectedFigures)

    @property
    def _shares_text(self) -> bool:
        return bool(self.sweep.shared_prefix) or self.sweep.turns > 1

    def refuse_unfit(self, plan: Plan | None, *, here: bool) -> None:
        isl, osl = self.sweep.isl, self.sweep.osl
        if plan and plan.context_length and isl + osl > plan.context_length:
            raise InputError.of(
                "request-too-long",
                f"{isl} in + {osl} out does not fit the servers' context of "
                f"{plan.context_length} tokens",
                "Lower --isl or --osl, or relaunch with a higher limits.context_length.",
            )
        if self._shares_text and self.sweep.prompts != "words":
            message = "a shared prefix and turns are made only of words"
            raise InputError.of(
                "bad-value", message, "Pass --prompts words.", Origin("sweep.prompts")
            )

    def refuse_unbuildable(self, vocabulary: Vocabulary, plan: Plan | None) -> None:
        refuse_unbuildable(self.sweep, vocabulary)
        room_for_a_turn(self.sweep, vocabulary)

    def batches(self, attempt: Attempt) -> Batches:
        build, slot = conversation_batches if self._shares_text else build_batches, attempt.slot
        return build(self.sweep, slot.concurrency, attempt.vocabulary, attempt.target, slot.repeat)
