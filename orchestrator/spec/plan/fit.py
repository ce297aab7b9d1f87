"""What a group's GPUs are predicted to hold, and what its engine then reports."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fit:
    """Sizes are for one GPU, and tokens for one DP rank. What is not known is None."""

    weights_gib: float
    weights_format: str
    kv_format: str
    kv_bytes_per_token: float
    page_tokens: int
    request_tokens: int  # the mean length that one of the sweep's requests reaches in this role
    gpu_memory_gib: float | None = None
    memory_fraction: float | None = None
    kv_gib: float | None = None
    kv_tokens: int | None = None
    kv_tokens_range: tuple[int, int] | None = None
    requests: int | None = None  # So many fit in the caches of all the role's workers at once.
    running_limit: int | None = None  # The workers' own limit on requests, if one is set.
    is_default_fraction: bool = False
    remark: str = ""  # It says why the tokens do not divide into the requests, if they do not.
    unmodelled: tuple[str, ...] = ()  # With any of these, the figures are a rough guide only.


@dataclass(frozen=True)
class Capacity:
    """The KV tokens of one DP rank of a worker that has started."""

    worker: str
    role: str
    reported: int
    predicted: int | None = None
