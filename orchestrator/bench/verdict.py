"""Whether a point's figures may be quoted, and why not."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

MAX_FAILED_FRACTION = 0.01


class Verdict(NamedTuple):
    verdict: Literal["valid", "unverified", "invalid"]
    reasons: list[str]


def judge(
    figures: Mapping[str, Any],
    examples: Mapping[str, str],
    lost: Sequence[str],
    benchmark_only: Sequence[str],
) -> Verdict:
    invalid = list(lost)
    if figures["failed"] > MAX_FAILED_FRACTION * figures["num_prompts"]:
        causes = "; ".join(
            f"{count} x {cause}" + (f" ({examples[cause]})" if examples.get(cause) else "")
            for cause, count in figures["failures"].items()
        )
        invalid.append(f"{figures['failed']} of {figures['num_prompts']} requests failed: {causes}")
    elif (peak := figures["peak_concurrency"]) < (wanted := figures["max_concurrency"]):
        invalid.append(f"at most {peak} requests were in flight, not {wanted}")
    if invalid:
        return Verdict("invalid", invalid)
    if benchmark_only:
        return Verdict("unverified", [f"the text means nothing with {', '.join(benchmark_only)}"])
    return Verdict("unverified", ["the text was not checked"])
