"""What a sweep measures: one of orch's deployments, or any server at a URL."""

import contextlib
import re
import socket
import sys
import time
import zlib
from collections.abc import Collection, Iterator, Sequence
from urllib.parse import urlsplit

from orchestrator.bench.load import generator
from orchestrator.deploy.allocations import TRANSPORTS
from orchestrator.deploy.fleet.http import Http, HttpError, from_here
from orchestrator.deploy.live import LiveDeployment
from orchestrator.deploy.telemetry.profiler import Profiler
from orchestrator.deploy.telemetry.sources import Source, sources_of
from orchestrator.deploy.watching.diagnosis import clues, diagnose, read_living
from orchestrator.deploy.watching.probes import Probes
from orchestrator.deploy.watching.watcher import Watcher, observe_all
from orchestrator.results import Reason
from orchestrator.spec.diagnostics import Diagnostic, InputError, Origin, RunError
from orchestrator.spec.plan import Plan, Process
from orchestrator.spec.plan.secrets import secrets_of
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.secrets.marks import mask_credentials
from orchestrator.spec.secrets.recognition import is_secret

ROUTER_POLL_SECONDS = 1
CUT_OFF_SECONDS = 5
LEAVING_SECONDS = 10
_FLUSH_PATHS = ("/flush_cache", "/reset_prefix_cache")  # SGLang's, and vLLM's


class Server:
    """A server of which only the URL is known."""

    plan: Plan | None = None
    probes: Probes | None = None  # of its workers, if orch started them
    launch = ""  # It names this start of the workers, if orch started them.
    simulated = False
    other_urls: tuple[str, ...] = ()  # of its further front ends
    has_random_text = False  # Its workers are mocks.
    answers_alone = True  # No lone request has failed or timed out yet.
    profiler: Profiler | None = None  # With one, no point is valid.
    sources: Sequence[Source] = ()  # These are sampled during each point.

    def __init__(self, name: str, url: str, model: str, api_key: str | None, site: Cluster) -> None:
        self.name, self.url, self.model, self.api_key = name, url, model, api_key
        self._site = site
        self.http: Http = from_here
        self.chat_fields: dict[str, int] = {}  # See `Engine.chat_fields`.
        self.nearest_host: str | None = None  # set if this machine cannot reach the server
        self.secrets: Collection[str] = [api_key] if api_key and is_secret("KEY", api_key) else []

    def lost(self) -> list[Reason]:
        """Gives a reason for each process that has died, been cut off or been ejected."""
        return []

    def unwatched(self) -> list[Reason]:
        """Gives a note for each host on which a death would not be seen."""
        return []

    def explain(self) -> list[Diagnostic]:
        """Finds what its processes and their logs say about a failure."""
        return []

    def flush_caches(self) -> bool:
        for path in _FLUSH_PATHS:
            with contextlib.suppress(HttpError):
                if self.http(self.url + path, 10, self.api_key, {}).status == 200:
                    return True
        return False

    def open_load(self, host: str | None) -> generator.Pipe:
        """Starts a load process on that host, or on this machine."""
        transport = TRANSPORTS[self._site.transport if host else "local"](self._site)
        python = (host and self._site.orch_python) or sys.executable
        return transport.open(host or "localhost", [python, "-P", "-m", generator.MODULE])

    def require_reachable(self, program: str) -> None:
        if self.nearest_host:
            message = f"{program} runs on this machine, which cannot reach {self.url}"
            raise RunError.of("unreachable", message, f"Run orch on {self.nearest_host}.")


