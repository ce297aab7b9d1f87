"""A recipe's front end, routers and services."""

import re

from orchestrator.adapters.frontends.dynamo.release import needs_nats
from orchestrator.importers.source import inexpressible, slug
from orchestrator.importers.srtctl.aliases import dynamo_in_image, image_of
from orchestrator.importers.srtctl.launch import Launch
from orchestrator.importers.srtctl.recipe import Service
from orchestrator.importers.srtctl.values import flag_value, flags_of_words, typed, variables
from orchestrator.importers.values import Document, present
from orchestrator.spec.schema.topology import MAX_ROUTERS, FrontendSpec
from orchestrator.spec.schema.values import UNKNOWN_VERSION, VERSION_PATTERN

_DEFAULT_DYNAMO = "0.8.0"  # what srtctl installs if a recipe names none
_MASTER_FLAGS = {
    "eviction_high_watermark_ratio": 0.9, "default_kv_lease_ttl": 10000, "rpc_thread_num": 16,
}  # fmt: skip
_ONE_HOST = ("head", "infra", "dedicated")


def frontend_of(launch: Launch, image: str) -> Document | str | None:
    """Returns None where the engine's own default is what the recipe has."""
    kind, dynamo = launch.recipe.frontend.type, launch.recipe.dynamo
    if kind != "dynamo":
        return kind if kind.endswith("-router") else None
    source, keys = dynamo.source, {"version": dynamo_in_image(launch, image)}
    if dynamo.install and source.git and "github.com/ai-dynamo/dynamo" not in source.git:
        remedy = "Import a copy with install: false, and build it under setup."
        raise inexpressible(f"Dynamo from {source.git}", remedy, launch.at("dynamo", "source"))
    if dynamo.install and (source.rev or dynamo.top_of_tree):
        keys = {"version": UNKNOWN_VERSION, "commit": source.rev or "main"}
    elif dynamo.install:
        keys = {"version": source.wheel or source.pypi or _DEFAULT_DYNAMO}
        if not re.fullmatch(VERSION_PATTERN, keys["version"]):
            remedy = "Give a version, such as 1.2.1."
            raise inexpressible(f"Dynamo {keys['version']}", remedy, launch.at("dynamo"))
    return present(
        type=kind,
        **keys,
        install=(dynamo.install and "commit" not in keys) or None,
        request_plane=None if dynamo.request_plane == "tcp" else dynamo.request_plane,
        event_plane=dynamo.event_plane,
    )


def router_of(launch: Launch) -> Document:
    recipe, frontend, made = launch.recipe, launch.recipe.frontend, launch.made
    flags = {name: flag_value(value) for name, value in frontend.args.items()}
    if frontend.type in ("sglang", "vllm") or (
        frontend.type == "trtllm_serve" and "agg" in launch.roles
    ):
        if frontend.args or frontend.env:
            why = "No front end runs before this server, here or in srtctl."
            made.left_out("the front end's args and env", why, launch.at("frontend"))
        return {}
    # With several, srtctl gives its first node to nginx, which orch does not need.
    has_proxy = frontend.enable_multiple_frontends and launch.nodes > 1
    wanted = min(frontend.num_additional_frontends + 1, launch.nodes - 1, MAX_ROUTERS)
    replicas, place = wanted if has_proxy else 1, frontend.placement.node
    if replicas > 1 and frontend.nginx_session_affinity:
        why = "No proxy keeps a session on one front end. If that matters, set router.replicas: 1."
        made.left_out(
            "nginx_session_affinity", why, launch.at("frontend", "nginx_session_affinity")
        )
    if place not in ("head", "dedicated") and not has_proxy:
        why = "It runs on the first worker's host. To move it, set router.hosts."
        made.left_out(f"the front end's place, {place}", why, launch.at("frontend", "placement"))
    env = variables(recipe.environment | frontend.env)
    if launch.uses_dynamo and env.get("DYN_REQUEST_PLANE") == recipe.dynamo.request_plane:
        del env["DYN_REQUEST_PLANE"]
    return present(
        replicas=replicas if replicas > 1 else None,
        dedicated=(place == "dedicated" and not has_proxy) or None,
        image=frontend.container_image and image_of(launch, frontend.container_image).text,
        # srtctl runs the script before Dynamo's front end, and before no other.
        setup="" if recipe.setup_script and not launch.uses_dynamo else None,
        env=env,
        flags={name: value for name, value in flags.items() if value is not None},
    )


def services_of(launch: Launch, frontend: Document | str | None) -> Document:
    declared = {name: each for name, each in launch.recipe.services.items() if each.enabled}
    services = _discovery(launch, frontend) if isinstance(frontend, dict) else {}
    for name, service in declared.items():
        origin = launch.at("services", name)
        if service.type == "mooncake-master":
            services["mooncake"] = _mooncake(launch, service)
        elif service.type not in ("etcd", "nats") and (why := _why_not(service)):
            launch.made.left_out(f"the service {name}", why, origin)
        elif service.type == "generic":
            services[slug(name).replace("_", "-")] = _keys(launch, service)
    return services


def _discovery(launch: Launch, frontend: Document) -> Document:
    """orch starts what Dynamo needs by itself, so only what differs from that is written."""
    declared = {s.type: s for s in launch.recipe.services.values() if s.enabled}
    etcd, nats = (declared.get(kind, Service()) for kind in ("etcd", "nats"))
    services = present(etcd=_keys(launch, etcd))
    payload = nats.options.max_payload_mb
    own = _keys(launch, nats) | present(config=payload and {"max_payload": payload << 20})
    is_implied = needs_nats(FrontendSpec(**frontend))
    # srtctl 1.x always starts NATS, and a Dynamo of unknown age may rely on that.
    may_need = frontend["version"] == UNKNOWN_VERSION or "nats" in _event_planes(launch)
    if (own and is_implied) or (may_need and not is_implied):
        services["nats"] = own
    return services


def _event_planes(launch: Launch) -> list[str | None]:
    recipe = launch.recipe
    maps = (recipe.environment, recipe.frontend.env, *(r.env for r in launch.roles.values()))
    return [env.get("DYN_EVENT_PLANE") for env in maps]


def _mooncake(launch: Launch, service: Service) -> Document:
    keys = _keys(launch, service)
    flags = _MASTER_FLAGS | keys.get("flags", {})
    return keys | present(flags=flags, config=typed(service.options.store_config))


def _keys(launch: Launch, service: Service) -> Document:
    flags = {} if service.command else flags_of_words(service.args)
    if flags is None:
        what = f"arguments of {service.type} that start with no --flag"
        raise inexpressible(what, "Write each as --name=value.", launch.at("services"))
    return present(
        command=service.command and [*service.command, *service.args],
        port=service.readiness.port,
        flags=flags,
        image=service.container and image_of(launch, service.container).text,
        setup=service.preamble,
        dedicated=service.placement.node == "dedicated" or None,
        env=variables(service.env),
    )


def _why_not(service: Service) -> str:
    if service.type != "generic":
        return f"orch has no {service.type}. Give its command under services."
    if service.placement.node not in _ONE_HOST:
        return "A service runs on one host here."
    if service.start == "after_frontend":
        return "A service starts before the workers here. If this one can, add it under services."
    if not (service.command and service.readiness.port):
        return "A service needs a command, and a port that shows that it is up."
    return ""
