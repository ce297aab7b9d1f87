"""Checks that the server read as many tokens as were sent."""

from orchestrator.bench.load.generator import Measurement
from orchestrator.bench.observers.base import Evidence, Observer
from orchestrator.progress.events import Progress
from orchestrator.results import Point
from orchestrator.results.verdict import is_input_unexplained, judge_input


class InputCount(Observer):
    def stop(self, point: Point, measurement: Measurement) -> Evidence:
        if measurement.batch.has_messages and self.attempt.sweep.turns > 1:
            return Evidence()  # The server's template adds tokens to each message.
        needs_probe = is_input_unexplained(point, 0) and not self.attempt.must_stop()
        return Evidence(list(judge_input(point, self._template_tokens() if needs_probe else 0)))

    def _template_tokens(self) -> int:
        """Measures the tokens that the server adds to every prompt, by sending it one word."""
        self.attempt.show(Progress("measuring the server's chat template"))
        request, outcome = self.attempt.probe(words=1, osl=1)
        return outcome.input_tokens - request.input_tokens if outcome.input_tokens else 0
