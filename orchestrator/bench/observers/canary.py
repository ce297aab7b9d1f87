"""Asks the canary's questions before a sweep and beside its load."""

from concurrent.futures import Future
from dataclasses import asdict, replace

from orchestrator.bench.attempt import Attempt
from orchestrator.bench.load.generator import Measurement
from orchestrator.bench.observers.base import Evidence, Observer, Stage
from orchestrator.deploy.checks.canary import Round, ask_round
from orchestrator.results import Point, Reason
from orchestrator.spec.plan.secrets import mask

# Below this concurrency the canary would shift the figures, so it is asked during the warm-up.
LEAST_CONCURRENCY_UNDER_LOAD = 32
ROUND_SECONDS = 60


class CanaryObserver(Observer):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._excuse = _why_unjudged(attempt)
        self._rounds: list[Future[Round]] = []
        self._next_round: float | None = None  # seconds into the stage
        self._had_full_warmup = False

    def start(self) -> None:
        if self.attempt.is_first and not self._excuse:
            self._ask("before the sweep")
            for failure in filter(None, (found.failure for found in self._answers())):
                self.attempt.stop_sweep("canary-failed", failure)

    def begin(self, stage: Stage) -> None:
        self._answers()
        if stage.is_measured:
            is_wanted = (
                self.attempt.concurrency >= LEAST_CONCURRENCY_UNDER_LOAD
                or not self._had_full_warmup
            )
        else:
            is_wanted = self._had_full_warmup = stage.is_full
        self._next_round = 0 if is_wanted and not self._excuse else None

    def tick(self, finished: int, seconds: float) -> None:
        if self._next_round is not None and seconds >= self._next_round:
            self._next_round = seconds + ROUND_SECONDS
            self._ask("under load")

    def stop(self, point: Point, measurement: Measurement) -> Evidence:
        rounds = self._answers()
        reasons = [Reason("invalid", "canary-failed", r.failure) for r in rounds if r.failure][:1]
        reasons += [Reason("unverified", "canary-cut-off", r.doubt) for r in rounds if r.doubt]
        reasons += [self._excuse] if self._excuse else []
        return Evidence(reasons, {"canary": list(map(asdict, rounds))})

    def _ask(self, when: str) -> None:
        attempt = self.attempt

        def ask() -> Round:
            found = ask_round(attempt.sweep.canary, attempt.target, attempt.server.http, when)
            secrets = attempt.server.secrets  # an error may quote the key
            answers = [replace(each, text=mask(each.text, secrets)) for each in found.answers]
            return replace(found, answers=answers)

        if all(asked.done() for asked in self._rounds):
            self._rounds.append(attempt.tasks.start(ask))

    def _answers(self) -> list[Round]:
        self.attempt.wait_for(self._rounds, "waiting for the canary's answers")
        return [asked.result() for asked in self._rounds if asked.done()]


def _why_unjudged(attempt: Attempt) -> Reason | None:
    if attempt.server.has_random_text:
        return Reason("unverified", "no-canary", "a mocker's text is random, so it was not checked")
    if (plan := attempt.server.plan) and plan.benchmark_only:
        text = f"the text means nothing with {', '.join(plan.benchmark_only)}"
        return Reason("unverified", "benchmark-only", text)
    if not attempt.sweep.canary.enabled:
        return Reason("unverified", "no-canary", "the text was not checked (--no-canary)")
    return None
