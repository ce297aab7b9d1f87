"""Arguments that several commands share, and the files that they name."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from orchestrator.config.cluster import ClusterFile
    from orchestrator.config.layers import LayeredTopology
    from orchestrator.config.node import Node
    from orchestrator.store.deployments import Deployment, DeploymentStore

Topology = Annotated[
    str, Argument(help="A topology file, or the name of a shipped one.", show_default=False)
]
Cluster = Annotated[
    Path | None,
    Option(
        "--cluster",
        metavar="FILE",
        help="Default: $ORCH_CLUSTER, ./cluster.yaml, then ~/.config/orch/cluster.yaml. "
        "`none` uses no file.",
    ),
]
Hosts = Annotated[
    str | None, Option("--hosts", metavar="LIST", help="Hosts in place of the cluster file's.")
]
Conc = Annotated[
    str | None, Option("--conc", metavar="LIST", help="Concurrencies, such as 128,256,512.")
]
Set = Annotated[
    list[str] | None,
    Option(
        "--set", metavar="KEY=YAML", help="Override a key, such as decode.workers=2. Repeatable."
    ),
]
Sim = Annotated[
    bool, Option("--sim", help="Rehearse with a simulated engine behind the real router.")
]
Strict = Annotated[bool, Option("--strict", help="Fail on warnings too.")]
NoPreflight = Annotated[bool, Option("--no-preflight", help="Skip the checks on the nodes.")]
Name = Annotated[str | None, Option("--name", help="Which deployment, if several are up.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout.")]


def sweep_overrides(**given: object) -> list["Node"]:
    """Options such as --conc are shorthand for keys of the topology's sweep."""
    from orchestrator.config.layers import option_override

    def option(key: str) -> str:
        return "--conc" if key == "concurrency" else f"--{key.replace('_', '-')}"

    chosen = {key: value for key, value in given.items() if value is not None}
    return [option_override(option(key), f"sweep.{key}", value) for key, value in chosen.items()]


def load_inputs(
    topology: str,
    cluster: Path | None,
    hosts: str | None,
    assignments: Sequence[str] | None,
    **sweep: object,
) -> tuple["LayeredTopology", "ClusterFile"]:
    """Reports the faults of both files at once."""
    from orchestrator.config.cluster import find_cluster_file, load_cluster
    from orchestrator.config.layers import load_topology, parse_override
    from orchestrator.diagnostics import Diagnostic, InputError

    problems: list[Diagnostic] = []
    left_out: Sequence[Diagnostic] = ()
    try:
        overrides = [*map(parse_override, assignments or ()), *sweep_overrides(**sweep)]
        layered = load_topology(topology, overrides)
        left_out = layered.problems
    except InputError as error:
        problems += error.diagnostics
    try:
        site = load_cluster(find_cluster_file(cluster), hosts)
    except InputError as error:
        problems += error.diagnostics
    if problems:
        raise InputError(*left_out, *problems)
    return layered, site


def open_store() -> "DeploymentStore":
    from orchestrator.store.deployments import DeploymentStore, default_home

    return DeploymentStore(default_home())


def running_deployment(store: "DeploymentStore", name: str | None, also: str = "") -> "Deployment":
    from orchestrator.diagnostics import InputError

    if deployment := store.choose(name):
        return deployment
    remedy = f"Start a deployment with `orch up TOPOLOGY`. {also}".strip()
    raise InputError.of("no-deployment", "nothing is up", remedy)