class DeployedServer(Server):
    plan: Plan
    probes: Probes

    def __init__(self, live: LiveDeployment, watcher: Watcher) -> None:
        self.plan = plan = live.plan
        super().__init__(plan.name, plan.url, plan.served_as, plan.api_key, live.record.cluster)
        self.probes, self.simulated = live.probes, live.record.runs_no_model
        self.other_urls = tuple(entry.url for entry in plan.entries[1:])
        self.chat_fields = self.probes.engine.chat_fields(plan.workers[-1].leader)
        self.has_random_text = self.simulated and bool(self.probes.frontend.simulator_module)
        self.secrets = secrets_of(plan)
        self.sources = () if plan.observe is False else sources_of(live)
        self._live, self._watcher = live, watcher
        starts = [live.record.id, *(live.record.instance(w.leader).id for w in plan.workers)]
        self.launch = f"{zlib.crc32(' '.join(starts).encode()):08x}"
        self._ejected: list[Reason] = []
        try:
            for entry in plan.entries:
                from_here(f"{entry.url}/v1/models", 5, plan.api_key, None)
        except HttpError:
            self.http, self.nearest_host = live.fleet[plan.entry.host].http, plan.entry.host
        for router in plan.routers:
            watcher.tasks.start(self._watch_router, router)

    def lost(self) -> list[Reason]:
        dead = sorted(self._watcher.in_state("exited"), key=lambda pair: pair[1].ended_at or 0)
        exited = [
            Reason("invalid", "died", f"{p.name} on {p.host} {seen.ending}") for p, seen in dead
        ]
        cut_off = [Reason("invalid", "cut-off", x) for x in self._watcher.cut_off(CUT_OFF_SECONDS)]
        return exited or cut_off or self._ejected

    def unwatched(self) -> list[Reason]:
        hosts = dict.fromkeys(process.host for process, _ in self._watcher.in_state("unreachable"))
        text = "{} could not be watched, so a death there would not be seen"
        return [Reason("note", "unwatched", text.format(host)) for host in hosts]

    def explain(self) -> list[Diagnostic]:
        # A worker that is told to stop leaves such a front end some seconds before it exits.
        deadline = time.monotonic() + LEAVING_SECONDS * self.probes.frontend.discovers_workers
        while (
            self._ejected and not self._watcher.in_state("exited") and time.monotonic() < deadline
        ):
            time.sleep(0.1)
        evidence = (self._live.record, self._live.fleet, self._watcher.latest)
        if self._watcher.in_state("exited"):
            return diagnose(*evidence)
        losses = (Diagnostic("error", "worker-lost", reason.text) for reason in self.lost())
        return [*losses, *clues(self.plan, read_living(*evidence))]

    def flush_caches(self) -> bool:
        return self.probes.flush_caches()

    def _watch_router(self, router: Process) -> None:
        who = router.name if self.other_urls else "the router"
        while not self._watcher.tasks.stopped.is_set():
            if (problem := self.probes.check(router)) and problem.code == "not-routing":
                text = f"a worker was ejected: {who} is {problem.text}"
                self._ejected = [Reason("invalid", "ejected", text)]
            self._watcher.tasks.stopped.wait(ROUTER_POLL_SECONDS)


def foreign_server(
    url: str, model: str, api_key: str | None, site: Cluster, *, connects_from_here: bool
) -> Server:
    """`url` may be the server's root, its /v1, or the completions endpoint itself."""
    if api_key and not re.fullmatch(r"[!-~]+", api_key):
        raise InputError.of("bad-value", "the API key has a space or an odd character", "Check it.")
    root = re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", url if "://" in url else f"http://{url}")
    try:
        parts = urlsplit(root)
        if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./~%-]*)?", root, re.ASCII):
            raise ValueError
        port = parts.port or (443 if parts.scheme == "https" else 80)
        if connects_from_here:
            socket.create_connection((parts.hostname, port), timeout=15).close()
    except ValueError:
        message, remedy = (
            f'"{mask_credentials("", url)}" is not a server\'s URL',
            "Write it like http://node01:30000. A key goes in --api-key.",
        )
        raise InputError.of("bad-value", message, remedy, Origin("--url")) from None
    except OSError as error:
        message = f"cannot connect to {root}: {error.strerror or error}"
        raise RunError.of("unreachable", message, "Check --url, and that it is up.") from None
    return Server(model, root, model, api_key, site)


def require_serving(live: LiveDeployment) -> None:
    if not live.record.ready:
        remedy = "Let `orch up` finish, or run it again."
        raise RunError.of("not-ready", f"{live.record.name} is not ready yet", remedy)
    seen = observe_all(live.record, live.fleet)
    if any(found.state == "exited" for found in seen.values()):
        advice = "`orch up` or --retries restarts it, and the other workers keep their weights"
        note = Diagnostic("note", "restart", advice)
        raise RunError(*diagnose(live.record, live.fleet, seen), note)


@contextlib.contextmanager
def watched(live: LiveDeployment) -> Iterator[Server]:
    with Watcher(live.record, live.fleet) as watcher:
        yield DeployedServer(live, watcher)
