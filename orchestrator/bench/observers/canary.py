"""Checks the server's text with the canary, which is a few questions with known answers."""

from concurrent.futures import Future
from dataclasses import asdict, replace

from orchestrator.bench.attempt import Attempt, Evidence, Observer, Stage
from orchestrator.bench.load.generator import Measurement
from orchestrator.deploy.checks.canary import Round, ask_round
from orchestrator.results import Point, Reason
from orchestrator.spec.plan.secrets import mask

# Below this concurrency the canary would shift the figures, so it is asked during the warm-up.
MIN_CONCURRENCY_WHILE_MEASURING = 32
SECONDS_BETWEEN_ROUNDS = 60


class CanaryCheck(Observer):
    """Asks questions with known answers before a sweep, and again under each point's traffic."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._reason_to_skip = _reason_to_skip(attempt)
        self._rounds: list[Future[Round]] = []
        self._next_round_at: float | None = None  # In seconds since the stage began.
        self._had_full_warmup = False

    def start(self) -> None:
        if not self.attempt.is_first or self._reason_to_skip:
            return
        self._start_round("before the sweep")
        for round_ in self._wait_for_rounds():
            if round_.failure:
                self.attempt.stop_sweep("canary-failed", round_.failure)

    def begin_stage(self, stage: Stage) -> None:
        self._wait_for_rounds()
        if stage.is_measured:
            is_busy_enough = self.attempt.concurrency >= MIN_CONCURRENCY_WHILE_MEASURING
            should_ask = is_busy_enough or not self._had_full_warmup
        else:
            self._had_full_warmup = stage.reaches_concurrency
            should_ask = stage.reaches_concurrency
        self._next_round_at = 0 if should_ask and not self._reason_to_skip else None

    def tick(self, finished: int, seconds: float) -> None:
        if self._next_round_at is not None and seconds >= self._next_round_at:
            self._next_round_at = seconds + SECONDS_BETWEEN_ROUNDS
            self._start_round("under load")

    def finish(self, point: Point, measurement: Measurement) -> Evidence:
        rounds = self._wait_for_rounds()
        failures = [round_.failure for round_ in rounds if round_.failure]
        doubts = [round_.doubt for round_ in rounds if round_.doubt]
        reasons = [Reason("invalid", "canary-failed", failures[0])] if failures else []
        reasons += [Reason("unverified", "canary-cut-off", doubt) for doubt in doubts]
        if self._reason_to_skip:
            reasons.append(self._reason_to_skip)
        return Evidence(reasons, {"canary": [asdict(round_) for round_ in rounds]})

    def _start_round(self, when: str) -> None:
        """Ask the known-answer questions in the background, unless the last set is unanswered."""
        if all(future.done() for future in self._rounds):
            self._rounds.append(self.attempt.tasks.start(self._ask, when))

    def _ask(self, when: str) -> Round:
        attempt, server = self.attempt, self.attempt.server
        round_ = ask_round(attempt.sweep.canary, attempt.target, server.http, when)
        # An error message may quote the API key.
        answers = [
            replace(answer, text=mask(answer.text, server.secrets)) for answer in round_.answers
        ]
        return replace(round_, answers=answers)

    def _wait_for_rounds(self) -> list[Round]:
        """Wait for the model to answer the known-answer questions, and return each finished set."""
        self.attempt.wait_for(self._rounds, "waiting for the canary's answers")
        return [future.result() for future in self._rounds if future.done()]


def _reason_to_skip(attempt: Attempt) -> Reason | None:
    """Return why this server's text will not be checked, or None if it will be."""
    plan = attempt.server.plan
    if attempt.server.has_random_text:
        return Reason(
            "unverified",
            "no-canary",
            "the answers were not checked, because Dynamo's mock workers generate random text",
        )
    if plan and plan.benchmark_only:
        text = f"the generated text is meaningless with {', '.join(plan.benchmark_only)}"
        return Reason("unverified", "benchmark-only", text)
    if not attempt.sweep.canary.enabled:
        return Reason("unverified", "no-canary", "the generated text was not checked (--no-canary)")
    return None
