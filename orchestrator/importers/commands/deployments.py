"""Sorts a script's servers into roles, and those into one deployment or several."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from orchestrator.adapters.frontends import FRONTENDS
from orchestrator.importers.commands.arguments import arguments_of
from orchestrator.importers.commands.carrying import Carrier
from orchestrator.importers.commands.programs import Call
from orchestrator.importers.commands.servers import Server
from orchestrator.importers.source import Imported, inexpressible
from orchestrator.importers.values import Document, present
from orchestrator.spec.diagnostics import Diagnostic
from orchestrator.spec.schema.cluster import Ports
from orchestrator.spec.schema.values import UNKNOWN_VERSION, Role, parse_count

_ADDRESSES = ("host", "prometheus-host", "http-host")


@dataclass
class _Group:
    settings: Document
    servers: list[Server]


@dataclass
class Deployment:
    groups: dict[Role, _Group] = field(default_factory=dict)
    router: Call | None = None

    @property
    def first(self) -> Server:
        return next(iter(self.groups.values())).servers[0]

    def takes(self, role: Role, settings: Document, server: Server) -> bool:
        if not self.groups:
            return True
        if server.call.program != self.first.call.program:
            return False
        if role in self.groups:
            is_alike = server.shown_model == self.first.shown_model
            return is_alike and settings == self.groups[role].settings
        return "server" not in (role, *self.groups)

    def document(self, carrier: Carrier) -> Document:
        first = self.first
        program, image = first.call.program, first.call.wrappers.image
        if not first.model:
            remedy = "Name it in the command, or in a --config file beside the script."
            raise inexpressible("a server with no model", remedy, first.call.origin)
        document = present(
            engine=program.name,
            engine_version=first.engine.version,
            model=carrier.text(first.model, "the model"),
            image=image and carrier.text(image, "the image"),
            frontend={"type": "dynamo", "version": UNKNOWN_VERSION} if program.is_dynamo else None,
        )
        document |= self._front(carrier)
        for role in sorted(self.groups, key=lambda role: role != "prefill"):
            document[role] = self._group(role, carrier)
        if len(self.groups) == 1 and "server" not in self.groups:
            message = (
                f"there is a command for {next(iter(self.groups))}, and none for the other role"
            )
            remedy = (
                "Name both files. If a variable picks the role, "
                "give each of its values: --var ROLE=prefill --var ROLE=decode."
            )
            carrier.made.diagnostics.append(
                Diagnostic("error", "missing-role", message, remedy, first.call.origin)
            )
        return document | present(packing=self._shares_a_node or None)

    def _group(self, role: Role, carrier: Carrier) -> Document:
        group = self.groups[role]
        listed = len(_listed(self.router, role))
        count = max(len({server.place for server in group.servers}), listed)
        if listed < 2:
            _doubt_count(group.servers[0], count, carrier)
        settings = group.settings | {"workers": count * group.settings["workers"]}
        if not any(each.settings["mtp"] for each in self.groups.values()):
            del settings["mtp"]
        if (own := group.servers[0]).shown_model != self.first.shown_model:
            why = "A topology has one model, and it is the first."
            carrier.made.left_out(f"{role}'s own model", why, own.call.origin)
        ours, first = (
            carrier.unknowns.shown(x.call.wrappers.image or "") for x in (own, self.first)
        )
        if own.call.wrappers.image and ours != first:
            settings["image"] = carrier.text(own.call.wrappers.image, "the image")
        return settings

    @property
    def _shares_a_node(self) -> bool:
        servers = [server for group in self.groups.values() for server in group.servers]
        return len({x.gpu_choice for x in servers}) > 1 and len({x.host for x in servers}) == 1

    def _front(self, carrier: Carrier) -> Document:
        if not (call := self.router):
            return {}
        if call.program.kind == "proxy":
            why = f"{self.first.engine.default_frontend} takes its place."
            carrier.made.left_out("the proxy", why, call.origin)
            return {}
        arguments = arguments_of(call)
        placed = (*FRONTENDS[call.program.name].managed_flags, *_ADDRESSES, "mini-lb")
        flags = carrier.flags(arguments, placed)
        if (port := parse_count(arguments.text("port", "http-port"))) and port != Ports().router:
            why = f"It is {Ports().router}, unless cluster.yaml has ports: {{router: {port}}}."
            carrier.made.not_needed("the router's port", why, call.origin)
        is_usual = call.program.is_dynamo or call.program.name == self.first.engine.default_frontend
        env = carrier.env(replace(call, wrappers=replace(call.wrappers, env={})))
        return present(
            frontend=None if is_usual else call.program.name, router=present(env=env, flags=flags)
        )


def _doubt_count(server: Server, count: int, carrier: Carrier) -> None:
    call = server.call
    if server.spans_nodes:
        return  # What is repeated are the nodes of one worker.
    if call.open_loop:
        what = f"the number of workers, which is taken to be {count},"
        carrier.text(carrier.unknowns.mark(call.open_loop), what, "warning")
    elif tasks := call.wrappers.tasks:
        how = f"If each task is a worker, set workers. It is taken to be {count}."
        carrier.made.left_out(f"srun's {carrier.unknowns.shown(tasks)}", how, call.origin)


def _compare_with_leader(follower: Server, leader: Server, carrier: Carrier) -> None:
    """Its findings are not gathered, as they would repeat the leader's."""
    ours, theirs = (x.group(replace(carrier, made=Imported())) for x in (follower, leader))
    names = [
        name
        for key in ("flags", "env")
        for name, value in ours.get(key, {}).items()
        if theirs.get(key, {}).get(name) != value
    ]
    if names:
        why = "Every node of a worker gets the settings of its first."
        carrier.made.left_out(f"this node's own {', '.join(names)}", why, follower.call.origin)


