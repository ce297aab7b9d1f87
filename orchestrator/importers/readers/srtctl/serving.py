"""Describes the processes of a job that are not workers: its front end, routers and services."""

import re
from dataclasses import asdict

from orchestrator.adapters.frontends.dynamo.release import needs_nats
from orchestrator.importers.description import Frontend, Router, Service, inexpressible
from orchestrator.importers.engine_flags import Word, parse_flags
from orchestrator.importers.readers.sources import slug
from orchestrator.importers.readers.srtctl.job import Job
from orchestrator.importers.readers.srtctl.schema import (
    ServiceSection,
    arg_value,
    env_settings,
    yaml_typed,
)
from orchestrator.spec.schema.topology import MAX_ROUTERS, FrontendSpec
from orchestrator.spec.schema.values import UNKNOWN_VERSION, VERSION_PATTERN

_DEFAULT_DYNAMO_VERSION = "0.8.0"  # srtctl installs this version if a recipe names none.
# srtctl starts Mooncake's master with these flags.
_MOONCAKE_FLAGS = {
    "eviction_high_watermark_ratio": 0.9, "default_kv_lease_ttl": 10000, "rpc_thread_num": 16,
}  # fmt: skip
_SINGLE_HOST_PLACEMENTS = ("head", "infra", "dedicated")


def describe_frontend(job: Job) -> Frontend | None:
    """Return the job's front end, or None if it is the one that the engine has by default."""
    kind = job.recipe.frontend.type
    if kind != "dynamo":
        return Frontend(kind) if kind.endswith("-router") else None
    dynamo = job.recipe.dynamo
    source = dynamo.source
    frontend = Frontend(kind, request_plane=dynamo.request_plane, event_plane=dynamo.event_plane)
    if not dynamo.install:
        frontend.version = job.dynamo_version_in_image
    elif source.git and "github.com/ai-dynamo/dynamo" not in source.git:
        remedy = (
            "Import a copy with install: false, and build Dynamo in the topology's setup script."
        )
        raise inexpressible(f"Dynamo from {source.git}", remedy, job.origin("dynamo", "source"))
    elif source.rev or dynamo.top_of_tree:
        frontend.version = UNKNOWN_VERSION
        frontend.commit = source.rev or "main"
    else:
        frontend.version = source.wheel or source.pypi or _DEFAULT_DYNAMO_VERSION
        frontend.install = True
        if not re.fullmatch(VERSION_PATTERN, frontend.version):
            remedy = "Give a version, such as 1.2.1."
            raise inexpressible(f"Dynamo {frontend.version}", remedy, job.origin("dynamo"))
    return frontend


def describe_router(job: Job) -> Router:
    """Return the number, the place and the settings of the front end's processes."""
    recipe, section = job.recipe, job.recipe.frontend
    is_single_trtllm = section.type == "trtllm_serve" and "agg" in job.roles
    if section.type in ("sglang", "vllm") or is_single_trtllm:
        if section.args or section.env:
            why = "No front end runs in front of this server, under orch or under srtctl."
            job.report.left_out("the front end's args and env", why, job.origin("frontend"))
        return Router()

    router = Router(image=job.resolve_image(section.container_image))
    place = section.placement.node
    if section.enable_multiple_frontends and job.worker_nodes > 1:
        # srtctl runs nginx on the first node, and routers on the others. orch needs no nginx.
        wanted = section.num_additional_frontends + 1
        router.replicas = min(wanted, job.worker_nodes - 1, MAX_ROUTERS)
    elif place == "dedicated":
        router.dedicated = True
    elif place != "head":
        why = "The front end runs on the first worker's host. To move it, set router.hosts."
        origin = job.origin("frontend", "placement")
        job.report.left_out(f"the front end's place, {place}", why, origin)
    if router.replicas > 1 and section.nginx_session_affinity:
        why = "No proxy keeps a session on one front end. If that matters, set router.replicas: 1."
        origin = job.origin("frontend", "nginx_session_affinity")
        job.report.left_out("nginx_session_affinity", why, origin)

    # srtctl runs the setup script before Dynamo's front end, but not before other routers.
    if recipe.setup_script and not job.uses_dynamo:
        router.setup = ""
    router.env = env_settings(recipe.environment | section.env)
    if job.uses_dynamo and router.env.get("DYN_REQUEST_PLANE") == recipe.dynamo.request_plane:
        del router.env["DYN_REQUEST_PLANE"]
    flags = {name: arg_value(written) for name, written in section.args.items()}
    router.flags = {name: value for name, value in flags.items() if value is not None}
    return router


