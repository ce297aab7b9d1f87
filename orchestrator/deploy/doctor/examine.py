"""Puts the checks to every node at once."""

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
from orchestrator.deploy.doctor.findings import Check, Findings, Surveys, gathered
from orchestrator.deploy.doctor.survey import Survey
from orchestrator.deploy.fleet import Fleet, Node
from orchestrator.deploy.fleet.launches import runtimes_on
from orchestrator.deploy.fleet.simulated import readiness_check
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.spec.plan import Process
from orchestrator.spec.schema.cluster import Cluster

FILES_TO_A_STREAM = 3  # the router has a socket to the client, to prefill and to decode


@dataclass(frozen=True)
class Scope:
    starting: Sequence[Process]
    # The deployment's running processes, whose GPUs and ports are either kept or about to be freed.
    running: Sequence[Process] = ()


class Examination:
    """Without a deployment, it checks only what the cluster file claims."""

    def __init__(
        self,
        cluster: Cluster,
        fleet: Fleet,
        surveys: Surveys,
        record: DeploymentRecord | None,
        scope: Scope | None = None,
    ) -> None:
        scope = scope or Scope(record.plan.processes if record else ())
        self._starting, self._running = _by_host(scope.starting), _by_host(scope.running)
        self._cluster, self._fleet, self._record = cluster, fleet, record
        self._surveys = surveys
        self._answers = {h: found for h, found in surveys.items() if isinstance(found, Survey)}
        self._addresses = {h: found.address for h, found in self._answers.items() if found.address}
        self._first_at = {address: host for host, address in reversed(self._addresses.items())}
        self._archs = [found.arch for found in self._answers.values() if found.arch]
        order = list(self._addresses)
        # A ring and a star, so that the cost grows with the hosts and not with their pairs.
        self._peers = {h: {order[0], order[n - 1]} - {h} for n, h in enumerate(order)}
        self._lacks_traffic_class = bool(record and lacks_traffic_class(record.plan))

    def of_nodes(self) -> Findings:
        return gathered(self._fleet, self._surveys, self._node)

    def _node(self, node: Node) -> Iterator[Check]:
        record, host, survey = self._record, node.host, self._answers[node.host]
        ours = {port for process in self._running[host] for port in process.ports.values()}
        wanted = {port: p.name for p in self._starting[host] for port in p.ports.values()}
        owners = {
            port: name for port, name in wanted.items() if survey.address and port not in ours
        }
        is_real = record and not record.simulated
        folder = record.plan.model.host_folder if record and is_real else None
        accesses = (runtime.check_access() for runtime in self._runtimes(host))
        commands = {"runtime": next(filter(None, accesses), None)}
        if record and record.simulated:
            commands["simulator"] = readiness_check(record.plan, record.cluster)
        port, is_contained = self._cluster.ports.worker, bool(commands["runtime"])
        found = node.call(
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
        yield from self._network(host, survey, found["unreached"])
        yield from _ports(owners, found["busy_ports"])
        yield from self._commands(found["commands"])
        for path in found["missing_mounts"]:
            yield Check(
                "mounts", "failed", f"it has no {path} to mount", "Create it, or fix mounts."
            )
        yield from self._likeness(host, survey)
        yield from self._file_discovery(host, survey)
        if folder and record:
            yield judge_model(
                folder, found["model"], needs_weights=loads_weights(record.plan, host)
            )

    def _likeness(self, host: str, survey: Survey) -> Iterator[Check]:
        """Finds what is wrong with a host only when it is set beside the others."""
        if not self._needs(host).gpus:
            return
        if (other := self._first_at.get(survey.address, host)) != host and not _is_loopback(
            survey.address
        ):
            message = f"it is the same machine as {other}, so they would share GPUs"
            yield Check("hosts", "failed", message, "List each machine once.")
        if survey.arch and self._archs[0] != survey.arch:
            message = f"its GPUs are {survey.arch}, and another host's are {self._archs[0]}"
            yield Check("hosts", "failed", message, "Use hosts of one kind.")
        if not self._record or len(self._answers) == 1:
            return
        # Detected devices count as set, so they are unset only where the nodes disagree.
        if "rdma_devices" not in self._cluster.model_fields_set:
            own = ", ".join(fabric_of(survey.rdma)) or "none"
            message = f"the hosts' RDMA devices differ, so the engine is given none (here: {own})"
            yield Check("rdma", "warning", message, "See `rdma link`, or set rdma_devices.")
        if self._lacks_traffic_class:
            yield from judge_traffic_class(survey)

    def _file_discovery(self, host: str, survey: Survey) -> Iterator[Check]:
        if not (plan := self._record and self._record.plan):
            return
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
        files = FILES_TO_A_STREAM * max(plan.sweep.concurrency, default=0) + 256
        if record.simulated or not plan.uses_gpus:
            return Needs((), [], files, sets_limits)
        gpus, ours = (
            tuple(gpu for process in processes[host] for gpu in process.gpus)
            for processes in (self._starting, self._running)
        )
        return Needs(gpus, cluster.rdma_devices, files, sets_limits, ours)

    def _network(self, host: str, survey: Survey, unreached: Mapping[str, str]) -> Iterator[Check]:
        remedy = "Set interface in the cluster file to a network that the nodes share."
        peers = self._peers.get(host, set())
        # Debian maps a machine's own name to 127.0.1.1, which its peers cannot use.
        if (
            peers
            and _is_loopback(survey.address)
            and not all(map(_is_loopback, self._addresses.values()))
        ):
            yield Check(
                "peers", "failed", f"its address is {survey.address}, a loopback one", remedy
            )
        elif unreached:
            listed = (
                f"{peer} at {self._addresses[peer]} ({why})" for peer, why in unreached.items()
            )
            yield Check("peers", "failed", f"it cannot reach {', '.join(listed)}", remedy)
        elif peers:
            yield Check("peers", "ok", f"reaches {', '.join(sorted(peers))}")

    def _commands(self, outputs: Mapping[str, tuple[int, str]]) -> Iterator[Check]:
        for name, (status, output) in outputs.items():
            what = self._record.plan.container if self._record else self._cluster.container
            remedy = 'Get access to it, set "sudo: true", or choose another container.'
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
    found = defaultdict(list)
    for process in processes:
        found[process.host].append(process)
    return found


def _ports(owners: Mapping[int, str], busy: list[int]) -> Iterator[Check]:
    if busy:
        listed = "; ".join(f"port {port}, which {owners[port]} needs, is in use" for port in busy)
        remedy = "See `orch status` and `ss -ltnp` there, or change ports in the cluster file."
        yield Check("ports", "failed", listed, remedy)
    elif owners:
        yield Check("ports", "ok", f"{len(owners)} free")


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
