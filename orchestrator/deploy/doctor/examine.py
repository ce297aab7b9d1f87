"""Checks all the nodes at once: their hardware, network, ports, mounts and copy of the model."""

import ipaddress
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from orchestrator.adapters.containers import Runtime, runtime_for
from orchestrator.compiler.node_facts import lacks_traffic_class
from orchestrator.deploy.doctor.checks import (
    Needs,
    judge_model,
    judge_send_queue,
    judge_survey,
    judge_traffic_class,
    loads_weights,
)
from orchestrator.deploy.doctor.fabric import fabric_of
from orchestrator.deploy.doctor.findings import Check, Findings, Surveys, check_all_nodes
from orchestrator.deploy.doctor.survey import Survey
from orchestrator.deploy.fleet import Fleet, Node
from orchestrator.deploy.fleet.launches import runtimes_on
from orchestrator.deploy.fleet.simulated import readiness_check
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.spec.plan import Process
from orchestrator.spec.schema.cluster import Cluster

_FILES_PER_STREAM = 3  # The router has a socket each to the client, to prefill and to decode.


@dataclass(frozen=True)
class Scope:
    """The processes that are about to start, and those that already run."""

    starting: Sequence[Process]
    # The deployment's running processes, whose GPUs and ports are either kept or about to be freed.
    running: Sequence[Process] = ()