def describe_services(job: Job, frontend: Frontend | None) -> dict[str, Service]:
    """Return the services that the topology must state, by name, and report the others."""
    services = _dynamo_services(job, frontend) if frontend and job.uses_dynamo else {}
    for name, section in job.recipe.services.items():
        if not section.enabled or section.type in ("etcd", "nats"):
            continue
        if section.type == "mooncake-master":
            master = _describe_service(job, section)
            master.flags = _MOONCAKE_FLAGS | master.flags
            master.config = yaml_typed(section.options.store_config)
            services["mooncake"] = master
        elif why := _why_unsupported(section):
            job.report.left_out(f"the service {name}", why, job.origin("services", name))
        else:
            services[slug(name).replace("_", "-")] = _describe_service(job, section)
    return services


def _dynamo_services(job: Job, frontend: Frontend) -> dict[str, Service]:
    """Return etcd and NATS, but only where they differ from what orch starts for Dynamo anyway."""
    by_type = {section.type: section for section in job.recipe.services.values() if section.enabled}
    services = {}
    etcd = _describe_service(job, by_type.get("etcd", ServiceSection()))
    if etcd != Service():
        services["etcd"] = etcd

    nats_section = by_type.get("nats", ServiceSection())
    nats = _describe_service(job, nats_section)
    if megabytes := nats_section.options.max_payload_mb:
        nats.config = {"max_payload": megabytes << 20}
    if needs_nats(FrontendSpec(**asdict(frontend))):
        must_state_nats = nats != Service()
    else:
        # srtctl 1.x always starts NATS, and a Dynamo of unknown version may rely on that.
        must_state_nats = frontend.version == UNKNOWN_VERSION or _sends_events_over_nats(job)
    if must_state_nats:
        services["nats"] = nats
    return services


def _sends_events_over_nats(job: Job) -> bool:
    recipe = job.recipe
    envs = (recipe.environment, recipe.frontend.env, *(role.env for role in job.roles.values()))
    return any(env.get("DYN_EVENT_PLANE") == "nats" for env in envs)


def _describe_service(job: Job, section: ServiceSection) -> Service:
    service = Service(
        port=section.readiness.port,
        image=job.resolve_image(section.container),
        setup=section.preamble,
        dedicated=section.placement.node == "dedicated",
        env=env_settings(section.env),
    )
    if section.command:
        service.command = [*section.command, *section.args]
        return service
    origin = job.origin("services")
    flags = parse_flags((Word(text, origin) for text in section.args), keep_spelling=True)
    if flags.loose:
        what = f"arguments of {section.type} that start with no --flag"
        raise inexpressible(what, "Write each as --name=value.", origin)
    service.flags = flags.as_settings()
    return service


def _why_unsupported(section: ServiceSection) -> str | None:
    """Return the reason why orch cannot run a service of the user's own, or None if it can."""
    if section.type != "generic":
        return f"orch has no {section.type}. Give its command under services."
    if section.placement.node not in _SINGLE_HOST_PLACEMENTS:
        return "orch runs a service on only one host."
    if section.start == "after_frontend":
        return (
            "orch starts services before the workers. "
            "If this service can start that early, add it under services."
        )
    if not (section.command and section.readiness.port):
        return "A service needs a command, and a port that shows that it is up."
    return None
