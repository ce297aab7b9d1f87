"""Makes a draft: a whole plan that has not been checked against the rules yet.

`_build_plan` has the steps in order: choose the components, resolve the settings, place the
processes, and give each process its command.
"""

import functools
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace

from orchestrator.adapters.containers import MODEL_MOUNT, runtime_for
from orchestrator.compiler.components import frontend_for, services_for, shape_groups
from orchestrator.compiler.node_facts import (
    add_hardware,
    add_host_settings,
    add_traffic_class,
    lacks_traffic_class,
)
from orchestrator.compiler.placement import Placement, Placer, packing_advice
from orchestrator.compiler.settings.assignments import Assignments, History
from orchestrator.compiler.settings.resolve import Resolver
from orchestrator.compiler.settings.secrets import check_shown_keys, settings_from_env
from orchestrator.compiler.wiring import Wirer
from orchestrator.spec.diagnostics import Diagnostic, InputError
from orchestrator.spec.loading.checkpoint import model_folder
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.loading.topology import LayeredTopology
from orchestrator.spec.plan import Group, Key, Model, Plan, Process, Setting, show_value
from orchestrator.spec.plan.facts import NO_FACTS, NodeFacts
from orchestrator.spec.plan.rules import Draft
from orchestrator.spec.plan.secrets import mask_diagnostics
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.schema.sweep import Sweep

_CONTAINER_KEYS = {"model_dir", "mounts", "devices", "ulimits", "privileged", "container_args"}


def draft_plan(
    topology: LayeredTopology,
    cluster: ClusterFile,
    facts: NodeFacts = NO_FACTS,
    loaded: Plan | None = None,
) -> Plan:
    """Compile a plan without checking it against the rules. The arguments are `compile_plan`'s.

    The plan's diagnostics say what could not be compiled. InputError is raised only for a fault
    that leaves no plan at all.
    """
    return make_draft(topology, cluster, facts, loaded).plan


def make_draft(
    topology: LayeredTopology,
    cluster: ClusterFile,
    facts: NodeFacts = NO_FACTS,
    loaded: Plan | None = None,
) -> Draft:
    """Return an unchecked plan, together with its topology and cluster as the facts fill them."""
    cluster = add_hardware(cluster, facts)
    if facts.checkpoint:
        topology = replace(topology, checkpoint=facts.checkpoint)
    plan = _build_plan(topology, cluster, facts, loaded)
    # Only the resolved settings show whether the plan uses MoRI, so such a plan is built twice.
    if facts.traffic_class and lacks_traffic_class(plan):
        cluster = add_traffic_class(cluster, facts, plan)
        plan = _build_plan(topology, cluster, facts, loaded)
    return Draft(plan, topology, cluster)


def _build_plan(
    topology: LayeredTopology, cluster: ClusterFile, facts: NodeFacts, loaded: Plan | None
) -> Plan:
    spec = topology.spec
    notes = check_shown_keys(topology, cluster)
    try:
        frontend = frontend_for(topology)
        engine, services = frontend.engine, services_for(topology, frontend)
        groups = shape_groups(topology, cluster.spec.gpus_per_node, engine)
    except InputError as error:
        raise InputError(*topology.problems, *error.diagnostics) from None
    has_image = any(spec.image_of(group.role) for group in groups)
    container = cluster.spec.container or ("docker" if has_image else "none")
    model = _model(spec.model, cluster.spec.model_dir, container)

    assignments = Assignments(topology, cluster, frontend)
    histories: dict[str, History] = {g.role: assignments.of_group(g, model) for g in groups}
    histories["router"] = assignments.of_router()
    histories |= {name: assignments.of_service(name, each) for name, each in services.items()}
    resolver = Resolver(spec, engine, groups, histories)
    groups = [resolver.resolved(group) for group in groups]
    router_settings = resolver.settings("router")
    service_settings = {name: resolver.settings(name) for name in services}

    placer = functools.partial(Placer, topology, cluster.spec, frontend, facts.addresses)
    placement = placer(loaded).place(groups, services)
    if loaded and placement.hosts_needed > len(cluster.spec.hosts):  # They leave gaps too small.
        placement = placer(None).place(groups, services)
    site = cluster.spec.model_copy(update={"container": container})
    others = {"router": router_settings} | service_settings
    processes = tuple(Wirer(topology, site, frontend, services, placement, others).processes())
    in_force = [
        setting
        for setting in (*(s for group in groups for s in group.settings), *router_settings)
        if setting.key.kind != "limit" and setting.value is not None
    ]
    is_sized = any(setting.follows_concurrency for setting in in_force)
    benchmark_only = [
        setting
        for group in groups
        for key, setting in group.active.items()
        if engine.is_benchmark_only(key, setting.value) and not engine.is_inert(group, key)
    ]
    problems = [
        *topology.problems,
        *assignments.problems,
        *resolver.diagnostics,
        *_host_problems(topology, cluster, placement),
        *_image_problems(topology, cluster, processes, container),
        *notes,
    ]
    settings = {group.role: group.settings for group in groups} | others
    plan = Plan(
        name=spec.name,
        engine=spec.engine,
        engine_version=engine.version,
        mode=spec.mode or ("throughput" if benchmark_only else "serving"),
        model=model,
        served_as=engine.served_name(groups[-1]) or model.path,
        api_key=_api_key(in_force, engine.api_key),
        container=container,
        image=spec.image,
        groups=tuple(groups),
        router_settings=router_settings,
        processes=processes,
        sweep=_sweep(spec.sweep, groups),
        eval=spec.eval,
        labels=spec.labels,
        sized_for=spec.sizing.concurrency if is_sized else None,
        context_length=min(filter(None, map(engine.context_length, groups)), default=None),
        benchmark_only=tuple(dict.fromkeys(map(_named, benchmark_only))),
        uses_gpus=any(map(engine.uses_gpus, groups)),
        startup_timeout=spec.startup_timeout,
        hang_timeout=spec.hang_timeout,
        frontend=frontend.name,
        frontend_spec=spec.frontend,
        service_settings=service_settings,
        is_mock=engine.is_mock,
        observe=topology.observe,
        container_options=_container_options(cluster.spec) if container != "none" else {},
        worker_variables=tuple(
            name for service in services.values() for name in service.spec.worker_env
        ),
        from_env=settings_from_env(topology, cluster, histories, settings),
    )
    plan = add_host_settings(plan, cluster.spec, facts.hosts)
    return replace(plan, diagnostics=mask_diagnostics(plan, dict.fromkeys(problems)))