def _listed(router: Call | None, role: Role) -> list[str]:
    """Gives the workers of a role that a router or a proxy is told of."""
    option = "worker-urls" if role == "server" else f"{role}(e?r)?(-(ports?|urls?|instances))?"
    given = arguments_of(router).every if router else []
    words = (word for name, words in given if re.fullmatch(option, name) for word in words)
    is_urls = router and router.program.kind == "router"
    return [word for word in words if "://" in word or not is_urls]


def _role_of(server: Server, servers: Sequence[Server], routers: Sequence[Call]) -> Role:
    """vLLM's kv_both, and Dynamo's plain worker, learn their part from the others."""
    if server.stated_role:
        return server.stated_role
    others = {each.stated_role for each in servers if each.call.program == server.call.program}
    if server.call.program.is_dynamo and "prefill" in others and "decode" not in others:
        return "decode"
    if not server.transfers:
        return "server"
    port = server.arguments.text("port") or "8000"
    roles: list[Role] = ["prefill", "decode"]
    told = [
        role
        for role in roles
        if any(url.split(":")[-1].rstrip("/") == port for x in routers for url in _listed(x, role))
    ]
    hinted = [role for role in roles if role in server.call.hint.lower()]
    peers = [each for each in servers if each.transfers]
    by_order = [roles[peers.index(server)]] if len(peers) == 2 else []
    return next((found[0] for found in (told, hinted, by_order) if len(found) == 1), "server")


def deployments_of(
    calls: Sequence[Call], servers: Sequence[Server], carrier: Carrier
) -> list[Deployment]:
    """A server that does not fit the deployment before it begins another."""
    routers = [call for call in calls if call.program.kind in ("router", "proxy")]
    leaders = [server for server in servers if not server.is_follower] or list(servers[:1])
    by_call, found, last = {id(server.call): server for server in servers}, [Deployment()], None
    for call in calls:
        server = by_call.get(id(call))
        if server and server in leaders:
            role, settings, last = _role_of(server, leaders, routers), server.group(carrier), server
            if not found[-1].takes(role, settings, server):
                found.append(Deployment())
            found[-1].groups.setdefault(role, _Group(settings, [])).servers.append(server)
        elif server and last and server.stated_role == last.stated_role:
            _compare_with_leader(server, last, carrier)
        elif call.program.kind in ("router", "proxy"):
            found[-1].router = found[-1].router or call
    return found
