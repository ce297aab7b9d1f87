"""Whether a point's figures may be quoted, and why not."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

MAX_FAILED_FRACTION = 0.01
LEAST_CONCURRENCY_FRACTION = 0.95
SATURATED_CORE = 0.95
SATURATED_LAG_MS = 20
SATURATED_LAG_FRACTION = 0.1  # of the mean TTFT
INPUT_TOLERANCE = 0.05
TRUNCATED_FRACTION = 0.5


@dataclass
class Evidence:
    """Sentences, by what they do to the verdict."""

    invalid: list[str] = field(default_factory=list)
    unverified: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def verdict(self) -> dict[str, Any]:
        name = "invalid" if self.invalid else "unverified" if self.unverified else "valid"
        reasons = list(dict.fromkeys(self.invalid or self.unverified))
        return {"verdict": name, "reasons": reasons, "notes": self.notes}

    def weigh(
        self, figures: Mapping[str, Any], examples: Mapping[str, str], simulated: bool
    ) -> None:
        failed, total = figures["failed"], figures["num_prompts"]
        if failed:
            causes = describe_failures(figures["failures"], examples)
            weight = self.invalid if failed > MAX_FAILED_FRACTION * total else self.notes
            weight.append(f"{failed} of {total} requests failed: {causes}")
        if total > 1 and figures.get("blank") == total - failed > 0:
            self.invalid.append("no answer had any text, so there is no first token to time")
        if "trace" in figures:  # its sessions pause, so they are seldom all in flight
            return
        peak, wanted = figures["peak_concurrency"], figures["max_concurrency"]
        if figures["request_rate"] != "inf":
            if peak >= wanted:
                self.notes.append(f"arrivals were held back by the limit of {wanted} in flight")
        elif peak < LEAST_CONCURRENCY_FRACTION * wanted and not self.invalid:
            self.invalid.append(f"concurrency {wanted} was never reached: the most was {peak}")
        if saturation := _saturation(figures):
            (self.notes if simulated else self.invalid).append(saturation)
        asked, seen = figures["requested"]["mean_input"], figures["achieved"]["mean_input"]
        if seen and abs(seen - asked) > INPUT_TOLERANCE * asked + 2:
            # The throughput would count input that the server never read.
            (self.invalid if seen < asked * TRUNCATED_FRACTION - 2 else self.notes).append(
                f"the server counted {seen:.0f} input tokens for the {asked:.0f} sent"
            )


def describe_failures(counts: Mapping[str, int], examples: Mapping[str, str]) -> str:
    return "; ".join(
        f"{count} x {cause}" + (f" ({examples[cause]})" if examples.get(cause) else "")
        for cause, count in counts.items()
    )


def _saturation(figures: Mapping[str, Any]) -> str:
    client = figures["client"]
    lag, core = client["mean_lag_ms"], client["busiest_core"]
    is_late = lag > max(SATURATED_LAG_MS, SATURATED_LAG_FRACTION * figures["mean_ttft_ms"])
    # In a very short point, writing the first requests is most of the work.
    if is_late or (core > SATURATED_CORE and figures["duration"] > 1):
        return (
            f"the client was saturated ({core:.0%} of a core, {lag:.0f} ms late on average): "
            "raise --processes, or run it on a node with --client-host"
        )
    return ""
