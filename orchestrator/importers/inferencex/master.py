"""The shape of one key of InferenceX's master config."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from orchestrator.importers.source import Foreign, line
from orchestrator.spec.diagnostics import Origin
from orchestrator.spec.schema.values import MAX_CONCURRENCY, Concurrencies, Text, whole_number
from orchestrator.spec.yaml.node import YamlNode

FIXED, AGENTIC = "fixed-seq-len", "agentic-coding"

_Count = Annotated[int, whole_number(1, 1 << 22)]
_Width = Annotated[int, whole_number(1, MAX_CONCURRENCY)]


class Component(Foreign):
    name: Text
    version: Text | None = None


class Stack(Foreign):
    """A key or a row may name these. They label the results, and reach no launch."""

    router: Component | None = None
    transfer: Text | None = Field(None, alias="kv-p2p-transfer")


class Workers(Foreign):
    # An aggregated row has its workers under prefill, and 0 under decode.
    count: Annotated[int, whole_number(0, 1 << 22)] = Field(1, alias="num-worker")
    tp: _Count
    ep: _Count = 1
    pp: _Count = 1
    dcp: _Count = Field(1, alias="dcp-size")
    pcp: _Count = Field(1, alias="pcp-size")
    dp_attention: bool = Field(False, alias="dp-attn")
    settings: list[Text] = Field([], alias="additional-settings")


class Row(Stack):
    prefill: Workers
    decode: Workers
    listed: Concurrencies = Field([], alias="conc-list")
    start: _Width | None = Field(None, alias="conc-start")
    end: _Width | None = Field(None, alias="conc-end")
    speculation: Text = Field("none", alias="spec-decoding")


class AgenticRow(Row):
    offloading: Text = Field("none", alias="kv-offloading")
    offloader: Component | None = Field(None, alias="kv-offload-backend")


class Lengths(Foreign):
    isl: _Count
    osl: _Count
    space: list[Row] = Field(alias="search-space")


class Sessions(Foreign):
    dram_share: Text | None = Field(None, alias="dram-utilization")
    space: list[AgenticRow] = Field(alias="search-space")


class Scenarios(Foreign):
    lengths: list[Lengths] = Field([], alias="fixed-seq-len")
    sessions: list[Sessions] = Field([], alias="agentic-coding")


class Config(Stack):
    image: Text
    model: Text
    prefix: Text = Field("unknown", alias="model-prefix")
    runner: Text = "unknown"
    precision: Text = "unknown"
    framework: Text
    multinode: bool = True
    disagg: bool = True
    scenarios: Scenarios = Scenarios.model_construct()
    older: list[Lengths] = Field([], alias="seq-len-configs")

    @property
    def model_name(self) -> str:
        return self.model.rpartition("/")[2]


def fixed_rows(config: Config, node: YamlNode) -> Iterator[tuple[tuple[int, int], Row, Origin]]:
    """Yields each row of fixed lengths, with its input and output lengths and its line."""
    places = {("seq-len-configs",): config.older, ("scenarios", FIXED): config.scenarios.lengths}
    for path, entries in places.items():
        for n, lengths in enumerate(entries):
            for m, row in enumerate(lengths.space):
                yield (lengths.isl, lengths.osl), row, line(node, *path, n, "search-space", m)


def agentic_rows(config: Config, node: YamlNode) -> Iterator[tuple[None, Row, Origin]]:
    for n, sessions in enumerate(config.scenarios.sessions):
        for m, row in enumerate(sessions.space):
            yield None, row, line(node, "scenarios", AGENTIC, n, "search-space", m)
