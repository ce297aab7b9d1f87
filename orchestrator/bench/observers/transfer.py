"""Checks that decode got its prompts from prefill, for an engine that would answer either way."""

from collections.abc import Sequence
from concurrent.futures import Future

from orchestrator.adapters.engines.base import PromptTokens
from orchestrator.bench.load.generator import Measurement
from orchestrator.bench.observers.base import Evidence, Observer
from orchestrator.bench.observers.prompt_counts import PromptCounts, prompt_counts
from orchestrator.deploy.checks.transfer import prompt_tokens, transfer_since
from orchestrator.results import Point, Reason
from orchestrator.results.schema.telemetry import Bottleneck

IDLE_SHARE = 0.05  # of the input. Health checks and the canary give an idle worker a few tokens.


class TransferProof(Observer):
    _before: Future[dict[str, PromptTokens]] | None = None

    def start(self) -> None:
        if probes := self.attempt.server.probes:
            self._before = self.attempt.tasks.start(prompt_tokens, probes)
            self.attempt.wait_for([self._before], "reading the workers' counters")

    def stop(self, point: Point, measurement: Measurement) -> Evidence:
        if not point.completed or self.attempt.must_stop():
            return Evidence()
        reason = self._fault(point)
        if not reason:
            return Evidence()
        if reason.effect != "invalid":
            return Evidence([reason])
        # Any advice on the bottleneck would be for a layout that did not run.
        bottleneck = Bottleneck("unknown", "invalid-point", "Decode did prefill's work.")
        return Evidence([reason], {"bottleneck": bottleneck})

    def _fault(self, point: Point) -> Reason | None:
        probes = self.attempt.server.probes
        if probes and self._before:
            problem = transfer_since(probes, self._before.result())
            return Reason("invalid", *problem) if problem else None
        prefills = prompt_counts(self.attempt, point, "prefill")
        decodes = prompt_counts(self.attempt, point, "decode")
        return judge_transfer(prefills, decodes, point.total_input_tokens or 0)


def judge_transfer(
    prefills: Sequence[PromptCounts], decodes: Sequence[PromptCounts], input_tokens: int
) -> Reason | None:
    """Judge the workers that --metrics names, which may be only some of the deployment's."""
    negligible = IDLE_SHARE * input_tokens
    is_prefill_idle = bool(prefills) and sum(worker.handled for worker in prefills) < negligible
    if is_prefill_idle and not decodes:
        text = (
            "prefill served nothing, by the metrics that were named: "
            "give --metrics for every prefill and decode worker"
        )
        return Reason("unverified", "prefill-idle", text)
    for worker in decodes:
        if worker.computed <= max(worker.handled / 2, negligible / len(decodes)):
            continue
        text = (
            f"{worker.worker} computed the prompts itself "
            f"({worker.computed:.0f} of its {worker.handled:.0f} prompt tokens)"
        )
        if is_prefill_idle:
            return Reason("invalid", "no-transfer", f"prefill served nothing, and {text}")
        # An engine that does not count transferred tokens apart counts them as computed.
        if worker.transferred is not None:
            return Reason("invalid", "no-transfer", text)
    return None
