"""Arguments that several commands share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from orchestrator.api.arguments import InputKeywords
    from orchestrator.spec.loading.overrides import Override

_CLUSTER_HELP = (
    "Default: $ORCH_CLUSTER, ./cluster.yaml, then ~/.config/orch/cluster.yaml. `none` uses no file."
)
SLO_HELP = "What a point must meet to be ranked, such as p99_ttft:2000,median_interactivity:30."
_SET_HELP = "Override a key, such as decode.workers=2 or sweep.seed=1. Repeatable."

Topology = Annotated[
    str,
    Argument(
        help="A topology or suite file, a shipped one's name, or a run's folder.",
        show_default=False,
    ),
]
Cluster = Annotated[Path | None, Option("--cluster", metavar="FILE", help=_CLUSTER_HELP)]
Conc = Annotated[str | None, Option("--conc", metavar="LIST", help="Such as 128,256,512.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=YAML", help=_SET_HELP)]
Sim = Annotated[
    bool, Option("--sim", help="Rehearse with a simulated engine behind the real router.")
]
Eval = Annotated[
    bool, Option("--eval", help="First launch it in accuracy mode, and evaluate that.")
]
Strict = Annotated[bool, Option("--strict", help="Fail on warnings too.")]
NoPreflight = Annotated[bool, Option("--no-preflight", help="Skip the nodes' checks.")]
Name = Annotated[str | None, Option("--name", help="Which deployment, if several are up.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout.")]
Out = Annotated[
    Path | None, Option("--out", metavar="DIR", help="Default: a new one in ./results.")
]
Resume = Annotated[
    bool, Option("--resume", help="Measure only what --out, or the last run, lacks.")
]


@dataclass(frozen=True)
class InputOptions:
    cluster: Cluster = None
    hosts: Annotated[
        str | None, Option("--hosts", metavar="LIST|FILE", help="In place of the cluster file's.")
    ] = None
    transport: Annotated[
        str | None, Option(metavar="ssh|slurm|local", help="In place of the cluster file's.")
    ] = None
    conc: Conc = None
    set_: Set = None
    entry: Annotated[
        str | None, Option(metavar="NAME", help="Only a suite's entries with this in their name.")
    ] = None

    def where(self, *more: "Override") -> "InputKeywords":
        return {
            "set": [*overrides(self.set_, self.conc), *more],
            "entry": self.entry,
            "cluster": self.cluster,
            "hosts": self.hosts,
            "transport": self.transport,
        }


@dataclass(frozen=True)
class LaunchSwitches:
    sim: Sim = False
    strict: Strict = False
    no_preflight: NoPreflight = False
    keep: Annotated[bool, Option("--keep", help="After a failure, leave the rest up.")] = False

    def keywords(self) -> dict[str, Any]:
        preflight = not self.no_preflight
        return {"sim": self.sim, "strict": self.strict, "preflight": preflight, "keep": self.keep}


_VARY_HELP = "Values to try, such as decode.parallel=TP8,DEP8. Repeatable."


@dataclass(frozen=True)
class TuneOptions:
    gpus: Annotated[
        int | None, Option(metavar="N", help="The most for a layout. Default: all on the hosts.")
    ] = None
    vary: Annotated[list[str] | None, Option(metavar="KEY=LIST", help=_VARY_HELP)] = None
    budget: Annotated[str | None, Option(metavar="TIME", help="Stop after it, such as 4h.")] = None

    def overrides(self) -> list["Override"]:
        from orchestrator.spec.loading.overrides import Override

        return list(map(Override.axis, self.vary or ()))


def _load(metavar: str, help: str, *names: str) -> Any:
    return Option(
        *names, metavar=metavar, help=help, rich_help_panel="Workload", show_default=False
    )


_Text = str | None  # the schema parses it, as it does the topology's own value


@dataclass(frozen=True)
class SweepKeys:
    """Each is shorthand for the key of that name in the topology's sweep."""

    isl: Annotated[_Text, _load("TOKENS", "The longest input.")] = None
    osl: Annotated[_Text, _load("TOKENS", "The longest output.")] = None
    range_ratio: Annotated[_Text, _load("R", "The shortest over the longest. Default: 0.8.")] = None
    shared_prefix: Annotated[_Text, _load("TOKENS", "So many of --isl begin many prompts.")] = None
    prefix_groups: Annotated[_Text, _load("N", "Different shared prefixes. Default: 1.")] = None
    dataset: Annotated[_Text, _load("FILE", "ShareGPT, messages, prompts or a Mooncake trace.")] = (
        None
    )
    timestamps: Annotated[
        bool | None, _load("", "Keep a Mooncake trace's times.", "--timestamps/--no-timestamps")
    ] = None
    turns: Annotated[_Text, _load("N", "Requests in a conversation. Default: 1.")] = None
    think_time: Annotated[_Text, _load("SECONDS", "Between an answer and the next turn.")] = None
    num_prompts: Annotated[_Text, _load("N", "For each point. Default: 10 x concurrency.")] = None
    warmups: Annotated[_Text, _load("N", "Discarded requests. Default: 2 x concurrency.")] = None
    repeat: Annotated[_Text, _load("N", "Measure each point this many times.")] = None
    request_rate: Annotated[
        _Text, _load("LIST", "Arrivals a second, capped by --conc. Each is a point.")
    ] = None
    endpoint: Annotated[_Text, _load("completions|chat", "Default: completions.")] = None
    prompts: Annotated[_Text, _load("words|inferencex", "How they are made. Default: words.")] = (
        None
    )
    reuse_prompts: Annotated[
        bool | None,
        _load("", "Send the same text each time.", "--reuse-prompts/--no-reuse-prompts"),
    ] = None
    tokenizer: Annotated[_Text, _load("NAME_OR_DIR", "Default: the model's own.")] = None
    chat_template: Annotated[
        bool | None, _load("", "Default: under MTP.", "--chat-template/--no-chat-template")
    ] = None
    canary: Annotated[bool | None, _load("", "Check the text.", "--canary/--no-canary")] = None
    goodput: Annotated[_Text, _load("SLOS", "In ms, such as ttft:2000,tpot:50.")] = None
    slo: Annotated[_Text, _load("LIMITS", SLO_HELP)] = None
    trace: Annotated[_Text, _load("agentx|FILE", "Replay it with aiperf, in place of those.")] = (
        None
    )
    duration: Annotated[_Text, _load("SECONDS", "Of a replay. Default: 3600.")] = None
    find: Annotated[
        _Text, _load("LIMITS", "Search up to --conc for the most that meets ttft:2000,tpot:50.")
    ] = None
    keep_alive: Annotated[
        bool | None, _load("", "If not, TTFT includes connecting.", "--keep-alive/--no-keep-alive")
    ] = None
    stall_timeout: Annotated[_Text, _load("SECONDS", "Between chunks. Default: 300.")] = None
    retries: Annotated[_Text, _load("N", "Restart a lost worker and go on, N times.")] = None
    processes: Annotated[_Text, _load("N", "That make the load. Default: as needed.")] = None
    client_host: Annotated[_Text, _load("HOST", "Make the load on this node.")] = None
    tag: Annotated[list[str] | None, _load("WORD", "For `orch runs`. Repeatable.")] = None

    def overrides(self) -> list["Override"]:
        return shorthands("sweep", **vars(self) | {"tag": ",".join(self.tag or ()) or None})


def shorthands(section: str, **given: object) -> list["Override"]:
    from orchestrator.spec.loading.overrides import Override

    keys = {"canary": "canary.enabled", "conc": "concurrency", "tag": "tags"}
    return [
        Override.shorthand(name.replace("_", "-"), f"{section}.{keys.get(name, name)}", value)
        for name, value in given.items()
        if value is not None
    ]


def overrides(assignments: Sequence[str] | None, conc: str | None = None) -> list["Override"]:
    from orchestrator.spec.loading.overrides import Override

    return [*map(Override.parse, assignments or ()), *shorthands("sweep", conc=conc)]