def _api_key(in_force: Sequence[Setting], flag: Key | None) -> str | None:
    """Gives the key that clients send: the router's, if it has one. vLLM takes several."""
    values = [setting.value for setting in in_force if setting.key == flag]
    return values[-1][0] if values and isinstance(values[-1], tuple) else None


def _sweep(sweep: Sweep, groups: Sequence[Group]) -> Sweep:
    # Without the chat template, a draft model's acceptance rate is far from real use.
    if sweep.chat_template is None and any(group.mtp for group in groups):
        return sweep.model_copy(update={"chat_template": True})
    return sweep


def _model(name: str, model_dir: str | None, container: str) -> Model:
    folder = model_folder(name, model_dir)
    if folder and container != "none" and not name.startswith("/"):
        return Model(name, f"{MODEL_MOUNT}/{posixpath.basename(folder)}", folder)
    return Model(name, folder or name, folder)


def _container_options(cluster: Cluster) -> dict[str, str]:
    given = cluster.model_dump(include=_CONTAINER_KEYS, exclude_defaults=True)
    return {
        key: " ".join(value) if isinstance(value, list) else str(value)
        for key, value in given.items()
    }


def _named(setting: Setting) -> str:
    key = setting.key
    is_brief = key.kind == "flag" and setting.value is not True and "{" not in str(setting.value)
    return f"{key} {show_value(setting.value)}" if is_brief else str(key)


def _host_problems(
    topology: LayeredTopology, cluster: ClusterFile, placement: Placement
) -> Iterator[Diagnostic]:
    per_node = cluster.spec.gpus_per_node
    if 0 < (given := len(cluster.spec.hosts)) < placement.hosts_needed:
        groups = {worker.group.role: worker.group for worker in placement.workers}.values()
        size = "1 GPU" if per_node == 1 else f"{per_node} GPUs"
        advice = packing_advice(topology.spec, groups, cluster.spec)
        needs = " and ".join(f"{g.workers} x {g.parallel} {g.role}" for g in groups)
        is_apart = placement.hosts_needed > len(
            {r.host for w in placement.workers for r in w.ranks}
        )
        needs += ", with what is dedicated," if is_apart else ""
        yield Diagnostic(
            "error",
            "too-few-hosts",
            f"{needs} need {placement.hosts_needed} hosts of {size}, "
            f"and there {'is' if given == 1 else 'are'} {given}",
            f"Add hosts, or use fewer or smaller workers. {advice}".strip(),
            cluster.node.origin("hosts"),
        )


def _image_problems(
    topology: LayeredTopology, cluster: ClusterFile, processes: Sequence[Process], container: str
) -> Iterator[Diagnostic]:
    # A service with no image runs on its node.
    roles = {p.image: p.role for p in processes if p.image or p.kind != "service"}
    for image, role in roles.items():
        if container != "none" and not image:
            yield Diagnostic(
                "error",
                "missing-key",
                f"is missing for {role}, and the cluster runs {container} containers",
                'Add "image", or set "container: none" in the cluster file.',
                topology.node.origin("image"),
            )
        elif remedy := runtime_for(container, cluster.spec, image).cluster_remedy():
            message = f"{container} cannot run {image} as the cluster is set up"
            origin = cluster.node.origin("container")
            yield Diagnostic("error", "bad-value", message, remedy, origin)
