"""Gives each placed process its command, its probe, and what it starts after."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from orchestrator.adapters.frontends import Frontend
from orchestrator.adapters.frontends.base import Peers
from orchestrator.adapters.services import Service
from orchestrator.adapters.wiring import Wiring
from orchestrator.compiler.placement import Placement
from orchestrator.compiler.settings.expressions import ExpressionError, evaluate
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.loading.topology import LayeredTopology
from orchestrator.spec.plan import Process, Setting, Value, Worker
from orchestrator.spec.plan.secrets import mask
from orchestrator.spec.plan.settings import config_in
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.yaml.node import Formula


class Wirer:
    """`settings` are those of the router and of each service."""

    def __init__(
        self,
        topology: LayeredTopology,
        site: Cluster,
        frontend: Frontend,
        services: Mapping[str, Service],
        placement: Placement,
        settings: Mapping[str, Sequence[Setting]],
    ) -> None:
        self._spec, self._node, self._site = topology.spec, topology.node, site
        self._frontend, self._engine = frontend, frontend.engine
        self._peers = Peers(placement.workers, placement.routers, site)
        self._services = [(services[placed.name], placed) for placed in placement.services]
        self._settings = settings

    def processes(self) -> Iterator[Process]:
        for worker in self._peers.workers:
            yield from (self._rank(worker, rank) for rank in worker.ranks)
        yield from map(self._router, self._peers.routers)
        yield from (self._service(*pair) for pair in self._services)

    def _rank(self, worker: Worker, rank: Process) -> Process:
        rank = self._in_image(rank)
        wiring = self._engine.wire_rank(worker, rank, self._site)
        if self._peers.routers:
            wiring = self._frontend.wire_rank(wiring, worker, rank, self._peers)
        wrapper = (*self._spec.wrapper_of(worker.group.role), *wiring.wrapper)
        client = worker.leader if rank.spans else rank
        wiring = self._with_access(replace(wiring, wrapper=wrapper), client, self._services)
        after = (*(placed.name for _, placed in self._services), *self._gpu_sharers(worker))
        rank = replace(rank, probe=self._frontend.rank_probe(worker, rank), after=after)
        return render(rank, wiring, worker.group.settings)

    def _gpu_sharers(self, worker: Worker) -> list[str]:
        """Name the prefill ranks that have this decode worker's GPUs, and must load before it.

        An engine sizes its KV cache by how much free memory falls while it loads. If two loaded
        at once, each would count the other's memory as its own.
        """
        if self._spec.packing != "gpu" or worker.group.role != "decode":
            return []
        return [
            rank.name
            for other in self._peers.workers
            if other.group.role == "prefill" and other.gpu_places & worker.gpu_places
            for rank in other.ranks
        ]

    def _router(self, router: Process) -> Process:
        frontend, wiring = self._frontend, self._frontend.wire(router, self._peers)
        if self._spec.router.image and self._site.container != "none":
            wiring = frontend.wire_in_own_image(wiring)
        after = [rank for worker in self._peers.workers for rank in worker.ranks]
        if frontend.discovers_workers:
            used = [pair for pair in self._services if pair[0].is_infrastructure]
            wiring = self._with_access(wiring, router, used)
            after = [*(placed for _, placed in used), *(after if frontend.starts_last else ())]
        router = replace(router, probe=frontend.probe(router), after=tuple(p.name for p in after))
        return render(self._in_image(router), wiring, self._settings["router"])

    def _service(self, service: Service, own: Process) -> Process:
        spec, settings = service.spec, self._settings[own.name]
        wiring = service.wire(own, config_in(settings), self._site)
        if spec.command:
            words = (self._text(word, own, "command") for word in spec.command)
            wiring = replace(wiring, program=tuple(words))
        image = spec.image or (None if service.is_infrastructure else self._spec.image)
        own = replace(own, probe=service.probe(own), setup=spec.setup or "")
        return render(replace(own, image=image, skips_entrypoint=True), wiring, settings)

    def _in_image(self, process: Process) -> Process:
        """An image that is made for a router starts that router, whatever it is told to run."""
        is_routers = process.kind == "frontend" and bool(self._spec.router.image)
        scripts = (self._spec.setup_of(process.role), self._frontend.setup(self._site.python))
        return replace(
            process,
            image=self._spec.image_of(process.role),
            skips_entrypoint=self._engine.has_image_entrypoint or is_routers,
            imports_mpi=self._engine.uses_mpi,
            setup="\n".join(filter(None, map(str.strip, scripts))),
        )

    def _with_access(
        self, wiring: Wiring, client: Process, services: Sequence[tuple[Service, Process]]
    ) -> Wiring:
        for service, own in services:
            folder = client.folder_in(self._site.work_dir) if client.ports else ""
            folder = folder or f"{own.folder_in(self._site.work_dir)}-{client.name}"
            env, files = service.client_settings(
                own, config_in(self._settings[own.name]), client, folder
            )
            given = service.spec.worker_env.items()
            env |= {k: self._text(v, own, "worker_env") for k, v in given if v is not None}
            folders = (*wiring.folders, *[folder] * bool(files))
            wiring = replace(
                wiring, env=wiring.env | env, files=wiring.files | files, folders=folders
            )
        return wiring

    def _text(self, written: object, own: Process, key: str) -> str:
        """In a service's command and worker_env, an expression may use its address and port."""
        if not isinstance(written, Formula):
            return json.dumps(written) if isinstance(written, dict) else str(written)

        def look_up(name: str) -> object:
            if name not in ("address", "port"):
                raise ExpressionError(f'"{name}" is not a known name', "Use address or port.")
            return getattr(own, name)

        try:
            return str(evaluate(written.text, look_up, look_up).value)
        except ExpressionError as error:
            origin = self._node.origin("services", own.name, key)
            message = mask(str(error), written.from_env.values.values() if written.from_env else ())
            raise InputError.of("bad-expression", message, error.remedy, origin) from None


# argparse would take such a word for the next flag, unless it is joined to its own with "=".
_LOOKS_LIKE_A_FLAG = re.compile(r"-(?![\d.]+$)")


def render(process: Process, wiring: Wiring, settings: Sequence[Setting]) -> Process:
    given = (s for s in settings if s.key.kind == "flag" and not s.is_from_file)
    flags = wiring.flags | {setting.key.name: setting.value for setting in given}
    flags |= wiring.final
    # Unbuffered, or the last lines before a crash never reach the log.
    env: dict[str, Value] = {"PYTHONUNBUFFERED": "1", **wiring.env}
    env |= {s.key.name: s.value for s in settings if s.key.kind == "env"}
    argv = [*wiring.wrapper, *wiring.program]
    for name, value in flags.items():
        argv += _words(f"--{name}", value, is_joined=wiring.joins_values)
    return replace(
        process,
        env={name: str(value) for name, value in sorted(env.items()) if value is not None},
        argv=(*argv, *wiring.trailing),
        wrapped=len(wiring.wrapper),
        files=wiring.files,
        folders=tuple(dict.fromkeys(wiring.folders)),
    )


def _words(flag: str, value: Value, *, is_joined: bool) -> tuple[str, ...]:
    if value is None:
        return ()
    if value is True:
        return (flag,)
    words = value if isinstance(value, tuple) else (str(value),)
    if len(words) == 1 and (is_joined or _LOOKS_LIKE_A_FLAG.match(words[0])):
        return (f"{flag}={words[0]}",)
    return (flag, *words)