class Examination:
    """Checks whether the surveyed nodes can run a deployment.

    Without a deployment's `record`, it checks only what the cluster file claims.
    """

    def __init__(
        self,
        cluster: Cluster,
        fleet: Fleet,
        surveys: Surveys,
        record: DeploymentRecord | None,
        scope: Scope | None = None,
    ) -> None:
        scope = scope or Scope(record.plan.processes if record else ())
        self._starting = _by_host(scope.starting)
        self._running = _by_host(scope.running)
        self._cluster = cluster
        self._fleet = fleet
        self._record = record
        self._surveys = surveys
        self._answers = {
            host: answer for host, answer in surveys.items() if isinstance(answer, Survey)
        }
        self._addresses = {
            host: answer.address for host, answer in self._answers.items() if answer.address
        }
        self._first_host_at = {address: host for host, address in reversed(self._addresses.items())}
        self._archs = [answer.arch for answer in self._answers.values() if answer.arch]
        # Each host tries to reach the first host and the one before it, so that the cost grows
        # with the number of hosts and not with the number of pairs.
        hosts = list(self._addresses)
        self._peers = {
            host: {hosts[0], hosts[index - 1]} - {host} for index, host in enumerate(hosts)
        }
        self._lacks_traffic_class = bool(record and lacks_traffic_class(record.plan))

    def of_nodes(self) -> Findings:
        """Run every check on every node, and return the results by host."""
        return check_all_nodes(self._fleet, self._surveys, self._check_node)

    def _check_node(self, node: Node) -> Iterator[Check]:
        record = self._record
        host = node.host
        survey = self._answers[host]
        owners = self._ports_to_check(host) if survey.address else {}
        is_real = record and not record.simulated
        folder = record.plan.model.host_folder if record and is_real else None
        accesses = (runtime.check_access() for runtime in self._runtimes(host))
        commands = {"runtime": next(filter(None, accesses), None)}
        if record and record.simulated:
            commands["simulator"] = readiness_check(record.plan, record.cluster)
        port = self._cluster.ports.worker
        is_contained = bool(commands["runtime"])
        reply = node.call(
            "examine",
            address=survey.address,
            ports=list(owners),
            peers={peer: [self._addresses[peer], port] for peer in self._peers.get(host, ())},
            model_folder=folder,
            mounts=[mount.partition(":")[0] for mount in self._cluster.mounts if is_contained],
            commands={name: command for name, command in commands.items() if command},
        )
        yield Check("reach", "ok", f"over {self._cluster.transport}")
        yield from judge_survey(survey, self._needs(host), self._cluster)
        yield from judge_send_queue(survey, self._cluster.rdma_devices, self._starting[host])
        yield from self._judge_network(host, survey, reply["unreached"])
        yield from _judge_ports(owners, reply["busy_ports"])
        yield from self._judge_commands(reply["commands"])
        for path in reply["missing_mounts"]:
            yield Check(
                "mounts",
                "failed",
                f"it has no {path} to mount",
                "Create it, or fix mounts in the cluster file.",
            )
        yield from self._compare_with_other_hosts(host, survey)
        yield from self._judge_file_discovery(host, survey)
        if folder and record:
            yield judge_model(
                folder, reply["model"], needs_weights=loads_weights(record.plan, host)
            )

    def _ports_to_check(self, host: str) -> dict[int, str]:
        """Map each port that must be free on the host to the name of the process that needs it."""
        held = {port for process in self._running[host] for port in process.ports.values()}
        return {
            port: process.name
            for process in self._starting[host]
            for port in process.ports.values()
            if port not in held
        }

    def _compare_with_other_hosts(self, host: str, survey: Survey) -> Iterator[Check]:
        """Check that the host is a machine of its own, with the same hardware as the others."""
        if not self._needs(host).gpus:
            return
        other = self._first_host_at.get(survey.address, host)
        if other != host and not _is_loopback(survey.address):
            message = f"it is the same machine as {other}, so they would share GPUs"
            yield Check("hosts", "failed", message, "List each machine once.")
        if survey.arch and self._archs[0] != survey.arch:
            message = f"its GPUs are {survey.arch}, and another host's are {self._archs[0]}"
            yield Check("hosts", "failed", message, "Use hosts of one kind.")
        if not self._record or len(self._answers) == 1:
            return
        # Detected devices count as set, so the key is unset only if the nodes disagree.
        if "rdma_devices" not in self._cluster.model_fields_set:
            devices = ", ".join(fabric_of(survey.rdma)) or "none"
            message = (
                "the hosts' RDMA devices differ, so orch passes none to the engine (this host "
                f"has: {devices})"
            )
            yield Check("rdma", "warning", message, "See `rdma link`, or set rdma_devices.")
        if self._lacks_traffic_class:
            yield from judge_traffic_class(survey)

    def _judge_file_discovery(self, host: str, survey: Survey) -> Iterator[Check]:
        """Warn if Dynamo discovers workers by files, and this is not the front end's machine."""
        if not self._record:
            return
        plan = self._record.plan
        first = self._answers.get(plan.entry.host, survey)
        if plan.frontend_spec.discovery == "file" and survey.machine != first.machine:
            message = (
                f"it is another machine than {plan.entry.host}, whose front end sees only the "
                "files that are written there, or on a shared work_dir that reports changes"
            )
            yield Check("discovery", "warning", message, 'Use "discovery: etcd".')

    def _runtimes(self, host: str) -> list[Runtime]:
        if self._record:
            return runtimes_on(self._record, host)
        return [runtime_for(self._cluster.container or "none", self._cluster, None)]

    def _needs(self, host: str) -> Needs:
        cluster, record = self._cluster, self._record
        sets_limits = all(runtime.sets_limits for runtime in self._runtimes(host))
        if not record:
            return Needs(
                tuple(range(cluster.gpus_per_node)), cluster.rdma_devices, 4096, sets_limits
            )
        plan = record.plan
        files = _FILES_PER_STREAM * max(plan.sweep.concurrency, default=0) + 256
        if record.simulated or not plan.uses_gpus:
            return Needs((), [], files, sets_limits)
        gpus = tuple(gpu for process in self._starting[host] for gpu in process.gpus)
        own_gpus = tuple(gpu for process in self._running[host] for gpu in process.gpus)
        return Needs(gpus, cluster.rdma_devices, files, sets_limits, own_gpus)

    def _judge_network(
        self, host: str, survey: Survey, unreached: Mapping[str, str]
    ) -> Iterator[Check]:
        remedy = "Set interface in the cluster file to a network that the nodes share."
        peers = self._peers.get(host, set())
        # Debian maps a machine's own name to 127.0.1.1, which its peers cannot use.
        if (
            peers
            and _is_loopback(survey.address)
            and not all(map(_is_loopback, self._addresses.values()))
        ):
            yield Check(
                "peers",
                "failed",
                f"its address is {survey.address}, a loopback address that other hosts cannot "
                "reach",
                remedy,
            )
        elif unreached:
            listed = (
                f"{peer} at {self._addresses[peer]} ({why})" for peer, why in unreached.items()
            )
            yield Check("peers", "failed", f"it cannot reach {', '.join(listed)}", remedy)
        elif peers:
            yield Check("peers", "ok", f"reaches {', '.join(sorted(peers))}")

    def _judge_commands(self, outputs: Mapping[str, tuple[int, str]]) -> Iterator[Check]:
        """Turn each test command's exit status and output into the result of a check.

        The commands, by name, tried out the container runtime and orch's engine simulator on a
        node.
        """
        for name, (status, output) in outputs.items():
            what = self._record.plan.container if self._record else self._cluster.container
            remedy = (
                'Get access to that container runtime, or set "sudo: true" or another container '
                "in the cluster file."
            )
            if name == "simulator":
                what = f"the simulator with {sys.executable}"
                remedy = "Install orch at a path that every node shares, or pass --cluster none."
            if status and name == "simulator" and "is not installed" in output:
                yield Check(name, "failed", *output.split("\n", 1))
            elif status:
                yield Check(name, "failed", f"cannot use {what}: {output[-300:]}", remedy)
            else:
                yield Check(name, "ok", str(what))


def _by_host(processes: Sequence[Process]) -> Mapping[str, list[Process]]:
    by_host = defaultdict(list)
    for process in processes:
        by_host[process.host].append(process)
    return by_host


def _judge_ports(owners: Mapping[int, str], busy: list[int]) -> Iterator[Check]:
    if busy:
        listed = "; ".join(f"port {port}, which {owners[port]} needs, is in use" for port in busy)
        remedy = "See `orch status` and `ss -ltnp` there, or change ports in the cluster file."
        yield Check("ports", "failed", listed, remedy)
    elif owners:
        yield Check("ports", "ok", f"{len(owners)} free")


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
